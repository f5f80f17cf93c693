"""`torch.cond` and `torch.while_loop`, each as one op.

Each returns `NotImplemented` for what only the host can run. It then reads the condition.
"""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from lazytpu.errors import LazyTPUError
from lazytpu.ir import Function, Layout, Op
from lazytpu.ir.bodies import COND, WHILE, WHILE_BACKWARD, Counts
from lazytpu.ir.op import PyNumber
from lazytpu.record import arguments, dispatch, tracing
from lazytpu.record.control_flow import bodies, loops
from lazytpu.record.tensor import DEVICE, LazyTPUTensor
from lazytpu.tape.tape import UntraceableError, state

Code = Callable[..., Any]
#: Whether `jit` has turned Dynamo off, which would have refused a function that has effects.
without_dynamo = contextvars.ContextVar("without_dynamo", default=False)
_TURNS = Layout.contiguous((), torch.int32)


class _Branch:
    """A function that is traced with no backward pass, and writes nothing."""

    def __init__(self, fn: Code, args: Sequence[Any], first_slot: int = 0) -> None:
        with bodies.isolated() as tape:
            inputs = list(map(tape.placeholder, loops.layouts(_tensors(args))))
            with bodies.unwritten(inputs):
                self.leaves, self.tree = pytree.tree_flatten(fn(*_with_tensors(args, inputs)))
            outputs = list(map(tape.value_of, _on_device(_tensors(self.leaves))))
        self.body, self.numbers = tape.body(outputs).with_numbers_passed(first_slot)
        self.results = tuple(loops.layouts(_tensors(self.leaves)))

    def kinds(self) -> Any:
        return self.tree, [Layout.of(x).type if torch.is_tensor(x) else x for x in self.leaves]


def _tensors(args: Sequence[Any]) -> list[torch.Tensor]:
    return [x for x in args if isinstance(x, torch.Tensor)]


def _with_tensors(args: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
    rest = iter(tensors)
    return [next(rest) if isinstance(x, torch.Tensor) else x for x in args]


def _on_device(values: Sequence[Any]) -> Sequence[Any]:
    if not all(isinstance(x, LazyTPUTensor) for x in values):
        raise UntraceableError("it has a value on the host")
    return values


def _can_be_operands(args: Sequence[Any]) -> bool:
    is_ours = (isinstance(x, LazyTPUTensor) or (x.is_cpu and not x.dim()) for x in _tensors(args))
    return all(is_ours) and not dispatch.interceptor


def _can_be_traced(*functions: Code) -> bool:
    """The user's Python may have side effects on each turn. Dynamo's graphs have only ops."""
    if not all(isinstance(fn, torch.fx.GraphModule) for fn in functions):
        return without_dynamo.get()
    modules = (x for fn in functions for x in fn.modules() if isinstance(x, torch.fx.GraphModule))  # type: ignore[attr-defined]
    return not any(node.kwargs.get("generator") for x in modules for node in x.graph.nodes)


def cond(pred: Any, if_true: Code, if_false: Code, operands: Sequence[Any]) -> Any:
    if not (isinstance(pred, LazyTPUTensor) and pred.numel() == 1 and _can_be_operands(operands)):
        return NotImplemented
    if not _can_be_traced(if_true, if_false):
        return NotImplemented
    with state.lock:
        try:
            first = _Branch(if_true, operands)
            second = _Branch(if_false, operands, len(first.numbers))
        except Exception:  # the host raises it again if it takes that branch
            return NotImplemented
        if first.kinds() != second.kinds():
            return NotImplemented
        inputs, numbers = [pred, *_tensors(operands)], first.numbers + second.numbers
        both = first.body, second.body

        def make() -> Op:
            return bodies.holder(
                COND, loops.layouts(inputs), numbers, first.results, *both, runs=both
            )

        op = tracing.interned((COND, Layout.of(pred).type, both, first.results), make)
        return first.tree.unflatten(_with_tensors(first.leaves, bodies.record(op, inputs, numbers)))


def while_loop(
    test: Code, body: Code, carried: Sequence[Any], extras: Sequence[Any], **options: Any
) -> Any:
    if options or not (_can_be_operands(extras) and _can_be_traced(test, body)):
        return NotImplemented
    with state.lock:
        inputs = [*carried, *map(arguments.on_device, _tensors(extras))]
        counts = Counts(len(carried), len(inputs) - len(carried))

        def turn_of(inputs: list[Any]) -> Sequence[torch.Tensor]:
            return _on_device(body(*_with_tensors([*carried, *extras], inputs)))

        try:
            tested = _Branch(test, [*_on_device(carried), *extras])
            turn, numbers = loops.trace_turn(turn_of, inputs, counts, len(tested.numbers))
        except Exception:  # the host raises it again if it runs the body
            return NotImplemented
        if [x.type for x in tested.results] != [((), torch.bool)]:
            return NotImplemented
        numbers, key = tested.numbers + numbers, (WHILE, tested.body, turn)
        ops = tracing.interned(key, lambda: _WhileOps(tested.body, turn, inputs, numbers))
        return _While.apply(ops, numbers, turn_of, *inputs)


class _WhileOps:
    def __init__(
        self, test: Function, turn: loops.Turn, inputs: list[Any], numbers: list[PyNumber]
    ) -> None:
        loop, saved = turn.loop()
        count, forward = turn.counts.carried, loop.forward
        self.learners, types = turn.learners, loops.layouts(inputs)
        self.carried, further = types[:count], [_TURNS, loops.SEED]
        self.forward = bodies.holder(
            WHILE, types, numbers, self.carried + further, test, loop, runs=(test, forward)
        )
        grads = [types[i] for i in self.learners]
        operands = types + further + grads[: loop.gradients.carried]
        runs = forward, loop.backward
        self.backward = bodies.holder(
            WHILE_BACKWARD, operands, numbers, grads, loop, saved, runs=runs, draws=False
        )


class _While(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ops: _WhileOps, numbers: list[PyNumber], turn: Code, *inputs: torch.Tensor
    ) -> Any:
        *carried, turns, seed = bodies.record(ops.forward, inputs, numbers)
        ctx.ops, ctx.numbers, ctx.turn = ops, numbers, turn
        ctx.save_for_backward(*inputs, turns, seed)
        return tuple(carried)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        if torch.is_grad_enabled():
            return None, None, None, *_gradients_with_graph(ctx, grads)
        operands = [*ctx.saved_tensors, *loops.or_zeros(grads, ctx.ops.carried, DEVICE)]
        results = bodies.record(ctx.ops.backward, operands, ctx.numbers)
        found = dict(zip(ctx.ops.learners, results, strict=True))
        return None, None, None, *map(found.get, range(len(ctx.needs_input_grad) - 3))


def _gradients_with_graph(ctx: Any, grads: Sequence[Any]) -> list[Any]:
    """For a second derivative. It reads the number of turns, and runs them again one by one."""
    if ctx.ops.forward.random:
        raise LazyTPUError("a while_loop that draws random numbers has no second derivative")
    *inputs, turns, _ = ctx.saved_tensors
    inputs = [x.view_as(x) for x in inputs]  # so that a tensor which is passed twice is two
    carried = inputs[: len(grads)]
    for _ in range(int(turns)):
        carried = list(ctx.turn([*carried, *inputs[len(grads) :]]))
    pairs = [pair for pair in zip(carried, grads, strict=True) if pair[0].requires_grad]
    learners = [x for x in inputs if x.requires_grad]
    outputs, seeds = [x for x, _ in pairs], [grad for _, grad in pairs]
    found = iter(
        torch.autograd.grad(outputs, learners, seeds, create_graph=True, materialize_grads=True)
    )
    return [next(found) if x.requires_grad else None for x in inputs]
