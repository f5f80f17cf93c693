"""In-place and `out=` ops, recorded as the op that returns the result and then a write."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from lazytpu.ir import Layout, TensorType, primitives
from lazytpu.record import arguments, geometry, recording
from lazytpu.record.dispatch_table import Args, DispatchEntry, Kwargs
from lazytpu.record.fallback import run_on_cpu
from lazytpu.record.signatures import trials
from lazytpu.record.signatures.building import Declined, select
from lazytpu.record.tensor import DEVICE, LazyTPUTensor
from lazytpu.tape.storage import Ref
from lazytpu.tape.tape import state

_FACTORY_OPTIONS = ("dtype", "layout", "device", "pin_memory")
#: PyTorch lets these write to an expanded tensor.
_MAY_OVERLAP = ("fill_", "zero_", "masked_fill_", "index_fill_", "index_put_", "_index_put_impl_")


def functional_twin(func: OpOverload) -> OpOverload | None:
    """The overload that returns what this one writes, if it writes nothing else."""
    schema = func._schema
    written = [a for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    has_out = all(argument.is_out for argument in written)
    in_place = len(written) == 1 and schema.arguments[0].name == written[0].name
    if not written or not (has_out or in_place) or any(str(a.type) != "Tensor" for a in written):
        return None

    def inputs(of: Any) -> list[tuple[str, bool]]:
        dropped = [a for a in of.arguments if a.is_out or (has_out and a.name in _FACTORY_OPTIONS)]
        return [(str(a.type), a.kwarg_only) for a in of.arguments if a not in dropped]

    name = func.overloadpacket.__name__
    stem = (
        f"__{name[3:]}" if name.startswith("__i") else name if has_out else name.removesuffix("_")
    )
    for candidate in (stem, f"{stem}_functional"):
        packet = getattr(getattr(torch.ops, func.namespace), candidate, None)
        for twin in (
            (getattr(packet, overload) for overload in packet.overloads()) if packet else ()
        ):
            if (
                not twin._schema.is_mutable
                and len(twin._schema.returns) == len(written)
                and inputs(twin._schema) == inputs(schema)
                and _passes_on_its_options(schema, twin._schema)
                and torch._C._dispatch_has_kernel(twin.name())
            ):
                return twin
    return None


def _passes_on_its_options(schema: Any, twin: Any) -> bool:
    keywords = {a.name for a in schema.arguments if a.kwarg_only and not a.is_out}
    return keywords <= {argument.name for argument in twin.arguments}


def record_in_place(entry: DispatchEntry, args: Args, kwargs: Kwargs) -> Any:
    target = destination(args[0])
    ref = target._ref
    twin = entry.functional
    if twin.run is not recording.record:
        _check_write(entry, args, kwargs, [target])
        return _assign(entry, target, twin.run(twin, args, kwargs))
    op, refs, numbers = select(twin, args, kwargs)
    if isinstance(op, Declined):
        return run_on_cpu(entry, args, kwargs, op.reason)
    result, layout = op.results[0].type, ref[1]
    if result != layout.type or layout.expanded:
        _check_fits(entry, result, layout)
        if result != layout.type:
            _check_write(entry, args, kwargs, [target], converts=True)
    for other in refs[1:]:
        if other[0] is ref[0]:
            _check_write(entry, args, kwargs, [target])
    value = recording.append(op, refs, numbers, args, kwargs)
    state.tape.write(ref, _converted(value, result, layout))
    return target


def record_out(entry: DispatchEntry, args: Args, kwargs: Kwargs) -> Any:
    twin = entry.functional
    outs = [destination(kwargs[name]) for name in entry.outs]
    rest = trials.without_outs(entry, kwargs)
    if "device" in twin.numeric_by_name:
        rest["device"] = DEVICE
    takes_dtype = "dtype" in twin.numeric_by_name and "norm" not in twin.name
    if takes_dtype and arguments.by_name(twin, args, rest).get("dtype") is None:
        rest["dtype"] = outs[0].dtype  # reductions and factories compute in the dtype of `out`
    results = twin.run(twin, args, rest)
    results = results if len(outs) > 1 else [results]
    for out, result in zip(outs, results, strict=True):
        check_castable(result.dtype, out.dtype)
        is_operand = any(out is arg for arg in args)
        if is_operand and out.shape != result.shape and torch.Tag.pointwise in twin.func.tags:
            raise shape_mismatch(out.shape, result.shape)
    converts = len({x.dtype for x in arguments.tensors_in(args, results, *kwargs.values())}) > 1
    _check_write(entry, args, kwargs, outs, converts)
    for out, result in zip(outs, results, strict=True):
        if out.shape != result.shape:
            _resize_out(out, result)
        _assign(entry, out, result)
    return tuple(outs) if len(outs) > 1 else outs[0]


def _check_write(
    entry: DispatchEntry,
    args: Args,
    kwargs: Kwargs,
    targets: Sequence[LazyTPUTensor],
    converts: bool = False,
) -> None:
    """Tries the CPU kernel to learn if it allows a converted result or an overlapping operand."""
    tensors = arguments.tensors_in(args, *kwargs.values())
    refs = [x._ref if isinstance(x, LazyTPUTensor) else None for x in tensors]
    shared: dict[int, tuple[int, int]] = {}
    for target in (x._ref for x in targets):
        owner = refs.index(target)
        for index, ref in enumerate(refs):
            if ref is None or index == owner or not _overlaps(target, ref):
                continue
            if torch.Tag.pointwise in entry.functional.func.tags or ref[1].dtype != target[1].dtype:
                check_no_partial_overlap(target, ref)
            else:
                # PyTorch asks only whether two tensors overlap wholly, in part or not at all.
                shared[index] = owner, int(ref[1].shape == target[1].shape and ref[2] != target[2])
    if shared or converts:
        key = (*[ref and ref[1] for ref in refs], kwargs.get("dtype"), *shared.items())
        if not entry.find(key):
            _try_write(entry, args, kwargs, shared)
            entry.remember(key, True)


def _try_write(entry: DispatchEntry, args: Args, kwargs: Kwargs, shared: trials.Shared) -> None:
    twin = entry.functional
    try:
        trials.check(twin, args, trials.without_outs(entry, kwargs))
    except Exception:
        return  # the stand-ins' values do not suit the op, so its errors say nothing of the write
    trials.check(entry, args, kwargs, shared=shared)


def _resize_out(out: LazyTPUTensor, result: LazyTPUTensor) -> None:
    if out.numel():
        warnings.warn(
            f"An output with one or more elements was resized since it had shape {list(out.shape)},"
            f" which does not match the required output shape {list(result.shape)}.",
            stacklevel=2,
        )
    geometry.resize(out, result._ref[1].packed(out.dtype))


def _assign(entry: DispatchEntry, target: LazyTPUTensor, result: LazyTPUTensor) -> LazyTPUTensor:
    type_ = result._ref[1].type
    _check_fits(entry, type_, target._ref[1])
    store(target._ref, state.tape.read(result._ref), type_)
    return target


def destination(tensor: torch.Tensor) -> LazyTPUTensor:
    if not isinstance(tensor, LazyTPUTensor):
        raise arguments.mixed_devices(tensor)
    return tensor


def store(ref: Ref, value: int, type_: TensorType) -> None:
    """Writes a value through `ref`, converted and broadcast."""
    state.tape.overwrite(ref, _converted(value, type_, ref[1]))


def _converted(value: int, type_: TensorType, layout: Layout) -> int:
    if type_ == layout.type:
        return value
    return state.tape.append(primitives.cast_op(type_, layout.packed()), (value,))


def _check_fits(entry: DispatchEntry, result: TensorType, target: Layout) -> None:
    check_castable(result.dtype, target.dtype)
    if result.shape != target.shape:
        raise shape_mismatch(target.shape, result.shape)
    if entry.func.overloadpacket.__name__ not in _MAY_OVERLAP:
        check_not_expanded(target)


def shape_mismatch(target: Sequence[int], result: Sequence[int]) -> RuntimeError:
    return RuntimeError(
        f"output with shape {list(target)} doesn't match the broadcast shape {list(result)}"
    )


def check_castable(result: torch.dtype, target: torch.dtype) -> None:
    if not torch.can_cast(result, target):
        raise RuntimeError(
            f"result type {result} can't be cast to the desired output type {target}"
        )


def check_not_expanded(target: Layout) -> None:
    if target.expanded:
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a "
            "single memory location. Please clone() the tensor before performing the operation."
        )


def check_no_partial_overlap(target: Ref, operand: Ref) -> None:
    same = _byte_range(target) == _byte_range(operand) and target[1].strides == operand[1].strides
    if not same and _overlaps(target, operand):
        raise RuntimeError(
            "unsupported operation: some elements of the input tensor and the written-to tensor "
            "refer to a single memory location. Please clone() the tensor before performing the "
            "operation."
        )


def _overlaps(first: Ref, second: Ref) -> bool:
    """Like PyTorch, it judges only windows without gaps."""
    if first[0] is not second[0] or not (first[1].dense and second[1].dense):
        return False
    a, b = _byte_range(first), _byte_range(second)
    return bool(a and b) and a.start < b.stop and b.start < a.stop


def _byte_range(ref: Ref) -> range:
    _, layout, offset = ref
    return range(offset * layout.dtype.itemsize, (offset + layout.extent) * layout.dtype.itemsize)
