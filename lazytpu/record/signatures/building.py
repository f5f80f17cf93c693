"""Decides, once per signature, how an op runs: by its rule, by a decomposition, or on the CPU."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from lazytpu import settings
from lazytpu.errors import LazyTPUError
from lazytpu.ir import Layout, Op, ResultRef, structure
from lazytpu.ir.numbers import kind_of
from lazytpu.ir.op import PassedNumber, PyNumber
from lazytpu.lowering.nodes import lower_on_trial
from lazytpu.lowering.registry import Unsupported, own_decompositions
from lazytpu.record import arguments
from lazytpu.record.dispatch_table import Args, DispatchEntry, Kwargs
from lazytpu.record.signatures import specs
from lazytpu.record.signatures.inference import infer
from lazytpu.record.signatures.ranges import ranges_of
from lazytpu.record.tensor import LazyTPUTensor
from lazytpu.record.tracing import trace
from lazytpu.tape import precision
from lazytpu.tape.storage import Ref
from lazytpu.tape.tape import UntraceableError, state


@dataclasses.dataclass(frozen=True)
class Declined:
    reason: str


_NO_RULE = Declined("it has no lowering")
_VALUE_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_being_traced: set[Any] = set()


def select(
    entry: DispatchEntry, args: Args, kwargs: Kwargs
) -> tuple[Op | Declined, list[Ref], list[PyNumber]]:
    """The signature of a call, with its tensors and its numbers."""
    key, refs, numbers = arguments.split(entry, args, kwargs)
    declined, rule = _NO_RULE, entry.rule
    if rule is not None:
        setting = rule.precision and precision.current(rule.precision)
        checked = key, (setting, ranges_of(numbers) if numbers else None)
        op = entry.cache.get(checked) or entry.find(checked)
        op = op or entry.remember(checked, _by_rule(entry, args, kwargs, refs, numbers, checked))
        if type(op) is Op:
            return op, refs, numbers
        declined = op
    if _decomposition(entry) is None:
        return declined, refs, numbers

    if state.tape.tracing and any(isinstance(number, PassedNumber) for number in numbers):
        raise UntraceableError(f"{entry.name} would fix a number that may change")
    # A decomposition may branch on a number, so here the numbers are part of the key.
    like = (key, precision.settings())
    key = (like, repr(numbers))
    found = entry.find(key)
    if found is None:
        if (entry, key) in _being_traced:
            raise UntraceableError(f"{entry.name} has no lowering")
        try:
            _being_traced.add((entry, key))
            traced = _decomposed(entry, args, kwargs, refs)
        finally:
            _being_traced.discard((entry, key))
        if isinstance(traced, Declined):
            found = entry.remember(key, (traced, []))
        else:
            # Traces that differ only in their numbers are one signature.
            assert traced.body is not None
            traced.body, inner = traced.body.with_numbers_passed(len(numbers))
            traced.specializes, all_numbers = True, [*numbers, *inner]
            same = like, traced.body, traced.results, traced.writes, repr(traced.returns)
            op = entry.find(same) or entry.remember(
                same, with_body(entry, args, kwargs, refs, traced, all_numbers)
            )
            found = entry.remember(key, (op, all_numbers))
    return found[0], refs, found[1]


def signature(
    entry: DispatchEntry, args: Args, kwargs: Kwargs, refs: Sequence[Ref], **fields: Any
) -> Op:
    positional, keywords = arguments.template(entry, args, kwargs)
    return Op(
        name=(entry.rule and entry.rule.name) or entry.name,
        target=entry.func,
        operands=tuple(ref[1].type for ref in refs),
        args=positional,
        kwargs=keywords,
        default_dtype=torch.get_default_dtype(),
        **fields,
    )


def _by_rule(
    entry: DispatchEntry,
    args: Args,
    kwargs: Kwargs,
    refs: list[Ref],
    numbers: list[PyNumber],
    key: Args,
) -> Op | Declined:
    pattern, sizes = specs.pattern_of(entry, *key)
    op = pattern.op_at(entry, args, kwargs, refs, sizes)
    if op is None or settings.checks_itself("programs"):
        exact = _exactly(entry, args, kwargs, refs, numbers)
        assert op is None or (isinstance(exact, Op) and specs.is_same(op, exact)), op
        if isinstance(exact, Declined):
            return exact
        if op is None and sizes and pattern.is_due():
            spec = specs.generalize(entry, args, kwargs, numbers, sizes, exact)
            pattern.specs += [spec] if spec else []
        op = op or exact
    # Calls that differ only in their operands' strides lower alike, and so must be one key.
    lowered = *structure.split(op), op.results, *map(kind_of, numbers)
    return entry.find(lowered) or entry.remember(lowered, op)


def _exactly(
    entry: DispatchEntry, args: Args, kwargs: Kwargs, refs: list[Ref], numbers: list[PyNumber]
) -> Op | Declined:
    assert entry.rule is not None
    try:
        returns, results = infer(entry, args, kwargs)
    except UntraceableError as error:
        return Declined(str(error))
    op = signature(entry, args, kwargs, refs, returns=returns, results=results)
    if entry.rule.precision:
        op.precision = precision.current(entry.rule.precision)
    try:
        lower_on_trial(op, numbers)
    except Unsupported as error:
        return Declined(f"its lowering does not cover {error}")
    except (TypeError, ValueError, AttributeError, AssertionError, KeyError) as error:
        raise LazyTPUError(f"cannot lower {op!r}: {error}") from error
    op.results += tuple(refs[index][1].packed() for index in op.writes)
    return op


@functools.cache
def _decomposition(entry: DispatchEntry) -> Callable[..., Any] | None:
    func = entry.func
    if func in own_decompositions():
        return own_decompositions()[func]
    if func.namespace not in ("aten", "prims") or _VALUE_DEPENDENT.intersection(func.tags):
        return None
    if func in torch._decomp.decomposition_table:
        return torch._decomp.decomposition_table[func]
    # These C++ kernels are written in terms of other ops, and so suit any device.
    for key in ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"):
        if entry.has_kernel(key):
            return functools.partial(func._op_dk, getattr(torch._C.DispatchKey, key))
    return None


def _decomposed(entry: DispatchEntry, args: Args, kwargs: Kwargs, refs: list[Ref]) -> Op | Declined:
    decompose = _decomposition(entry)
    assert decompose is not None

    def call(placeholders: list[LazyTPUTensor]) -> Any:
        remaining = iter(placeholders)
        given, named = arguments.map_tensors(lambda _: next(remaining), args, kwargs)
        returned = decompose(*given, **named)
        if returned is NotImplemented:
            raise UntraceableError("its decomposition does not cover these arguments")
        return _conformed(returned, returns, results)

    try:
        returns, results = infer(entry, args, kwargs)
    except UntraceableError as error:
        return Declined(str(error))
    try:
        traced = trace(entry.name, call, [ref[1] for ref in refs])
    except UntraceableError as error:
        return Declined(str(error))
    except Exception as error:
        # The arguments are good, so the fault is the decomposition's. The CPU has the answer.
        summary = str(error).partition("\n")[0][:200]
        return Declined(f"its decomposition failed with {type(error).__name__}: {summary}")
    fresh = len(traced.results) - len(traced.writes)
    if fresh == len(results):
        traced.results = results + traced.results[fresh:]
    return traced


def with_body(
    entry: DispatchEntry,
    args: Args,
    kwargs: Kwargs,
    refs: list[Ref],
    traced: Op,
    numbers: list[PyNumber],
) -> Op:
    """The signature of a traced call."""
    fields = ("body", "returns", "results", "writes", "specializes")
    op = signature(entry, args, kwargs, refs, **{name: getattr(traced, name) for name in fields})
    lower_on_trial(op, numbers)
    return op


def _conformed(returned: Any, expected: Any, results: Sequence[Layout]) -> Any:
    """A decomposition's results in the op's own dtypes, and without those that it leaves out."""
    if isinstance(expected, list | tuple):
        pairs: Iterator[tuple[Any, Any]] = zip(returned, expected, strict=True)
        return type(expected)(_conformed(*pair, results) for pair in pairs)
    if not isinstance(expected, ResultRef) or returned is None:
        return None if expected is None else returned
    layout = results[expected.index]
    if returned.shape != layout.shape:
        raise UntraceableError(f"its decomposition gives {tuple(returned.shape)} for {layout.type}")
    return returned.to(layout.dtype)
