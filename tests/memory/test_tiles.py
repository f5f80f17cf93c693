"""Wide products in tiles give eager's losses and gradients, and never exist whole."""

import copy
import functools
import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lazytpu
from lazytpu.parallel import fully_shard, shard_batch
from tests.memory.limits import last_plan, leave_room
from tests.support import DEVICE, assert_same

BATCH, TIME, DEPTH, WORDS = 4, 13, 8, 200
#: As many rows as words, so that no size tells which dimension is which.
SQUARE = 4, 16, 64


def shifted(z, y, **options):
    return F.cross_entropy(z[:, :-1].reshape(-1, z.shape[-1]), y[:, 1:].reshape(-1), **options)


def preferences(z, y):
    picked = torch.gather((z[:, :-1] / 0.7).log_softmax(-1), 2, y[:, 1:, None]).sum((1, 2))
    return -F.logsigmoid(picked[:2] - picked[2:]).mean(), z[:2].detach().mean(), z.max()


def by_sequence(z, y):
    picked = z.gather(-1, y[..., None]).squeeze(-1)
    return (picked - torch.stack([torch.logsumexp(rows, -1) for rows in z])).exp().mean()


def with_entropy(z, y):
    logs, mask = z.log_softmax(-1), (y[0] % 2)[:, None]
    return -(logs.exp() * logs * mask).sum() + 1e-2 * z.logsumexp(-1).square().mean()


def ignoring(z, y):
    weight = torch.linspace(0.5, 2, z.shape[-1], device=z.device)
    labels = y.masked_fill(y % 3 == 0, -100).flatten()
    loss = F.cross_entropy(z.flatten(0, 1), labels, weight, label_smoothing=0.1)
    return loss, (z.argmax(-1) == y).sum(), z.topk(3).values.detach()


def indexed(z, y, first=0):
    rows, times = (torch.arange(size, device=z.device) for size in y.shape)
    flat = torch.arange(first, first + y.numel(), device=z.device)
    picked = z.flatten(0, 1).log_softmax(-1)[flat, y.flatten() - 50]
    return picked.mean() + z[rows[:, None], times, y].square().sum()


LOSSES = {
    "indexed": indexed,
    "shifted": shifted,
    "ignoring": ignoring,
    "transposed": lambda z, y: F.cross_entropy(z.transpose(1, 2), y, reduction="none").square(),
    "capped": lambda z, y: shifted(3 * torch.tanh(z[..., :-8] / 3), y % 50, reduction="sum"),
    "preferences": preferences,
    "by_sequence": by_sequence,
    "with_entropy": with_entropy,
    "last_row_too": lambda z, y: (shifted(z, y), z[:, -1].detach() * 2, z[0, 0, 5].detach() + 1),
}


def batch(rows=BATCH, time=TIME, words=WORDS):
    return torch.randn(rows, time, DEPTH), torch.randint(words, (rows, time))


def gradients(head, loss_of, hidden, labels, product=lambda head, x: head(x)):
    hidden = hidden.detach().to(head.weight.device).requires_grad_()
    results = loss_of(product(head, hidden), labels.to(hidden.device))
    (results[0] if isinstance(results, tuple) else results).sum().backward()
    lazytpu.mark_step()
    found = results, hidden.grad, [p.grad for p in head.parameters()]
    head.zero_grad()
    return found


def check(loss_of, *sizes, product=lambda head, x: head(x), **tolerances):
    head, (hidden, labels) = nn.Linear(DEPTH, sizes[-1] if sizes else WORDS), batch(*sizes)
    got = gradients(copy.deepcopy(head).to(DEVICE), loss_of, hidden, labels, product)
    assert last_plan().tiled
    want = gradients(head, loss_of, hidden, labels, product)
    assert_same(got, want, **tolerances or {"rtol": 1e-4, "atol": 1e-4})


def largest_array():
    shapes = re.findall(r"tensor<([\dx]+)x\w+>", lazytpu.last_graph().stablehlo())
    return max(math.prod(map(int, shape.split("x"))) for shape in shapes)


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_in_tiles_gives_eager_gradients(name, squeezed, tpu_lint):
    check(LOSSES[name])
    assert largest_array() <= DEPTH * WORDS


@pytest.mark.parametrize("name", ["transposed", "preferences"])
def test_rows_are_told_from_words_by_their_use(name, squeezed):
    check(LOSSES[name], *SQUARE)


def test_a_product_written_by_hand_and_a_second_one_share_the_tiles(squeezed):
    def both(head, x):
        student = x @ head.weight.T + head.bias + torch.einsum("btd,vd->btv", x.sin(), head.weight)
        teacher = F.linear(x.detach().cos(), head.weight)
        return student.log_softmax(-1), teacher.detach().softmax(-1)

    check(lambda pair, _: F.kl_div(*pair, reduction="batchmean"), product=both)
    assert largest_array() <= DEPTH * WORDS


def test_forward_and_backward_take_one_loop_each(squeezed):
    for name in ("ignoring", "by_sequence"):
        check(LOSSES[name])
        assert lazytpu.last_graph().stablehlo().count("stablehlo.while") == 2


def test_logits_that_mix_their_rows_stay_whole_and_right(squeezed):
    head, given = nn.Linear(DEPTH, WORDS), batch()
    for loss_of in (lambda z, y: z.softmax(1).square(), lambda z, y: (z[1:] - z[:-1]).square()):
        got = gradients(copy.deepcopy(head).to(DEVICE), loss_of, *given)
        assert not last_plan().tiled
        assert_same(got, gradients(head, loss_of, *given), rtol=1e-4, atol=1e-4)


def test_an_offset_that_moves_is_followed(squeezed):
    for start in (0, 3, 1):
        check(lambda z, y: shifted(z[:, start : start + 9], y[:, :9]))  # noqa: B023


def test_rows_that_are_indexed_in_another_order_stay_whole(squeezed):
    head, given = nn.Linear(DEPTH, WORDS), batch()
    for first in (0, -1):
        loss_of = functools.partial(indexed, first=first)
        got = gradients(copy.deepcopy(head).to(DEVICE), loss_of, *given)
        assert bool(last_plan().tiled) == (first == 0)
        assert_same(got, gradients(head, loss_of, *given), rtol=1e-4, atol=1e-4)


def test_half_precision_is_summed_in_full(squeezed):
    def product(head, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return head(x).float()

    check(shifted, product=product, rtol=2e-2, atol=1e-3)


def test_under_torch_compile(squeezed):
    head, given = nn.Linear(DEPTH, WORDS), batch()
    moved = copy.deepcopy(head).to(DEVICE)
    compiled = torch.compile(lambda x, y: shifted(moved(x), y), backend="lazytpu")
    got = gradients(moved, compiled, *given, product=lambda head, x: x)
    assert largest_array() <= DEPTH * WORDS
    assert_same(got, gradients(head, shifted, *given), rtol=1e-4, atol=1e-5)


def test_a_bad_label_raises_and_prevents_the_update(squeezed):
    head, (hidden, labels) = nn.Linear(DEPTH, WORDS).to(DEVICE), batch()
    optimizer, before = torch.optim.AdamW(head.parameters()), head.weight.cpu()
    labels[2, 5] = WORDS + 7
    shifted(head(hidden.to(DEVICE)), labels.to(DEVICE)).backward()
    optimizer.step()
    with pytest.raises(IndexError, match=r"(?s)Target 207 is out.*test_tiles.py"):
        lazytpu.mark_step(wait=True)
    assert last_plan().tiled and torch.equal(head.weight.cpu(), before)
    assert all(state["step"] == 0 for state in optimizer.state.values())


def test_with_poisoned_padding(squeezed, poisoning):
    check(shifted)
    check(by_sequence)
    assert any(finding.kind == "padded step" for finding in lazytpu.explain().findings)


def test_batches_of_many_lengths_share_a_padded_program(monkeypatch, nothing_compiled_yet):
    head, compiles = nn.Linear(DEPTH, 2048), []
    moved = copy.deepcopy(head).to(DEVICE)
    leave_room(monkeypatch, 3)
    for time in (90, 85, 93, 88, 91, 87, 89):
        given = batch(4, time, 2048)
        assert_same(gradients(moved, shifted, *given), gradients(head, shifted, *given))
        compiles.append(lazytpu.metrics().compiles)
    assert last_plan().tiled and compiles[3] == compiles[-1], lazytpu.explain()


def test_on_a_mesh_each_device_takes_its_own_rows(squeezed):
    mesh, head = lazytpu.Mesh({"data": 4}), nn.Linear(DEPTH, WORDS)
    hidden, labels = batch(8, 16)
    sharded = fully_shard(copy.deepcopy(head).to(DEVICE), mesh)
    for model, place in ((sharded, lambda x: shard_batch(x, mesh)), (head, lambda x: x)):
        F.cross_entropy(model(place(hidden)).flatten(0, 1), place(labels).flatten()).backward()
        lazytpu.mark_step()
    assert last_plan().tiled
    assert_same([p.grad for p in sharded.parameters()], [p.grad for p in head.parameters()])


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=8192, num_hidden_layers=1, **sizes))


@pytest.mark.parametrize("wrap", [lambda step: step, lazytpu.jit], ids=["plain", "jit"])
def test_a_stock_model_trains_within_a_limit_that_its_logits_exceed(wrap, monkeypatch):
    import lazytpu.integrations.transformers

    def trainer(model, wrap):
        optimizer = torch.optim.SGD(model.parameters(), 0.5)

        @wrap
        def step(tokens):
            optimizer.zero_grad()
            output = model(input_ids=tokens, labels=tokens, use_cache=False)
            output.loss.backward()
            optimizer.step()
            return output.loss.detach(), output.logits.detach()

        return step

    model, tokens = llama(), torch.randint(8192, (4, 96))
    on_device, on_cpu = trainer(copy.deepcopy(model).to(DEVICE), wrap), trainer(model, lambda f: f)
    leave_room(monkeypatch, 10)  # the logits take 12 MiB
    for i in range(7):
        (loss, logits), (want, want_logits) = on_device(tokens.to(DEVICE)), on_cpu(tokens)
        lazytpu.mark_step()
        assert_same(loss, want, rtol=1e-4, atol=1e-4)
        compiles = lazytpu.metrics().compiles if i == 0 else compiles  # noqa: F821
    assert lazytpu.metrics().compiles == compiles
    assert (lazytpu.metrics().replays > 0) == (wrap is lazytpu.jit)
    (finding,) = (x for x in lazytpu.explain().findings if x.kind == "fitted step")
    assert re.search(r"f32\[4, 96, 8192\] \(12.0 MiB\).* in \d+ tiles", finding.causes[0])
    # They are those of the weights before the update, and can be read in parts.
    assert_same(logits[1, -3:] + 0, want_logits[1, -3:], rtol=1e-3, atol=1e-4)
    assert_same(logits.amax(-1), want_logits.amax(-1), rtol=1e-3, atol=1e-4)
    monkeypatch.delenv("LAZYTPU_MEMORY_MB")
    assert_same(logits, want_logits, rtol=1e-3, atol=1e-4)
