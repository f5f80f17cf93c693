"""Attention whose scores a function changes, as one op in tiles: `flex_attention` and its kin."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lazytpu.execute import barrier
from lazytpu.ir import Layout, NumberRef, Op, OperandRef, ResultRef, dtypes
from lazytpu.ir.attention import FLEX, FLEX_BACKWARD
from lazytpu.ir.op import substitute
from lazytpu.lowering.private_ops import tile_side
from lazytpu.record import arguments, dispatch, tracing
from lazytpu.record.composites import score_mods
from lazytpu.record.composites.attention import Visibility, is_transformed, options_of
from lazytpu.record.composites.score_mods import Mods
from lazytpu.record.control_flow import bodies, loops
from lazytpu.record.tensor import PLAIN_CLASSES
from lazytpu.tape import precision
from lazytpu.tape.tape import state
from lazytpu.untraced import untraced

_SEED = Layout.contiguous((3,), torch.int32)
#: `flex_attention` without a block mask has one block of this size.
_ONE_BLOCK = 2**30
_SHORT = 32


class Blocks(NamedTuple):
    """A `BlockMask`. No query sees a key of a block that it does not list."""

    lists: tuple[Tensor, ...] = ()
    """In pairs: for each row of blocks, how many are listed, and their columns."""
    size: tuple[int, ...] = ()


class _Call:
    """One call's traced functions, and all of its arguments that are no tensors."""

    def __init__(
        self, q: Tensor, k: Tensor, mods: Mods, blocks: Blocks, with_backward: bool, *options: Any
    ) -> None:
        """`options` are the rate of dropout, the two sides of the window, and the scale."""
        platform = barrier.executor.target.platform
        side = tile_side(platform, min(blocks.size, default=None))
        tile = (*q.shape[:2], min(side, q.shape[2]), min(side, k.shape[2]))
        self.rows = Layout.contiguous(q.shape[:3], dtypes.widened(q.dtype))
        scores = Layout.contiguous(tile, self.rows.dtype)
        with state.lock:
            self.traced, self.captured = score_mods.trace(mods, scores, with_backward)
        self.blocks, self.side, self.options = blocks, side, options

    def forward(self, tensors: Sequence[Any]) -> list[Tensor]:
        """`tensors` are `q`, `k`, `v`, the four of a `Visibility`, and the captured ones."""
        q, _, v = tensors[:3]
        out = Layout.of(q).packed()
        if q.shape[3] != v.shape[3]:
            out = Layout.contiguous((*q.shape[:3], v.shape[3]), q.dtype)
        return self._record(FLEX, [out, self.rows, self.rows, _SEED], tensors)

    def backward(
        self, tensors: Sequence[Any], saved: Sequence[Tensor], grad: Any, total_grad: Any
    ) -> list[Tensor | None]:
        """A gradient, or `None`, for each of `tensors`."""
        learners = [0, 1, 2, *(7 + place for place in self.traced.learners)]
        grad = torch.zeros_like(saved[0]) if grad is None else grad
        further = self.traced.backward, grad, total_grad, tuple(saved)
        results = loops.layouts([tensors[place] for place in learners])
        found = dict(
            zip(learners, self._record(FLEX_BACKWARD, results, tensors, *further), strict=True)
        )
        return list(map(found.get, range(len(tensors))))

    def _record(
        self, name: str, results: list[Layout], tensors: Sequence[Any], *further: Any
    ) -> list[Tensor]:
        operands: list[Tensor] = []
        numbers, traced = list(self.traced.numbers), self.traced

        def abstract(x: Any) -> Any:
            if isinstance(x, Tensor):
                operands.append(x)
                return OperandRef(len(operands) - 1)
            if isinstance(x, float):
                numbers.append(x)
                return NumberRef(len(numbers) - 1)
            return x

        passed = tuple(map(NumberRef, range(len(numbers))))
        modifier = traced.forward, tuple(tensors[7:]), passed, *self.blocks
        args = substitute(((*tensors[:7], *self.options), modifier, self.side, *further), abstract)
        types = tuple(Layout.of(x).type for x in operands)
        runs = [traced.forward, *further[:1]]
        op = Op(
            name,
            name,
            types,
            tuple(results),
            args,
            returns=[ResultRef(i) for i in range(len(results))],
            precision=precision.current("matmul"),
            random=name == FLEX and self.options[0] is not None,
            can_fail=any(body.can_fail for body in runs),
        )
        op = tracing.interned((name, types, op.results, args, op.precision), lambda: op)
        return bodies.record(op, operands, numbers)


def _with_sums(out: Tensor, top: Tensor, total: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
    return out, top + total.log(), top.masked_fill(total == 0, -math.inf)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Any) -> tuple[Tensor, ...]:
        saved = call.forward(tensors)
        ctx.call = call
        ctx.save_for_backward(*saved, *tensors)
        ctx.set_materialize_grads(False)
        results = _with_sums(*saved)
        ctx.mark_non_differentiable(results[2])
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Any, total_grad: Any, _: Any) -> Any:  # type: ignore[override]
        saved = ctx.saved_tensors
        return None, *ctx.call.backward(saved[4:], saved[:4], grad, total_grad)


@untraced
def attend(
    q: Tensor, k: Tensor, v: Tensor, mods: Mods, visible: Visibility, dropout: float, scale: float
) -> tuple[Tensor, ...]:
    """As `attention.attend`. It gives each row's logarithm of its total, and its largest score."""
    options = options_of(q, visible, dropout, scale)[:-1]
    call = _Call(q, k, mods, Blocks(), torch.is_grad_enabled(), *options)
    return _Attend.apply(call, q, k, v, *visible[:4], *call.captured)


def _call_of_operator(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Any,
    block_mask: Sequence[Any],
    scale: float,
    score_args: Sequence[Any],
    mask_args: Sequence[Any],
    with_backward: bool,
) -> tuple[_Call, list[Any]] | None:
    """`None` leaves the call to PyTorch's reference, which words the error if there is one."""
    *size, mask_mod = block_mask[-3:]
    lists = tuple(x for x in block_mask[2:6] if x is not None)
    blocks = Blocks() if min(size) >= _ONE_BLOCK else Blocks(lists, tuple(size))
    if dispatch.interceptor or is_transformed():
        return None
    if any(type(x) not in PLAIN_CLASSES or not x.numel() for x in (q, k, v, *blocks.lists)):
        return None
    if len(k) not in (1, len(q)) or k.shape[:3] != v.shape[:3] or not q.is_floating_point():
        return None
    for counts in blocks.lists[::2]:
        if counts.dim() != 3 or any(counts.shape[i] not in (1, q.shape[i]) for i in range(2)):
            return None
    if any(isinstance(x, Tensor) and x.is_cpu and x.dim() for x in (*score_args, *mask_args)):
        return None
    is_pure = all(isinstance(fn, torch.fx.GraphModule) for fn in (score_mod, mask_mod))
    mods = Mods(score_mod, score_args, mask_mod, mask_args, is_pure)
    try:
        call = _Call(q, k, mods, blocks, with_backward, None, None, None, float(scale))
    except Exception:
        return None
    k, v = (x.to(q.dtype).expand(len(q), *x.shape[1:]) for x in (k, v))
    return call, [q, k, v, *[None] * 4, *map(arguments.on_device, call.captured)]


def operator(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Any,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_args: Sequence[Any] = (),
    mask_args: Sequence[Any] = (),
) -> Any:
    """PyTorch's higher-order operator, with its gradients. Its logarithms are to base 2."""
    given = q, k, v, score_mod, block_mask, scale, score_args, mask_args
    if (found := _call_of_operator(*given, torch.is_grad_enabled())) is None:
        return NotImplemented
    out, *sums = _Attend.apply(found[0], *found[1])
    return out, *(x / math.log(2) for x in sums)


def backward_operator(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_total: Tensor,
    grad: Tensor | None,
    total_grad: Tensor | None,
    score_mod: Any,
    joint_graph: Any,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_args: Sequence[Any] = (),
    mask_args: Sequence[Any] = (),
) -> Any:
    """What a compiled backward pass calls. Only `joint_graph` tells which tensors learn."""
    if not isinstance(joint_graph, torch.fx.GraphModule):
        return NotImplemented
    outputs: Any = joint_graph.graph.output_node().args[0]
    score_args = [
        x.detach().requires_grad_(output is not None) if isinstance(x, Tensor) else x
        for x, output in zip(score_args, outputs[5:], strict=True)
    ]
    given = q, k, v, score_mod, block_mask, scale, score_args, mask_args
    if (found := _call_of_operator(*given, with_backward=True)) is None:
        return NotImplemented
    call, tensors = found
    top = (log_total * math.log(2)).masked_fill(log_total == -math.inf, 0)
    saved = out, top, torch.ones_like(top), top.new_zeros(3, dtype=torch.int32)
    total_grad = None if total_grad is None else total_grad / math.log(2)
    grads = call.backward(tensors, saved, grad, total_grad)
    by_id = dict(zip(map(id, call.captured), grads[7:], strict=True))
    inputs = [
        y.sum_to_size(x.shape) for x, y in zip((q, k, v), grads, strict=False) if y is not None
    ]
    return *inputs, tuple(by_id.get(id(x)) for x in score_args)


def block_kinds(mask: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """Which blocks of a mask show some scores and which show all, with no copy of the mask.

    XLA's CPU back end computes a sum's operand on the fly only along short dimensions.
    """
    mask = torch.nn.functional.pad(mask, (0, -mask.shape[3] % columns, 0, -mask.shape[2] % rows))
    inner = math.gcd(rows, _SHORT), math.gcd(columns, _SHORT)
    counts = mask.unflatten(3, (-1, inner[1])).unflatten(2, (-1, inner[0]))
    counts = counts.sum((3, 5), dtype=torch.int32)
    counts = counts.unflatten(3, (-1, columns // inner[1])).unflatten(2, (-1, rows // inner[0]))
    counts = counts.sum((3, 5), dtype=torch.int32)
    return counts > 0, counts == rows * columns
