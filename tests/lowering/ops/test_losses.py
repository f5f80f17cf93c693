from functools import partial

import pytest
import torch
import torch.nn.functional as F

import lazytpu
from tests.lowering.ops.nn_cases import assert_float32_cases_match, randn
from tests.support import DEVICE, assert_same


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_losses(reduction):
    def loss(fn, **options):
        return partial(fn, reduction=reduction, **options)

    chances = torch.tensor([0.0, 0.3, 0.9, 1.0], requires_grad=True)
    labels = torch.tensor([[3, 0, -1, 1], [2, 2, 1, -1]])
    assert_float32_cases_match(
        [
            (loss(F.mse_loss), randn(3, 4), randn(3, 4)),
            (loss(F.smooth_l1_loss, beta=0.7), randn(3, 4), randn(3, 4)),
            (loss(F.huber_loss, delta=0.7), randn(3, 4), randn(3, 4)),
            (loss(F.binary_cross_entropy), chances, torch.rand(4), torch.rand(4)),
            (loss(F.binary_cross_entropy_with_logits), randn(4), torch.rand(4)),
            (loss(F.soft_margin_loss), randn(4), torch.randn(4).sign()),
            (loss(F.multi_margin_loss), randn(2, 4), labels[:, 0], 2, 0.5, torch.rand(4)),
            (loss(F.multi_margin_loss), randn(4), labels[0, 0]),
            (loss(F.multilabel_margin_loss), randn(2, 4), labels),
            (loss(F.cross_entropy, ignore_index=-1), randn(2, 4, 4), labels, torch.rand(4)),
        ]
    )


@pytest.mark.parametrize("fn", [F.smooth_l1_loss, F.huber_loss])
def test_a_changing_threshold_does_not_recompile(fn):
    x, target = randn(8), torch.randn(8)
    name = "beta" if fn is F.smooth_l1_loss else "delta"

    def run(device, threshold):
        moved = x.to(device)
        loss = fn(moved, target.to(device), **{name: threshold})
        return loss, torch.autograd.grad(loss, moved)

    compiles = []
    for threshold in (0.5, 0.8, 1.3):
        assert_same(run(DEVICE, threshold), run("cpu", threshold))
        compiles.append(lazytpu.metrics().compiles)
    assert compiles[0] == compiles[-1]


@pytest.mark.parametrize(
    ("fn", "target", "message"),
    [
        (F.binary_cross_entropy, [[0.0, 1.0]], "input should be between 0 and 1"),
        (F.multi_margin_loss, [2], "out of range"),
        (F.multilabel_margin_loss, [[2, -1]], "out of range"),
    ],
)
def test_bad_values_raise(fn, target, message):
    with pytest.raises(RuntimeError, match=message):
        fn(torch.tensor([[0.5, 1.5]], device=DEVICE), torch.tensor(target, device=DEVICE)).item()


def ctc(logits, *args, **options):
    return F.ctc_loss(logits.log_softmax(-1), *args, **options)


def test_ctc():
    padded = torch.tensor([[1, 1, 2], [3, 2, 9], [2, 2, 2], [9, 9, 9]])
    steps, sizes = torch.tensor([6, 4, 4, 3]), torch.tensor([3, 2, 3, 0])  # the third cannot fit
    joined = torch.tensor([1, 1, 2, 0, 2, 2, 2, 2])
    assert_float32_cases_match(
        [
            (partial(ctc, reduction="none"), randn(6, 4, 4), padded, steps, sizes),
            (partial(ctc, blank=3, zero_infinity=True), randn(6, 4, 4), joined, steps, sizes),
            (ctc, randn(5, 2, 4), padded[:2], (5, 3), (3, 1)),
            (lambda x: ctc(x, padded, steps, sizes, zero_infinity=True), randn(6, 4, 4)),
            (ctc, randn(5, 4), padded[0, :0], torch.tensor(5), torch.tensor(0)),
        ]
    )


def test_ctc_lengths_change_without_a_compile_and_are_checked():
    logits, targets = torch.randn(5, 1, 3), torch.tensor([[1, 2]])
    moved, compiles = (logits.to(DEVICE), targets.to(DEVICE)), []
    for lengths in ([(5,), (2,)], [(3,), (1,)]):
        assert_same(ctc(*moved, *lengths), ctc(logits, targets, *lengths))
        compiles.append(lazytpu.metrics().compiles)
    assert compiles[0] == compiles[1]
    with pytest.raises(RuntimeError, match="input_lengths"):
        ctc(*moved, (6,), (2,)).item()
