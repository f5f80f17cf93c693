"""What DDP, `SyncBatchNorm` and DTensor need of the device besides its collectives."""

from typing import Any

import torch

from lazytpu.device.tensors import pinning
from lazytpu.patching import changes
from lazytpu.patching.table import When, patch
from lazytpu.record import reducers
from lazytpu.record.tensor import DEVICE_TYPE, LazyTPUTensor


def _wrap_module(init: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    init(self, *args, **kwargs)
    if self.device_type == DEVICE_TYPE:
        self.device_ids = self.device_ids and [0]
        if self.find_unused_parameters or self.static_graph:
            PINNED_IN_CPP.apply()


def _post_forward(original: Any, self: Any, output: Any) -> Any:
    if self.device_type == DEVICE_TYPE and torch.is_grad_enabled() and hasattr(self, "reducer"):
        reducers.note_forward(self, self.require_backward_grad_sync)
    return original(self, output)


def _kernels_that_pin() -> changes.Kernels:
    allocate = torch.library.get_kernel("aten::empty_strided", "CPU").call_boxed
    on_cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

    def empty_strided(*args: Any, **kwargs: Any) -> torch.Tensor:
        return pinning.call_factory(allocate, on_cpu, *args, **kwargs)

    return {"empty_strided": empty_strided, "is_pinned": pinning.is_pinned}


class _Gathered(torch.autograd.Function):
    """Each rank's vector, as the rows of a matrix."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group, rows = group, x.new_empty(group.size(), len(x))
        group._allgather_base(rows, x).wait()
        return rows

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:  # type: ignore[override]
        own = grad.new_empty(grad.shape[1])
        ctx.group._reduce_scatter_base(own, grad).wait()
        return own, None


def _sync_batch_norm(original: Any, cls: type, x: torch.Tensor, *rest: Any) -> torch.Tensor:
    if not isinstance(x, LazyTPUTensor):
        return original(cls, x, *rest)
    weight, bias, running_mean, running_var, eps, momentum, group, _ = rest
    channels, dims = x.shape[1], [0, *range(2, x.dim())]
    shape, count = [channels, *[1] * (x.dim() - 2)], x.numel() // channels
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    own_mean = wide.sum(dims) / max(count, 1)
    own_spread = (wide - own_mean.view(shape)).square().sum(dims)
    rows = _Gathered.apply(torch.cat([own_mean, own_spread, own_mean.new_full([1], count)]), group)
    means, spreads, counts = rows.split([channels, channels, 1], dim=1)
    total = counts.detach().sum()
    mean = (means * counts.detach()).sum(0) / total
    spread = (spreads + counts.detach() * (means - mean).square()).sum(0)
    for running, current in ((running_mean, mean), (running_var, spread / (total - 1))):
        if running is not None:
            running.lerp_(current.detach().to(running.dtype), momentum)
    scale = (spread / total + eps).rsqrt()
    out = (wide - mean.view(shape)) * (scale if weight is None else scale * weight).view(shape)
    return (out if bias is None else out + bias.view(shape)).to(x.dtype)


def _random_state(original: Any, tracker: Any) -> torch.Tensor:
    if tracker._device.type != DEVICE_TYPE:
        return original(tracker)
    return tracker._device_handle.get_rng_state()


patch(
    When.DISTRIBUTED,
    "`DistributedDataParallel.__init__`",
    changes.wrap("torch.nn.parallel:DistributedDataParallel.__init__", _wrap_module),
    why="Any of `device_ids` is the process's own chip, to which inputs need not be copied",
    test="distributed/test_ranks.py::test_two_ranks",
)
patch(
    When.DISTRIBUTED,
    "`DistributedDataParallel._post_forward`",
    changes.wrap("torch.nn.parallel:DistributedDataParallel._post_forward", _post_forward),
    why="`jit` must know whether the reducer is waiting for a backward pass, and C++ does not say",
    test="distributed/test_ranks.py::test_steps_with_collectives_replay",
)
PINNED_IN_CPP = patch(
    When.DDP_UNUSED,
    "The CPU's kernels of `empty_strided` and `is_pinned`",
    changes.kernels("CPU", _kernels_that_pin, overrides=True),
    why="DDP's C++ keeps its list of unused parameters in pinned memory",
    test="distributed/test_ranks.py::test_two_ranks",
)
patch(
    When.DISTRIBUTED,
    "The function behind `SyncBatchNorm`",
    changes.wrap("torch.nn.modules._functions:SyncBatchNorm.apply", _sync_batch_norm),
    why="It is made of ops that only CUDA has, and reads each rank's count on the host",
    test="distributed/test_ranks.py::test_two_ranks",
)
patch(
    When.DISTRIBUTED,
    "DTensor's copy of the random state",
    changes.wrap(
        "torch.distributed.tensor._random:OffsetBasedRNGTracker._get_device_state", _random_state
    ),
    why="It would go to the device and back for each random op",
    test="distributed/test_ranks.py::test_two_ranks",
    waits_for_import=True,
    dispensable=True,
)
