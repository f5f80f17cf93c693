"""Decides, once per signature, how an op runs: by its rule, by a decomposition, or on the CPU."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from lazytpu.errors import LazyTPUError
from lazytpu.frontend import arguments
from lazytpu.frontend.inference import infer
from lazytpu.frontend.plans import Args, Kwargs, Plan
from lazytpu.frontend.ranges import ranges_of
from lazytpu.frontend.tensor import LazyTPUTensor
from lazytpu.frontend.tracing import Trace, trace
from lazytpu.ir import Layout, Op, ResultRef
from lazytpu.ir.numbers import kind_of
from lazytpu.ir.op import PassedNumber, PyNumber
from lazytpu.lowering.nodes import rehearse
from lazytpu.lowering.registry import Unsupported, own_decompositions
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
    plan: Plan, args: Args, kwargs: Kwargs
) -> tuple[Op | Declined, list[Ref], list[PyNumber]]:
    """The signature of a call, with its tensors and its numbers."""
    key, refs, numbers = arguments.split(plan, args, kwargs)
    declined, rule = _NO_RULE, plan.rule
    if rule is not None:
        if rule.precision:
            key = (key, precision.current(rule.precision))
        checked = (key, ranges_of(numbers)) if numbers else key
        op = plan.cache.get(checked) or plan.find(checked)
        op = op or plan.remember(checked, _by_rule(plan, args, kwargs, refs, numbers))
        if type(op) is Op:
            return op, refs, numbers
        declined = op
    if _decomposition(plan) is None:
        return declined, refs, numbers

    if state.tape.tracing and any(isinstance(number, PassedNumber) for number in numbers):
        raise UntraceableError(f"{plan.name} would fix a number that may change")
    # A decomposition may branch on a number, so here the numbers are part of the key.
    like = (key, precision.settings())
    key = (like, repr(numbers))
    found = plan.find(key)
    if found is None:
        if (plan, key) in _being_traced:
            raise UntraceableError(f"{plan.name} has no lowering")
        try:
            _being_traced.add((plan, key))
            traced = _decomposed(plan, args, kwargs, refs)
        finally:
            _being_traced.discard((plan, key))
        if isinstance(traced, Declined):
            found = plan.remember(key, (traced, []))
        else:
            # Traces that differ only in their numbers are one signature.
            traced, all_numbers = traced.with_numbers_passed_in(numbers)
            op = plan.find(same := (like, traced.structure())) or plan.remember(
                same, with_body(plan, args, kwargs, refs, traced, all_numbers)
            )
            found = plan.remember(key, (op, all_numbers))
    return found[0], refs, found[1]


def signature(plan: Plan, args: Args, kwargs: Kwargs, refs: Sequence[Ref], **fields: Any) -> Op:
    positional, keywords = arguments.template(plan, args, kwargs)
    return Op(
        name=(plan.rule and plan.rule.name) or plan.name,
        target=plan.func,
        operands=tuple(ref[1].type for ref in refs),
        args=positional,
        kwargs=keywords,
        default_dtype=torch.get_default_dtype(),
        **fields,
    )


def _by_rule(
    plan: Plan, args: Args, kwargs: Kwargs, refs: list[Ref], numbers: list[PyNumber]
) -> Op | Declined:
    assert plan.rule is not None
    try:
        returns, results = infer(plan, args, kwargs)
    except UntraceableError as error:
        return Declined(str(error))
    op = signature(plan, args, kwargs, refs, returns=returns, results=results)
    if plan.rule.precision:
        op.precision = precision.current(plan.rule.precision)
    try:
        rehearse(op, numbers)
    except Unsupported as error:
        return Declined(f"its lowering does not cover {error}")
    except (TypeError, ValueError, AttributeError, AssertionError, KeyError) as error:
        raise LazyTPUError(f"cannot lower {op!r}: {error}") from error
    op.results += tuple(refs[index][1].packed() for index in op.writes)
    # Calls that differ only in their operands' strides lower alike, and so must be one key.
    return plan.find(key := _as_lowered(op, numbers)) or plan.remember(key, op)


def _as_lowered(op: Op, numbers: Sequence[PyNumber]) -> Hashable:
    """All that a rule can see without leaving a guard."""
    static = repr((op.args, op.kwargs, op.returns)), *map(kind_of, numbers)
    # What its trial found may depend on the range that the numbers were in.
    found = op.random, op.can_fail, op.writes, len(op.validators)
    return op.operands, op.results, static, found, op.precision, op.default_dtype


@functools.cache
def _decomposition(plan: Plan) -> Callable[..., Any] | None:
    func = plan.func
    if func in own_decompositions():
        return own_decompositions()[func]
    if func.namespace not in ("aten", "prims") or _VALUE_DEPENDENT.intersection(func.tags):
        return None
    if func in torch._decomp.decomposition_table:
        return torch._decomp.decomposition_table[func]
    # These C++ kernels are written in terms of other ops, and so suit any device.
    for key in ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"):
        if plan.has_kernel(key):
            return functools.partial(func._op_dk, getattr(torch._C.DispatchKey, key))
    return None


def _decomposed(plan: Plan, args: Args, kwargs: Kwargs, refs: list[Ref]) -> Trace | Declined:
    decompose = _decomposition(plan)
    assert decompose is not None

    def call(placeholders: list[LazyTPUTensor]) -> Any:
        remaining = iter(placeholders)
        given, named = arguments.map_tensors(lambda _: next(remaining), args, kwargs)
        returned = decompose(*given, **named)
        if returned is NotImplemented:
            raise UntraceableError("its decomposition does not cover these arguments")
        return _conformed(returned, returns, results)

    try:
        returns, results = infer(plan, args, kwargs)
    except UntraceableError as error:
        return Declined(str(error))
    try:
        traced = trace(call, [ref[1] for ref in refs])
    except UntraceableError as error:
        return Declined(str(error))
    except Exception as error:
        # The arguments are good, so the fault is the decomposition's. The CPU has the answer.
        summary = str(error).partition("\n")[0][:200]
        return Declined(f"its decomposition failed with {type(error).__name__}: {summary}")
    fresh = len(traced.results) - len(traced.writes)
    if fresh == len(results):
        traced = dataclasses.replace(traced, results=results + traced.results[fresh:])
    return traced


def with_body(
    plan: Plan,
    args: Args,
    kwargs: Kwargs,
    refs: list[Ref],
    traced: Trace,
    numbers: list[PyNumber],
) -> Op:
    """The signature of a traced call."""
    op = signature(plan, args, kwargs, refs, **vars(traced))
    rehearse(op, numbers)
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
