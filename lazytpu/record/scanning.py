"""`scan_layers`: like layers as one loop, so that the compiler sees one of them."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.function import once_differentiable
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from lazytpu.errors import LazyTPUError
from lazytpu.ir import Layout, source
from lazytpu.ir.bodies import SCAN, SCAN_BACKWARD, Counts
from lazytpu.ir.op import PyNumber
from lazytpu.record import bodies, dispatch, like_layers, loops
from lazytpu.record.like_layers import Slot
from lazytpu.record.tensor import DEVICE, LazyTPUTensor
from lazytpu.tape.tape import UntraceableError, state
from lazytpu.untraced import untraced


@untraced
def scan_layers(
    layers: Iterable[nn.Module], x: Any, /, *extras: Any, recompute: bool = False, **keywords: Any
) -> Any:
    """`for layer in layers: x = layer(x, *extras, **keywords)`, with the layer compiled once.

    `x` is a tensor, or nested tensors, whose shapes each layer keeps. The layers must run the same
    ops, and may differ only in the values of their tensors. With `recompute`, the backward pass
    keeps only each layer's input, and computes the rest again.
    """
    layers = like_layers.listed(layers)
    if layers and _can_be_one_op(x):
        with state.lock:
            return _Call(layers, x, (extras, keywords)).run(recompute)
    for layer in layers:
        x = _plainly(layer, x, extras, keywords, recompute)
    return x


def _can_be_one_op(x: Any) -> bool:
    return (
        any(isinstance(leaf, LazyTPUTensor) for leaf in pytree.tree_leaves(x))
        and not (dispatch.interceptor or torch._C._len_torch_dispatch_stack())
        and not (torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)
    )


def _plainly(layer: nn.Module, x: Any, extras: Any, keywords: Any, recompute: bool) -> Any:
    if recompute:
        return checkpoint(lambda x: layer(x, *extras, **keywords), x, use_reentrant=False)
    return layer(x, *extras, **keywords)


class _Call:
    def __init__(self, layers: list[nn.Module], x: Any, arguments: Any) -> None:
        self.layers, self.x, self.arguments = layers, x, arguments
        self.carried, self.x_tree = pytree.tree_flatten(x)
        if not all(isinstance(leaf, LazyTPUTensor) for leaf in self.carried):
            raise TypeError("scan_layers() hands on only tensors on the device from layer to layer")
        self.leaves, self.tree = pytree.tree_flatten(arguments)
        self.extras = [leaf for leaf in self.leaves if isinstance(leaf, LazyTPUTensor)]
        columns = like_layers.columns(layers)
        is_shared = [all(slot.tensor is slots[0].tensor for slot in slots) for slots in columns]
        pairs = list(zip(columns, is_shared, strict=True))
        self.shared = [slots for slots, shared in pairs if shared and len(layers) > 1]
        self.own = [slots for slots, shared in pairs if not (shared and len(layers) > 1)]
        self.counts = Counts(len(self.carried), len(self.extras) + len(self.shared), len(self.own))

    def run(self, recompute: bool) -> Any:
        common = [*self.carried, *self.extras, *(slots[0].tensor for slots in self.shared)]
        like = common + [slots[0].tensor for slots in self.own]
        learns = [x.requires_grad for x in common]
        learns += [any(slot.tensor.requires_grad for slot in slots) for slots in self.own]
        try:
            turn = self._trace(0, like, learns)
        except loops.NotCarriedError as error:
            if not error.only_dtypes:
                raise ValueError(f"a layer must keep the shape of x, but {error}") from None
            # Under autocast the first layer may take float32, and give what all others take.
            extras, keywords = self.arguments
            x = _plainly(self.layers[0], self.x, extras, keywords, recompute)
            return scan_layers(self.layers[1:], x, *extras, recompute=recompute, **keywords)
        for index in range(1, len(self.layers)):
            try:
                other = self._trace(index, like, learns)
            except loops.NotCarriedError as error:
                raise like_layers.differ(self.layers, index, str(error)) from None
            like_layers.compare_traces(self.layers, index, turn, other)
        written = self._written(turn, len(common))
        own = [slots[i].tensor for i in range(len(self.layers)) for slots in self.own]
        numbers, key = (
            turn.tape.passed_numbers(),
            (SCAN, turn.structure, len(self.layers), recompute),
        )
        ops = bodies.interned(key, lambda: _Ops(turn, like, len(self.layers), numbers, recompute))
        results = _Scan.apply(ops, numbers, *common, *own)
        with torch.no_grad():
            for target, new in zip(written, results[len(self.carried) :], strict=True):
                target.data.copy_(new)
        return self.x_tree.unflatten(results[: len(self.carried)])

    def _trace(self, index: int, like: list[Any], learns: list[bool]) -> loops.Turn:
        slots: list[Slot] = [slots[index] for slots in self.shared + self.own]

        def turn(inputs: list[Any]) -> Sequence[torch.Tensor]:
            rest = iter(inputs)
            x = self.x_tree.unflatten([next(rest) for _ in self.carried])
            leaves = [next(rest) if isinstance(y, LazyTPUTensor) else y for y in self.leaves]
            extras, keywords = self.tree.unflatten(leaves)
            stack.enter_context(like_layers.holding(slots, list(rest)))
            outputs, tree = pytree.tree_flatten(self.layers[index](x, *extras, **keywords))
            if tree != self.x_tree or not all(isinstance(y, LazyTPUTensor) for y in outputs):
                raise TypeError(
                    f"layer {index} must return device tensors, nested as x is, but returns "
                    f"{tree.unflatten([type(y).__name__ for y in outputs])}"
                )
            return outputs

        try:
            with contextlib.ExitStack() as stack:  # a checkpoint calls the layer in backward too
                return loops.trace_turn(turn, like, self.counts, learns)
        except UntraceableError as error:
            place = source.describe(getattr(error, "place", None))
            raise LazyTPUError(f"layer {index} cannot be scanned: {error}, at {place}") from None

    def _written(self, turn: loops.Turn, first_own: int) -> list[LazyTPUTensor]:
        """The tensors that the layers write, layer by layer."""
        columns = [self.own[i - first_own] for i in turn.written if i >= first_own]
        written = [slots[i].tensor for i in range(len(self.layers)) for slots in columns]
        if len(columns) < len(turn.written) or len({x._ref[0] for x in written}) < len(written):
            raise LazyTPUError("scan_layers() cannot write to a tensor that several layers share")
        return written


class _Ops:
    def __init__(
        self,
        turn: loops.Turn,
        like: list[Any],
        layers: int,
        numbers: list[PyNumber],
        recompute: bool,
    ) -> None:
        (loop, saved), types = turn.loop(recompute), loops.layouts(like)
        count, first_own = turn.counts.carried, len(types) - turn.counts.own
        saved_types = map(turn.tape.type_of, saved)
        kept = [Layout.contiguous((layers, *x.shape), x.dtype) for x in saved_types] + [loops.SEED]
        self.carried, self.kept = types[:count], len(kept)
        operands = types[:first_own] + types[first_own:] * layers
        results = self.carried + [types[i] for i in turn.written] * layers + kept
        self.forward = bodies.holder(
            SCAN, operands, numbers, results, loop, layers, runs=[loop.forward]
        )
        learners = [i for i, _ in turn.gradients]
        #: The operand that each result of the backward op is the gradient of.
        self.learners = [i for i in learners if i < first_own] + [
            i + layer * turn.counts.own
            for layer in range(layers)
            for i in learners
            if i >= first_own
        ]
        grads = [operands[i] for i in self.learners]
        given = operands[count:] + grads[: len(turn.seeds)] + kept
        self.backward = bodies.holder(
            SCAN_BACKWARD, given, numbers, grads, loop, layers, runs=[loop.backward], draws=False
        )


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ops: _Ops, numbers: list[PyNumber], *inputs: torch.Tensor) -> Any:
        results, count = bodies.record(ops.forward, inputs, numbers), len(ops.carried)
        ctx.ops, ctx.numbers = ops, numbers
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*results[count : -ops.kept])
        ctx.save_for_backward(*inputs[count:], *results[-ops.kept :])
        return tuple(results[: -ops.kept])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Any) -> Any:
        ops, saved = ctx.ops, ctx.saved_tensors
        seeds = loops.or_zeros(grads, ops.carried, DEVICE)
        operands = [*saved[: -ops.kept], *seeds, *saved[-ops.kept :]]
        results = bodies.record(ops.backward, operands, ctx.numbers)
        found = dict(zip(ops.learners, results, strict=True))
        return None, None, *map(found.get, range(len(ctx.needs_input_grad) - 2))
