"""The `_foreach_` ops. A whole list is one node, whose body is the op applied to each tensor."""

import functools
from collections.abc import Callable
from itertools import count
from typing import Any

import torch

from lazytpu.ir import Op
from lazytpu.ir.op import PyNumber, passed_number, substitute
from lazytpu.lowering.registry import aten
from lazytpu.record import arguments, recording
from lazytpu.record.dispatch_table import Args, DispatchEntry, Kwargs
from lazytpu.record.signatures.building import Declined, with_body
from lazytpu.record.signatures.ranges import range_of
from lazytpu.record.tensor import LazyTPUTensor
from lazytpu.record.tracing import trace
from lazytpu.tape.storage import Ref
from lazytpu.tape.tape import UntraceableError, state

Call = Callable[..., Any]
"""`call(overload, *args, **kwargs)`. It goes around C++, where a number would lose its slot."""
Loop = Callable[[Args, Kwargs], Any]


def _elementwise(name: str, call: Call, x: Any, *rest: Any, **kwargs: Any) -> Any:
    """What `_foreach_<name>` does to one element of each of its lists."""
    stem, suffix = name.removesuffix("_"), "_" * name.endswith("_")
    by_tensor = bool(rest) and isinstance(rest[-1], torch.Tensor)
    if stem in ("addcmul", "addcdiv"):
        value = {"value": rest[2]} if len(rest) > 2 else {}
        return call(getattr(aten, name).default, x, *rest[:2], **value)
    if stem in ("add", "sub", "mul", "div"):
        return call(getattr(aten, name).Tensor, x, *rest, **kwargs)
    if stem in ("clamp_min", "clamp_max", "maximum", "minimum"):
        stem = {"maximum": "clamp_min", "minimum": "clamp_max"}.get(stem, stem)
        packet = getattr(aten, stem + suffix)
        return call(packet.Tensor if by_tensor else packet.default, x, *rest)
    if stem == "lerp":
        packet = getattr(aten, name)
        return call(packet.Tensor if by_tensor else packet.Scalar, x, *rest)
    if stem == "pow" and not isinstance(x, torch.Tensor):
        return call(aten.pow.Scalar, x, *rest)
    if stem == "pow" and not by_tensor:
        return call(aten.pow_.Scalar if suffix else aten.pow.Tensor_Scalar, x, *rest)
    if stem == "norm":
        dtype = {"dtype": rest[1]} if len(rest) > 1 else kwargs
        return call(aten.linalg_vector_norm.default, x, *rest[:1], **dtype)
    if stem == "powsum":
        return x.to(rest[1] if len(rest) > 1 else x.dtype).abs().pow(*rest[:1] or [2]).sum()
    return getattr(aten, name)(x, *rest, **kwargs)


def _loop(entry: DispatchEntry, call: Call, args: Args, kwargs: Kwargs) -> Any:
    name = entry.func.overloadpacket.__name__.removeprefix("_foreach_")
    lengths = [len(arg) for arg in args if isinstance(arg, list | tuple)]
    if not lengths[0]:
        raise RuntimeError("Tensor list must have at least one tensor.")
    if len(set(lengths)) > 1:
        raise RuntimeError(f"Tensor lists must have the same number of tensors, got {lengths}")
    columns = [arg if isinstance(arg, list | tuple) else [arg] * lengths[0] for arg in args]
    results = [_elementwise(name, call, *row, **kwargs) for row in zip(*columns, strict=True)]
    return None if entry.schema.is_mutable else results


def record_foreach(call: Call, entry: DispatchEntry, args: Args, kwargs: Kwargs) -> Any:
    if len(args) == 4 and isinstance(args[3], torch.Tensor):
        args = (*args[:3], args[3].tolist())  # addcmul's scalars, as one CPU tensor
    written = args[0] if entry.schema.is_mutable else []
    return record_loop(functools.partial(_loop, entry, call), entry, args, kwargs, written)


def record_loop(
    loop: Loop, entry: DispatchEntry, args: Args, kwargs: Kwargs, written: list[torch.Tensor]
) -> Any:
    """Records all that `loop` does as one node. The tensors that it writes come first in `args`."""
    key, refs, numbers = arguments.split(entry, args, kwargs)
    op = Declined("it is inside a trace")
    if not state.tape.tracing:
        # Tracing validates the numbers, so a new range is traced again. The first op is reused.
        checked = (key, frozenset(range_of(number.real) for number in numbers))
        op = entry.find(checked)
        if op is None:
            traced = _traced(loop, entry, args, kwargs, refs, numbers)
            op = entry.remember(checked, entry.find(key) or entry.remember(key, traced))
    if isinstance(op, Declined) or (op.writes and _writes_alias(refs, written)):
        result = loop(args, kwargs)
    else:
        value = recording.append(op, refs, numbers, args, kwargs)
        result = recording.returned(op, value, args, kwargs)
    torch._C._increment_version(written)  # PyTorch leaves this to the kernel
    return result


def _writes_alias(refs: list[Ref], targets: list[torch.Tensor]) -> bool:
    """Whether the order of the writes could matter, or one of them needs refusing."""
    written = {ref[0] for ref in refs[: len(targets)] if not ref[1].expanded}
    return (
        len(written) < len(targets)
        or not written.isdisjoint([ref[0] for ref in refs[len(targets) :]])
        or not isinstance(targets[0], LazyTPUTensor)
    )


def _traced(
    loop: Loop,
    entry: DispatchEntry,
    args: Args,
    kwargs: Kwargs,
    refs: list[Ref],
    numbers: list[PyNumber],
) -> Op | Declined:
    def body(placeholders: list[LazyTPUTensor]) -> Any:
        tensors, slots = iter(placeholders), count()

        def fill(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return next(tensors)
            is_number = isinstance(leaf, PyNumber) and not isinstance(leaf, bool)
            return passed_number(leaf, next(slots)) if is_number else leaf

        given = substitute(args, fill)
        return loop(given, {name: fill(value) for name, value in kwargs.items()})

    try:
        traced = trace(entry.name, body, [ref[1] for ref in refs])
        return with_body(entry, args, kwargs, refs, traced, numbers)
    except UntraceableError as error:
        return Declined(str(error))
