"""Padding shows in nothing that a program can see, and stays on the device."""

import copy
import dataclasses
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lazytpu
from lazytpu import parallel
from lazytpu.diagnostics import journal
from lazytpu.execute import programs
from lazytpu.padding import growth
from lazytpu.tape.tape import state
from tests.support import DEVICE, assert_same

pytestmark = pytest.mark.usefixtures("nothing_compiled_yet", "relowering", "tpu_lint")
LENGTHS = [6, 9, 7, 12, 5, 30, 11]


def padded_result():
    for length in LENGTHS[:3]:
        x = torch.randn(2, length, 3)
        result = x.to(DEVICE).transpose(0, 1) * 2
        lazytpu.mark_step()
    assert result._ref[0].buffer.array.shape != result.shape
    return result, x.transpose(0, 1) * 2


def test_reads_views_and_files_compile_nothing():
    actual, expected = padded_result()
    lazytpu.reset_metrics()
    assert actual.stride() == expected.stride()
    assert actual.untyped_storage().nbytes() == expected.untyped_storage().nbytes()
    assert_same([actual, actual[-1], actual[1::2, 1]], [expected, expected[-1], expected[1::2, 1]])
    torch.save(actual, file := io.BytesIO())
    file.seek(0)
    loaded = torch.load(file, map_location="cpu")
    assert_same([loaded, loaded.stride()], [expected, expected.stride()])
    assert lazytpu.metrics().compiles == 0


def test_an_exact_program_can_read_and_write_it():
    def use(x):
        twin = copy.deepcopy(x)
        x[1:3] += 1
        return x, twin, x.as_strided((4,), (5,)).sum(), x.view(torch.int32) & 1

    assert_same(*map(use, padded_result()))


def test_an_upload_that_waits_for_its_padding_is_a_copy():
    padded_result()
    source = torch.ones(2, 4, 3)
    uploaded = source.to(DEVICE)
    source.zero_()
    assert_same([uploaded, uploaded + 1], [source + 1, source + 2])


def test_a_growing_cache_does_not_pass_through_the_host():
    cache = torch.zeros(2, 3, 64).to(DEVICE)
    for i in range(40):
        if i == 4:
            lazytpu.reset_metrics()
        cache = torch.cat([cache, cache[:, -1:] + 1], 1)
        lazytpu.mark_step()
    assert (lazytpu.metrics().compiles, *lazytpu.metrics().bytes.values()) == (0, 0, 0)
    assert cache[1, :, 0].tolist() == [0, 0, *range(41)]


@pytest.mark.parametrize("mesh", [None, {"batch": 2}])
def test_a_cache_grows_in_place_unless_the_old_one_is_held(mesh):
    cache, held = torch.zeros(2, 3, 8).to(DEVICE), {}
    if mesh:
        cache = lazytpu.shard(cache, lazytpu.Mesh(mesh | {"rest": -1}), ["batch", None, None])
    for i in range(12):
        if i == 5:
            lazytpu.reset_metrics()
        if i in (7, 9):
            held[i] = cache if i == 7 else cache[:, 1:]
        before = cache._ref[0].buffer
        cache = torch.cat([cache, torch.full((2, 1, 8), i + 1.0).to(DEVICE)], 1)
        lazytpu.mark_step(wait=True)
        assert i < 5 or before.array.is_deleted() == (i not in held)
    assert lazytpu.metrics().compiles == 0
    assert not mesh or parallel.spec_of(cache)[0] == "batch"
    actual = [x.cpu()[1, :, 0].tolist() for x in (cache, *held.values())]
    assert actual == [[0, 0, *range(13)], [0, 0, *range(8)], [0, *range(10)]]


def test_an_input_is_not_abandoned_while_other_work_may_read_it():
    lazytpu.mark_step()
    result = torch.ones(2).to(DEVICE) + 1
    step = state.tape.take(with_shardings=False)
    (value,) = step.inputs
    assert growth.is_abandoned(step, value)
    for change in ({"is_whole": False}, {"whole": step}, {"on_results": list}):
        assert not growth.is_abandoned(dataclasses.replace(step, **change), value)
    assert result.tolist() == [2, 2]


def test_programs_that_feed_each_other_keep_their_data_on_the_device():
    weight = (torch.randn(300, 300) / 20).to(DEVICE)
    for i in range(14):
        if i == 8:
            lazytpu.reset_metrics()
        cheap = torch.ones(40 + i, 1).to(DEVICE).expand(-1, 300) * 2
        lazytpu.mark_step()
        costly = (cheap @ weight @ weight @ weight @ weight).sum(0)
        lazytpu.mark_step()
    assert lazytpu.metrics().bytes["download"] == 0
    (padded,) = journal.last_launch[-1].note.values
    assert padded.padded_to[0] < cheap._ref[0].buffer.array.shape[0]
    assert_same(
        costly,
        (torch.full((53, 300), 2.0) @ weight.cpu().matrix_power(4)).sum(0),
        rtol=1e-3,
        atol=1e-3,
    )


@pytest.mark.parametrize(
    "select",
    [
        lambda x: (x[x > 20], (x * 2).masked_select(x < 9)),
        lambda x: (x.view(8, -1) > 30).nonzero().sum(0),
        lambda x: x.unique(return_inverse=True, return_counts=True),
    ],
)
def test_shapes_that_depend_on_data_read_only_counts(select):
    for i in range(14):
        x = torch.randint(40, (64,))
        lazytpu.reset_metrics()
        result = select(x.to(DEVICE))
        lazytpu.mark_step()
        metrics = lazytpu.metrics()
        assert_same(result, select(x))
        assert i < 10 or (metrics.compiles, metrics.bytes["download"]) == (
            0,
            8 * metrics.host_reads,
        )


def test_a_mask_is_counted_again_only_after_a_write():
    x, mask = torch.arange(6).to(DEVICE), (torch.arange(6) > 2).to(DEVICE)
    assert (len(x[mask]), len(x[mask]), lazytpu.metrics().host_reads) == (3, 3, 1)
    assert len(x[:4][mask[:4]]) == 1
    assert len(x[mask]) == 3
    mask[0] = True
    assert len(x[mask]) == 4
    mask[1] = True
    lazytpu.mark_step()
    assert x[mask].tolist() == [0, 1, 3, 4, 5]


def test_a_seed_gives_the_same_draws_with_padding_or_without(monkeypatch):
    def draws(padding):
        monkeypatch.setenv("LAZYTPU_PADDING", padding)
        programs.forget()
        torch.manual_seed(3)
        for length in LENGTHS[:4]:
            x = torch.ones(length - 2, length, 3, device=DEVICE)
            drawn = F.dropout(x), torch.randn_like(x), torch.randperm(length, device=DEVICE)
            yield [each.cpu() for each in drawn]
            del drawn

    assert_same(list(draws("auto")), list(draws("off")), rtol=0, atol=1e-6)


def test_errors_name_the_true_size_and_padding_raises_none():
    for length in LENGTHS:
        x, index = torch.arange(length).to(DEVICE), torch.arange(length - 2).to(DEVICE)
        # The padding of this index is out of range.
        assert x[length + 1 - (index + 2)].tolist() == list(range(length - 1, 1, -1))
    x, index = torch.arange(8).to(DEVICE), torch.arange(-1, 5).to(DEVICE)
    with pytest.raises(IndexError, match=r"index 8 is out of bounds .* size 8"):
        x[8 + 1 - (index + 2)].tolist()
    assert lazytpu.metrics().compiles == 3


def train(forward, device, wrap=lambda model: model, place=lambda x: x):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)).to(device)
    optimizer, wrapped, losses = torch.optim.SGD(model.parameters(), lr=0.1), wrap(model), []
    for length in LENGTHS:
        loss = forward(wrapped, place(torch.randn(8, length, 4).to(device))).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        lazytpu.mark_step()
        losses.append(loss.item())
    return losses, list(model.parameters())


def plainly(model, x):
    return model(x).softmax(1)


def test_autocast():
    def forward(model, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return model(x).float().cumsum(1)

    assert_same(train(forward, DEVICE), train(forward, "cpu"), rtol=0.05, atol=0.02)
    assert lazytpu.metrics().compiles == 3


def test_torch_compile():
    actual = train(plainly, DEVICE, lambda model: torch.compile(model, backend="lazytpu"))
    assert_same(actual, train(plainly, "cpu"))
    assert lazytpu.metrics().compiles <= 4


@pytest.mark.parametrize("shard", [parallel.data_parallel, parallel.fully_shard])
def test_a_mesh(shard):
    mesh = parallel.Mesh({"data": 4})
    actual = train(
        plainly, DEVICE, lambda x: shard(x, mesh), lambda x: parallel.shard_batch(x, mesh)
    )
    assert_same(actual, train(plainly, "cpu"))
    assert lazytpu.metrics().compiles <= 4
