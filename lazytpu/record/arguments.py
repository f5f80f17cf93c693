"""Splits a call's arguments into tensors, changing numbers and a hashable rest."""

from collections.abc import Callable, Iterable
from itertools import repeat
from operator import itemgetter
from typing import Any

import torch

from lazytpu.ir import Literal, NumberRef, OperandRef
from lazytpu.ir.op import PassedComplex, PassedFloat, PassedInt, PyNumber, substitute
from lazytpu.record import transfers
from lazytpu.record.dispatch_table import Args, DispatchEntry, Kwargs
from lazytpu.record.tensor import DEVICE, DeviceParameter, LazyTPUTensor
from lazytpu.tape.storage import Ref

_INTS = {int: int, PassedInt: int}
_FRACTIONS = {float: float, PassedFloat: float, complex: complex, PassedComplex: complex}
STATIC = {type(None), str, torch.dtype, torch.device, torch.layout, torch.memory_format}
_TRUE, _FALSE = "True", "False"  # as bools they would equal 1 and 0
_ONLY_TENSORS = {LazyTPUTensor}
_layout_of = itemgetter(1)
_default_dtype = torch.get_default_dtype


def split(
    entry: DispatchEntry, args: Args, kwargs: Kwargs
) -> tuple[Args, list[Ref], list[PyNumber]]:
    """The signature's key, the tensors and the numbers. This runs for every op, so it is terse."""
    key: list[Any] = [_default_dtype()]
    refs: list[Ref] = []
    numbers: list[PyNumber] = []
    _split(args, entry.numeric, key, refs, numbers)
    if kwargs:
        key.extend(kwargs)
        _split(kwargs.values(), map(entry.numeric_by_name.get, kwargs), key, refs, numbers)
    return tuple(key), refs, numbers


def _split(
    values: Iterable[Any], flags: Iterable[Any], key: list[Any], refs: list[Ref], numbers: list[Any]
) -> None:
    for value, numeric in zip(values, flags):  # noqa: B905
        cls = type(value)
        if cls is LazyTPUTensor or cls is DeviceParameter:
            ref = value._ref
            key.append(ref[1])
            refs.append(ref)
        elif cls is list or cls is tuple:
            if not numeric and value and type(value[0]) is not float:
                key.append(tuple(value))
            elif {*map(type, value)} == _ONLY_TENSORS:  # an optimizer passes hundreds
                found = [tensor._ref for tensor in value]
                key += len(found), *map(_layout_of, found)
                refs += found
            else:
                key.append(len(value))
                _split(value, repeat(numeric), key, refs, numbers)
        elif cls in _FRACTIONS:
            key.append(_FRACTIONS[cls])
            numbers.append(value)
        elif cls in _INTS:
            key.append(int if numeric else value)
            if numeric:
                numbers.append(value)
        elif cls is bool:
            key.append(_TRUE if value else _FALSE)
        elif cls in STATIC:
            key.append(value)
        elif isinstance(value, torch.Tensor):
            ref = on_device(value)._ref
            key.append(ref[1])
            refs.append(ref)
        else:
            key.append(torch.Generator if isinstance(value, torch.Generator) else repr(value))


def on_device(tensor: torch.Tensor) -> LazyTPUTensor:
    """As on CUDA, a 0-d CPU tensor may mix with device tensors, and no other."""
    if isinstance(tensor, LazyTPUTensor):
        return tensor
    if tensor.dim() or tensor.device.type != "cpu":
        raise mixed_devices(tensor)
    return transfers.upload(tensor)


def mixed_devices(stranger: torch.Tensor) -> RuntimeError:
    transfers.refuse_unsupported(stranger)
    return RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{DEVICE} and {stranger.device}!"
    )


def map_tensors(fn: Callable[[Any], Any], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments with `fn` applied to each tensor, in the order of `split`."""

    def fill(value: Any) -> Any:
        return fn(value) if isinstance(value, torch.Tensor) else value

    return substitute(args, fill), {name: substitute(v, fill) for name, v in kwargs.items()}


def tensors_in(*nested: Any) -> list[torch.Tensor]:
    tensors = []
    for item in nested:
        if type(item) is list or type(item) is tuple:
            tensors += tensors_in(*item)
        elif isinstance(item, torch.Tensor):
            tensors.append(item)
    return tensors


def by_name(entry: DispatchEntry, args: Args, kwargs: Kwargs) -> Kwargs:
    """The arguments that were passed, under their names in the schema."""
    return dict(zip(entry.numeric_by_name, args, strict=False)) | kwargs


def template(entry: DispatchEntry, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Every argument of the schema, with a placeholder for each tensor and number."""
    counts = {OperandRef: 0, NumberRef: 0}

    def placeholder(kind: Any) -> Any:
        counts[kind] += 1
        return kind(counts[kind] - 1)

    def abstract(name: str, value: Any, literal: bool) -> Any:
        numeric = entry.numeric_by_name[name]

        def fill(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return placeholder(OperandRef)
            if isinstance(leaf, float | complex) or (numeric and isinstance(leaf, int)):
                return Literal(leaf) if literal or type(leaf) is bool else placeholder(NumberRef)
            return None if isinstance(leaf, torch.Generator) else leaf

        return substitute(value, fill)

    passed = {name: abstract(name, v, False) for name, v in by_name(entry, args, kwargs).items()}
    full = {
        a: passed[a.name] if a.name in passed else abstract(a.name, a.default_value, True)
        for a in entry.schema.arguments
    }
    positional = tuple(value for argument, value in full.items() if not argument.kwarg_only)
    return positional, {a.name: value for a, value in full.items() if a.kwarg_only}
