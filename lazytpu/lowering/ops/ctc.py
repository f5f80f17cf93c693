"""The CTC loss, by the forward and backward recursions of Graves et al. (2006).

The lengths are tensors, so that one program serves every batch of a padded shape.
"""

import math
from collections.abc import Sequence

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir.sizes import lift
from lazytpu.lowering.context import Context
from lazytpu.lowering.missing_meta import meta_kernel
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule

_NEVER = -math.inf


def _label_room(steps: int, targets: Sequence[int]) -> int:
    """The most labels that a sequence can have. More than `steps` can never be emitted."""
    return lift(min, steps, targets[-1])


@meta_kernel(aten._ctc_loss.Tensor)
def _loss_types(
    log_probs: torch.Tensor, targets: torch.Tensor, *_: object
) -> tuple[torch.Tensor, torch.Tensor]:
    steps, batch, _classes = log_probs.shape
    states = 2 * _label_room(steps, targets.shape) + 1
    return log_probs.new_empty(batch), log_probs.new_empty(batch, steps, states)


@meta_kernel(aten._ctc_loss_backward.Tensor)
def _grad_type(grad: torch.Tensor, log_probs: torch.Tensor, *_: object) -> torch.Tensor:
    return log_probs.new_empty(log_probs.shape)


def _log_sum(x: Value, dim: int) -> Value:
    top = hlo.amax(x, [dim])
    top = hlo.where(top == _NEVER, 0, top)
    return hlo.log(hlo.sum(hlo.exp(x - hlo.unsqueeze(top, dim)), [dim])) + top


def _shifted(x: Value, by: int, fill: float = _NEVER) -> Value:
    return hlo.pad_dim(x, 1, by, -by, fill=fill)


class _Lattice:
    """Each sequence's labels with blanks around them. Tables are (step, sequence, state)."""

    def __init__(
        self, b: Context, log_probs: Value, targets: Value, steps: Value, sizes: Value, blank: int
    ) -> None:
        length, batch, classes = log_probs.shape
        self.steps, sizes = (hlo.reshape(x.to(torch.int32), (batch, 1)) for x in (steps, sizes))
        room, targets = _label_room(length, targets.shape), targets.to(torch.int32)
        if targets.rank == 1:
            earlier = b.iota((batch, batch), 1) < b.iota((batch, batch), 0)
            starts = hlo.sum(hlo.where(earlier, hlo.reshape(sizes, (batch,)), 0), [1], keepdim=True)
            targets = hlo.take(targets, starts + b.iota((batch, room), 1), 0)
        targets = hlo.narrow(targets, 1, 0, room)
        self.labels = b.full((batch, 1), blank, torch.int32)
        if room:
            self.labels = hlo.pad_dim(targets, 1, 1, 1, 1, fill=blank)
        self.state = b.iota(self.labels.shape, 1)
        self.used = self.state <= 2 * sizes
        self.final = self.used & (self.state >= 2 * sizes - 1) & (sizes <= room)
        self.bad_labels = self.used & ((self.labels < 0) | (self.labels >= classes))
        self.may_skip = _shifted(self.labels, 2, -1) != self.labels
        emitted = hlo.gather(wide(log_probs), [b.iota((batch, 1), 0), self.labels], [1, 2], at=1)
        self.emitted = hlo.where(self.used, emitted, _NEVER)

    def certain(self, where: Value) -> Value:
        return hlo.where(where, where.builder.constant(0, self.emitted.dtype), _NEVER)

    def forward(self) -> list[Value]:
        """The log-probability of reaching each state by the end, and by each step."""

        def advance(step: Value, old: Value, table: Value) -> list[Value]:
            ways = [old, _shifted(old, 1), hlo.where(self.may_skip, _shifted(old, 2), _NEVER)]
            new = _log_sum(hlo.stack(ways, 0), 0) + hlo.row(self.emitted, step)
            new = hlo.where(step < self.steps, new, old)
            return [new, hlo.with_row(table, step, new)]

        start = [self.certain(self.state == 0), self.emitted]
        return hlo.for_loop(self.emitted.shape[0], advance, start)

    def backward(self) -> Value:
        """The log-probability of finishing from each state, after each step's own emission."""
        length = self.emitted.shape[0]

        def retreat(count: Value, later: Value, table: Value) -> list[Value]:
            step = length - 1 - count
            table = hlo.with_row(table, step, later)
            here = later + hlo.row(self.emitted, step)
            ways = [here, _shifted(here, -1), _shifted(hlo.where(self.may_skip, here, _NEVER), -2)]
            return [hlo.where(step < self.steps, _log_sum(hlo.stack(ways, 0), 0), later), table]

        return hlo.for_loop(length, retreat, [self.certain(self.final), self.emitted])[1]


@rule(aten._ctc_loss.Tensor)
def ctc_loss(
    b: Context,
    log_probs: Value,
    targets: Value,
    steps: Value,
    sizes: Value,
    blank: int,
    zero_infinity: bool,
) -> tuple[Value, Value]:
    length, batch, classes = log_probs.shape
    for good, message in (
        (log_probs.numel > 0, "log_probs tensor must not be empty"),
        (0 <= blank < classes, "blank must be in label range"),
        (steps.numel == batch, "input_lengths must be of size batch_size"),
        (sizes.numel == batch, "target_lengths must be of size batch_size"),
        (targets.rank == 1 or targets.shape[:-1] == (batch,), "targets must have a row a sequence"),
    ):
        if not good:
            raise RuntimeError(message)
    message = f"Expected input_lengths to be between 0 and {length}, but got value {{}}"
    b.check((steps < 0) | (steps > length), RuntimeError, message, steps)
    message = f"Expected target_lengths to be between 0 and {targets.shape[-1]}, but got value {{}}"
    b.check((sizes < 0) | (sizes > targets.shape[-1]), RuntimeError, message, sizes)
    if targets.rank == 1:
        total = hlo.sum(sizes, range(sizes.rank))
        message = f"Expected target_lengths to sum to {targets.numel}, but they sum to {{}}"
        b.check(total != targets.numel, RuntimeError, message, total)
    lattice = _Lattice(b, log_probs, targets, steps, sizes, blank)
    b.check(lattice.bad_labels, RuntimeError, "target {} is out of label range", lattice.labels)
    last, table = lattice.forward()
    return -_log_sum(hlo.where(lattice.final, last, _NEVER), 1), hlo.movedim(table, 0, 1)


@rule(aten._ctc_loss_backward.Tensor)
def ctc_loss_backward(
    b: Context,
    grad: Value,
    log_probs: Value,
    targets: Value,
    steps: Value,
    sizes: Value,
    losses: Value,
    reached: Value,
    blank: int,
    zero_infinity: bool,
) -> Value:
    lattice = _Lattice(b, log_probs, targets, steps, sizes, blank)
    grad, losses = (hlo.unsqueeze(wide(x), 1) for x in (grad, losses))
    visits = hlo.exp(hlo.movedim(wide(reached), 1, 0) + lattice.backward() + losses)
    is_label = hlo.unsqueeze(lattice.labels, 2) == b.iota(log_probs.shape[2:], 0)
    by_class = hlo.dot_general(visits, is_label.to(visits.dtype), ([2], [1]), ([1], [0]))
    # Like PyTorch's, this is the gradient that is right once it has passed through log_softmax.
    slopes = (hlo.exp(wide(log_probs)) - hlo.movedim(by_class, 0, 1)) * grad
    counts = b.iota(log_probs.shape, 0) < lattice.steps
    return hlo.where(counts & (losses != math.inf) if zero_infinity else counts, slopes, 0)
