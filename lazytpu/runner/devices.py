"""`"cuda"`, `"xla"`, `"cuda:N"` and a bare index name this device, wherever one is taken."""

import functools
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from lazytpu.device import factories
from lazytpu.device.tensors import pinning
from lazytpu.patching import When, changes, patch
from lazytpu.record.tensor import DEVICE, DEVICE_TYPE, as_reported
from lazytpu.settings import gpu_script

#: The device types that stand for this one.
ALIASES = ("cuda", "xla")
_true_device = vars(torch._C.TensorBase)["device"].__get__


def _type_of(device: Any) -> str | None:
    if isinstance(device, str):
        return device.partition(":")[0]
    if isinstance(device, torch.device):
        return device.type
    return "cuda" if isinstance(device, int) and not isinstance(device, bool) else None


def is_gpu(device: Any) -> bool:
    """Whether it is one of the script's names for this device."""
    return _type_of(device) in (*ALIASES, DEVICE_TYPE)


def translated(device: Any) -> Any:
    if _type_of(device) == "xla" and gpu_script.device_type != "xla":
        gpu_script.device_type = "xla"
    return DEVICE if is_gpu(device) else device


def translated_type(device_type: Any) -> Any:
    return DEVICE_TYPE if is_gpu(device_type) else device_type


def by_keyword(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = translated(kwargs["device"])
    return original(*args, **kwargs)


def _by_first_argument(original: Any, /, self: Any, *args: Any, **kwargs: Any) -> Any:
    if args:
        return original(self, translated(args[0]), *args[1:], **kwargs)
    return by_keyword(original, self, **kwargs)


def _new_like(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    return by_keyword(pinning.call_factory, original, *args, **kwargs)


def _cuda(tensor: Any, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    if device is not None and not is_gpu(device):
        raise RuntimeError("Invalid device, must be cuda device")
    return tensor.to(DEVICE, non_blocking=non_blocking, **options)


def _to_for_storages(original: Any, storage: Any, *, device: Any, **options: Any) -> Any:
    if not is_gpu(device):
        return original(storage, device=device, **options)
    return torch.UntypedStorage(storage.nbytes(), device=DEVICE).copy_(storage)


class _TensorType(type):
    """`torch.cuda.FloatTensor` and its kin."""

    dtype: torch.dtype
    is_cuda = True

    def __call__(cls, *args: Any, device: Any = None) -> torch.Tensor:
        if args and isinstance(args[0], torch.Tensor | np.ndarray):
            return torch.as_tensor(args[0]).to(DEVICE, cls.dtype)
        return getattr(torch, cls.__name__)(*args).to(DEVICE)

    def __instancecheck__(cls, instance: Any) -> bool:
        is_tensor = isinstance(instance, torch.Tensor)
        return is_tensor and (instance.device, instance.dtype) == (DEVICE, cls.dtype)


_TENSOR_TYPES = {
    f"torch.cuda.{kind.__name__}": _TensorType(
        kind.__name__, (), {"dtype": kind.dtype, "__module__": "torch.cuda"}
    )
    for kind in list[Any](torch._tensor_classes)
    if kind.__module__ == "torch.cuda"
}


def _tensor_type(kind: Any) -> _TensorType | None:
    kind = _TENSOR_TYPES.get(kind.replace(".xla.", ".cuda.")) if isinstance(kind, str) else kind
    return kind if isinstance(kind, _TensorType) else None


def _type(original: Any, tensor: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if kind := _tensor_type(dtype):
        return tensor.to(DEVICE, kind.dtype)
    if dtype is None:
        return original(tensor).replace(f".{DEVICE_TYPE}.", f".{gpu_script.device_type}.")
    return original(tensor, dtype, *args, **kwargs)


def _set_default_tensor_type(original: Any, t: Any) -> None:
    if kind := _tensor_type(t):
        torch.set_default_dtype(kind.dtype)
    else:
        original(t)
    torch.set_default_device(DEVICE if kind else None)


def _replicate(init: Any, wrapper: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
    init(wrapper, module.to(DEVICE), *args, **kwargs)


def _scatter(forward: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, _cuda, (args, kwargs))
    return forward(wrapper, *args, **kwargs)


def _data_parallel(
    module: Any,
    inputs: Any,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
    module_kwargs: Any = None,
) -> Any:
    args = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
    return torch.nn.DataParallel(module)(*args, **module_kwargs or {})


class _Reported:
    """Takes the place of `Tensor.device`, `is_cuda` or `is_xla`."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        if tensor is None:  # Dynamo and `__torch_function__` know the getter by this descriptor
            return self._original
        device = as_reported(_true_device(tensor))
        name = self._original.__name__
        return device if name == "device" else name == f"is_{device.type}"

    def __set__(self, tensor: Any, value: Any) -> None:
        self._original.__set__(tensor, value)

    def __eq__(self, other: object) -> bool:  # or Dynamo would think that a subclass overrides it
        return other is self or other is self._original

    __hash__ = object.__hash__


def _default_device(original: Any) -> Any:
    return functools.wraps(original)(lambda: as_reported(original()))


patch(
    When.RUN,
    "The `device` of factories, `Tensor.to`, `cuda` and `type`, storages, generators, the default "
    "device, and `torch.cuda.FloatTensor` and its kin",
    *(
        changes.wrap_builtin(f"torch:{name}", by_keyword)
        for name in (*factories.functions("device"), "asarray")
    ),
    *(changes.wrap(f"torch:Tensor.{name}", _new_like) for name in (*factories.methods(), "new")),
    changes.wrap("torch:Tensor.to", _by_first_argument),
    changes.derive(  # the parameters of a lazy module refuse any method that is not on this list
        "torch.nn.parameter:UninitializedTensorMixin._allowed_methods",
        lambda methods: [*methods, torch.Tensor.to],
    ),
    changes.replace("torch:Tensor.cuda", _cuda),
    changes.wrap("torch:Tensor.type", _type),
    changes.wrap("torch:UntypedStorage.to", _to_for_storages),
    changes.wrap("torch:Generator.__new__", _by_first_argument),
    changes.wrap("torch.utils._device:DeviceContext.__init__", _by_first_argument),
    changes.wrap("torch:set_default_tensor_type", _set_default_tensor_type),
    *(changes.replace(name.replace(".", ":", 1), kind) for name, kind in _TENSOR_TYPES.items()),
    why="CUDA and XLA mean this device",
    test="runner/test_scripts.py::test_cuda_means_this_device",
)
patch(
    When.RUN,
    changes.wrap("torch.nn:DataParallel.__init__", _replicate),
    changes.wrap("torch.nn:DataParallel.forward", _scatter),
    changes.replace("torch.nn.parallel:data_parallel", _data_parallel),
    why="As with one GPU, they move the module and its inputs to it",
    test="runner/test_scripts.py::test_cuda_means_this_device",
)
patch(
    When.RUN,
    "`Tensor.device`, `is_cuda`, `is_xla` and `get_default_device`, in the user's own files",
    changes.derive("torch:Tensor.device", _Reported),
    *(changes.derive(f"torch:Tensor.is_{alias}", _Reported) for alias in ALIASES),
    changes.derive("torch:get_default_device", _default_device),
    why="The script finds its tensors where it put them. Installed libraries do not, so they "
    "choose no CUDA kernel",
    test="runner/test_scripts.py::test_cuda_means_this_device",
)
