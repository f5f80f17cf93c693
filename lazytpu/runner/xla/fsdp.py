"""PyTorch/XLA's two kinds of FSDP: on a mesh, and with a process for each chip."""

import contextlib
import functools
import glob
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from lazytpu.record.tensor import DEVICE, DEVICE_TYPE
from lazytpu.runner.xla import runtime, spmd

Policy = Callable[[nn.Module, bool, int], bool]


def _wrap_children(module: nn.Module, policy: Policy, wrap: Callable[[nn.Module], Any]) -> int:
    """Wraps the modules below that the policy picks. Gives the number of weights that it wrapped.

    The policy is asked whether to look inside a module, and then whether to wrap what is left.
    """
    wrapped = 0
    for name, child in module.named_children():
        count = sum(each.numel() for each in child.parameters())
        if policy(child, True, count):
            inside = _wrap_children(child, policy, wrap)
            if policy(child, False, count - inside):
                setattr(module, name, wrap(child))
                inside = count
            wrapped += inside
    return wrapped


class _Wrapper(nn.Module):
    """It passes on what it does not have. `_inner` is the name that PyTorch/XLA's keys have."""

    _inner: str

    @property
    def module(self) -> Any:
        return self._modules[self._inner]

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if self._inner not in vars(self).get("_modules", ()):
                raise
            return getattr(self.module, name)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


class SpmdFullyShardedDataParallel(_Wrapper):
    """Splits each parameter's largest dimension, and the output's first, over the axis "fsdp"."""

    _inner = "_orig_module"

    def __init__(
        self,
        module: nn.Module,
        mesh: spmd.Mesh | None = None,
        shard_output: Callable[[Any, spmd.Mesh], Any] | None = None,
        auto_wrap_policy: Policy | None = None,
        auto_wrapper_callable: Callable[..., Any] | None = None,
        extra_data_axis: str | None = None,
    ) -> None:
        mesh = mesh or spmd.get_global_mesh()
        if mesh is None or mesh.get_axis_name_idx("fsdp") is None:
            raise ValueError(f'FSDP needs a mesh, or a global one, with an axis "fsdp", not {mesh}')
        super().__init__()
        if auto_wrap_policy:
            kind = auto_wrapper_callable or type(self)
            wrap = functools.partial(kind, mesh=mesh, shard_output=shard_output)
            _wrap_children(module, auto_wrap_policy, wrap)
        self._orig_module = module.to(DEVICE)
        self._mesh, self._shard_output, self._rows = mesh, shard_output, (extra_data_axis, "fsdp")
        for parameter in module.parameters():
            if parameter.dim() and not spmd.sharding_spec(parameter):
                largest = parameter.shape.index(max(parameter.shape))
                spec = ["fsdp" if dim == largest else None for dim in range(parameter.dim())]
                spmd.mark_sharding(parameter, mesh, spec)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.module(*args, **kwargs)
        first = output[0] if isinstance(output, tuple) else output
        if self._shard_output:
            self._shard_output(output, self._mesh)
        elif isinstance(first, torch.Tensor) and first.dim():
            spmd.mark_sharding(first, self._mesh, [self._rows, *[None] * (first.dim() - 1)])
        return output


class XlaFullyShardedDataParallel(_Wrapper):
    """PyTorch's `fully_shard`. The options that it does not name only tune PyTorch/XLA's own."""

    _inner = "_fsdp_wrapped_module"

    def __init__(
        self,
        module: nn.Module,
        reshard_after_forward: bool = True,
        flatten_parameters: bool = False,
        *,
        compute_dtype: torch.dtype | None = None,
        buffer_dtype: torch.dtype | None = None,
        fp32_reduce_scatter: bool = False,
        sharding_groups: Any = None,
        auto_wrap_policy: Policy | None = None,
        auto_wrapper_callable: Callable[..., Any] | None = None,
        param_init_fn: Callable[[nn.Module], Any] | None = None,
        **tuning: Any,
    ) -> None:
        if sharding_groups:
            raise NotImplementedError(
                "lazytpu does not provide sharding_groups. Use torch.distributed.fsdp.fully_shard "
                "with a DeviceMesh of two axes."
            )
        super().__init__()
        if not dist.is_initialized():
            dist.init_process_group("xla", init_method="xla://")
        if auto_wrap_policy:
            wrap: Any = auto_wrapper_callable or type(self)
            options = {"compute_dtype": compute_dtype, "buffer_dtype": buffer_dtype}
            options |= {"fp32_reduce_scatter": fp32_reduce_scatter, "param_init_fn": param_init_fn}  # type: ignore[dict-item]
            _wrap_children(
                module, auto_wrap_policy, lambda x: wrap(x, reshard_after_forward, **options)
            )
        if any(each.is_meta for each in module.parameters()):
            if param_init_fn is None:
                raise ValueError("a module on the meta device needs param_init_fn")
            param_init_fn(module)
        for buffer in module.buffers() if buffer_dtype or compute_dtype else ():
            if buffer.is_floating_point():
                buffer.data = buffer.data.to(buffer_dtype or compute_dtype)
        reduced = torch.float32 if fp32_reduce_scatter else None
        self._fsdp_wrapped_module = fully_shard(
            module,
            mesh=DeviceMesh.from_group(dist.group.WORLD, DEVICE_TYPE),  # type: ignore[arg-type]
            reshard_after_forward=reshard_after_forward,
            mp_policy=MixedPrecisionPolicy(compute_dtype, reduced),
        )
        self.rank, self.world_size = runtime.global_ordinal(), runtime.world_size()

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        norm = nn.utils.clip_grad_norm_(self.parameters(), max_norm, norm_type)
        return norm.full_tensor() if isinstance(norm, DTensor) else norm

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        self.module.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            self.module.set_requires_gradient_sync(True)

    def get_shard_metadata(self) -> dict[str, int]:
        return {"rank": self.rank, "world_size": self.world_size}


def consolidate_sharded_model_checkpoints(
    ckpt_prefix: str, ckpt_suffix: str = "*.pth", save_path: str = "", save_model: bool = True
) -> tuple[dict[str, Any], str | None]:
    """Joins the `"model"` of each rank's file into that of the unwrapped module."""
    pattern = ckpt_prefix + ckpt_suffix
    files = [torch.load(path, map_location="cpu") for path in glob.glob(pattern)]
    files.sort(key=lambda file: file["shard_metadata"]["rank"])
    places = [file["shard_metadata"] for file in files]
    if any("shard_info" in place for place in places):
        raise ValueError(f"PyTorch/XLA wrote {pattern}, so join those files with that package")
    if not files or places != [{"rank": n, "world_size": len(files)} for n in range(len(files))]:
        raise FileNotFoundError(f"{pattern} must match one file of each rank, and has {places}")
    whole = {}
    for key, value in files[0]["model"].items():
        if isinstance(value, DTensor):
            value = torch.cat([file["model"][key]._local_tensor for file in files])
        whole[key.replace(f"{XlaFullyShardedDataParallel._inner}.", "")] = value
    if not save_model:
        return whole, None
    torch.save({"model": whole}, path := save_path or f"{ckpt_prefix}_consolidated.pth")
    return whole, path
