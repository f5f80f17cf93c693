"""A step that would not fit drops activations, and gives what it would have given."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lazytpu
from lazytpu.parallel import fully_shard, shard_batch
from tests.execute.test_pieces import FORWARDS, network, train
from tests.memory.limits import MIB, last_plan, leave_room
from tests.support import DEVICE, assert_same, temporary_bytes


class Block(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(width), nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def blocks(count=8):
    """On 1,024 rows each saves 1.25 MiB, of which half takes no product to make again."""
    return nn.Sequential(*(Block() for _ in range(count)))


def convolutions():
    def stage():
        return nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)

    return nn.Sequential(*(part for _ in range(6) for part in stage()), nn.MaxPool2d(2))


def gradients(model, x, between=lambda loss: None):
    model.zero_grad()
    loss = model(x).square().mean()
    between(loss)
    loss.backward()
    lazytpu.mark_step()
    return loss.detach(), [p.grad for p in model.parameters()], [*model.buffers()]


def both(model, x):
    return copy.deepcopy(model).to(DEVICE), x.to(DEVICE)


def test_a_step_that_fits_keeps_its_text(monkeypatch, whole):
    model, x = both(blocks(4), torch.randn(1024, 32))
    model(x).square().mean().backward()
    text, natural = lazytpu.graph().stablehlo(), temporary_bytes() / MIB
    model.zero_grad()
    leave_room(monkeypatch, natural + 0.25)
    model(x).square().mean().backward()
    lazytpu.mark_step()
    assert lazytpu.last_graph().stablehlo() == text


def test_the_cheapest_go_first_and_no_more_than_must(monkeypatch):
    model, x = blocks(), torch.randn(1024, 32)
    moved, want, plans = both(model, x), gradients(model, x), []
    for room in (10.2, 5):
        leave_room(monkeypatch, room)
        assert_same(gradients(*moved), want)
        plans.append(last_plan())
    (before, loose), (_, tight) = (plan.flops() for plan in plans)
    assert before == loose < tight < 4 / 3 * before
    assert 0 < plans[0].dropped_bytes < plans[1].dropped_bytes
    (finding,) = (x for x in lazytpu.explain().findings if x.kind == "fitted step")
    assert "activations are dropped" in finding.causes[0] and "MFLOP" in finding.causes[-1]


def test_a_plan_that_the_compiler_refuses_is_tightened(monkeypatch, whole):
    """XLA keeps attention's scores from forward to backward, which no estimate sees."""

    def attend(x):
        for _ in range(6):
            x = F.scaled_dot_product_attention(x, x, x).tanh()
        return x.sum()

    x = torch.randn(1, 4, 256, 4, requires_grad=True)
    moved = x.detach().to(DEVICE).requires_grad_()
    leave_room(monkeypatch, 7)
    lazytpu.reset_metrics()
    attend(moved).backward(), attend(x).backward()
    assert_same(moved.grad, x.grad, rtol=1e-4, atol=1e-5)
    assert last_plan() and lazytpu.metrics().compiles == 2


def test_running_statistics_are_updated_once(monkeypatch):
    model, x = convolutions(), torch.randn(16, 4, 32, 32)
    moved = both(model, x)
    leave_room(monkeypatch, 2.7)
    for _ in range(2):
        assert_same(gradients(*moved), gradients(model, x), rtol=1e-3, atol=1e-4)
    assert any("batch_norm" in node.op.name for node in last_plan().repeated)


def test_a_read_before_backward_leaves_the_activations_pending(monkeypatch):
    model, x, read = blocks(), torch.randn(1024, 32), []
    moved = both(model, x)
    leave_room(monkeypatch, 5)
    for i in range(3):
        got = gradients(*moved, between=lambda loss: read.append(loss.item()))
        compiles = lazytpu.metrics().compiles if i == 0 else compiles  # noqa: F821
    assert lazytpu.metrics().compiles == compiles
    assert_same(got, want := gradients(model, x))
    assert read == pytest.approx([want[0].item()] * 3)


def test_a_loop_with_reads_and_no_barrier_does_not_grow(monkeypatch):
    def losses(model, x):
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        for _ in range(5):
            optimizer.zero_grad()
            yield (loss := model(x).square().mean()).item()
            loss.backward()
            optimizer.step()

    model, x = blocks(6), torch.randn(1024, 32)
    moved = both(model, x)
    leave_room(monkeypatch, 6)
    seen = [(loss, lazytpu.metrics().compiles) for loss in losses(*moved)]
    assert [loss for loss, _ in seen] == pytest.approx([*losses(model, x)], rel=1e-4)
    assert seen[-1][1] == seen[-2][1]


@pytest.mark.parametrize("name", FORWARDS)
def test_dropout_draws_the_same_masks_again(name, request):
    model = nn.Sequential(*network(dropout=0.5), *network(dropout=0.5))
    plain = train(copy.deepcopy(model).to(DEVICE), FORWARDS[name], rows=(64,) * 2)
    request.getfixturevalue("squeezed")
    tolerances = {"rtol": 1e-2, "atol": 1e-2} if name == "autocast" else {}
    assert_same(train(model.to(DEVICE), FORWARDS[name], rows=(64,) * 2), plain, **tolerances)
    assert last_plan().repeated or name in ("checkpoint", "scan")


def test_in_pieces_and_replayed(squeezed, cut_everywhere):
    model, options = nn.Sequential(*network(), *network(), *network()), {"rows": (64,) * 6}
    assert_same(
        train(copy.deepcopy(model).to(DEVICE), wrap=lazytpu.jit, **options), train(model, **options)
    )
    assert last_plan().repeated and lazytpu.metrics().replays


def test_steps_of_many_lengths_share_a_plan_and_a_padded_program(monkeypatch, nothing_compiled_yet):
    """The first padded program is refused, and so the plan is tightened."""
    model = blocks(4)
    moved = copy.deepcopy(model).to(DEVICE)
    leave_room(monkeypatch, 3.6)
    for i, rows in enumerate((1020, 1001, 990, 1010, 980, 1005, 975, 995, 1015)):
        compiles = lazytpu.metrics().compiles if i == 6 else None if i < 6 else compiles  # noqa: F821
        x = torch.randn(rows, 32)
        assert_same(gradients(moved, x.to(DEVICE)), gradients(model, x))
    assert last_plan().repeated and lazytpu.metrics().compiles == compiles


def test_on_a_mesh_the_limit_is_for_each_device(monkeypatch):
    mesh, model, x = lazytpu.Mesh({"data": 4}), blocks(4), torch.randn(4096, 32)
    sharded, batch = fully_shard(copy.deepcopy(model).to(DEVICE), mesh), shard_batch(x, mesh)
    leave_room(monkeypatch, 3.6)
    assert_same(gradients(sharded, batch), gradients(model, x))
    assert last_plan().repeated


def test_a_bad_index_in_a_repeated_op_is_raised_once(squeezed):
    table = nn.Embedding(5, 64).to(DEVICE)
    optimizer, before = torch.optim.SGD(table.parameters(), 0.1), table.weight.cpu()
    index = torch.arange(64, device=DEVICE) % 6
    sum(table(index).square().sum() for _ in range(6)).backward()
    optimizer.step()
    with pytest.raises(IndexError, match="test_recomputation"):
        lazytpu.mark_step(wait=True)
    assert any(node.op.can_fail for node in last_plan().repeated)
    assert torch.equal(table.weight.cpu(), before)
