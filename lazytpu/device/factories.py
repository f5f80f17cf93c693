"""Finds PyTorch's factories by their schemas, so that none is missed in any release."""

import functools
import inspect
from collections.abc import Iterator
from types import BuiltinFunctionType
from typing import Any

import torch

#: The submodule of `torch` for each prefix of an op's name.
_MODULES = {"fft_": "fft.", "linalg_": "linalg.", "special_": "special.", "": ""}


@functools.cache
def _schemas() -> list[torch.FunctionSchema]:
    """From TorchScript, which also has schemas for `tensor` and `as_tensor`."""
    schemas = torch._C._jit_get_all_schemas()
    return [x for x in schemas if "Device? device" in str(x) and x.name.startswith("aten::")]


def _names(option: str) -> list[str]:
    found = (x for x in _schemas() if any(a.name == option and a.kwarg_only for a in x.arguments))
    return sorted({x.name.removeprefix("aten::") for x in found if x.returns})


def functions(option: str) -> Iterator[str]:
    """The paths below `torch` of the factories that take this keyword."""
    for name in _names(option):
        prefix = next(filter(name.startswith, _MODULES))
        module = getattr(torch, _MODULES[prefix].rstrip("."), torch)
        function: Any = getattr(module, name.removeprefix(prefix), None)
        if isinstance(inspect.unwrap(function), BuiltinFunctionType):
            yield _MODULES[prefix] + name.removeprefix(prefix)


def methods() -> list[str]:
    """`Tensor.new_zeros` and its kin."""
    return [name for name in dir(torch._C.TensorBase) if name.startswith("new_")]


def overloads() -> Iterator[str]:
    """The overloads that make a dense tensor from numbers alone."""
    for schema in _schemas():
        name = f"{schema.name}.{schema.overload_name}".rstrip(".")
        is_dense = not any(word in name for word in ("sparse", "quantized", "cudnn", "token"))
        takes_tensors = any("Tensor" in str(argument.type) for argument in schema.arguments)
        if is_dense and not takes_tensors and torch._C._dispatch_has_kernel(name):
            yield f"{schema.name.removeprefix('aten::')}.{schema.overload_name or 'default'}"
