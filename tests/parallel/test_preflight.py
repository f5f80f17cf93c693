"""`preflight`, with the real TPU compiler or, without libtpu, with the CPU's in its place."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import lazytpu
from lazytpu import Mesh, mark_step, preflight
from lazytpu.errors import LazyTPUError
from lazytpu.lowering.registry import rules
from lazytpu.parallel import fully_shard, shard_batch, spec_of
from lazytpu.runtime import client, cross_compiler, executables, topologies, tpu_compiler
from tests.support import DEVICE, assert_same, needs_libtpu

GIB = 2**30


@pytest.fixture(autouse=True)
def any_compiler(monkeypatch):
    def devices(topology):
        count = topologies.parse(topology).device_count
        return [
            SimpleNamespace(device_kind="TPU v5 lite", device_memory_bytes_limit=16 * GIB)
        ] * count

    def compile_code(code, topology, quick=False):
        return client.get().backend.compile_and_load(code.text, *executables._placement(code))

    if not tpu_compiler.installed():
        monkeypatch.setattr(cross_compiler, "devices", devices)
        monkeypatch.setattr(cross_compiler, "compile_code", compile_code)


@needs_libtpu
def test_a_sharded_step_is_compiled_for_the_slice_and_not_run():
    with preflight("v5e:4x4") as report:
        mesh = Mesh({"data": 16})
        model = fully_shard(nn.Linear(256, 256, bias=False), mesh)
        for _ in range(3):
            model(shard_batch(torch.randn(4096, 256), mesh)).square().sum().backward()
            mark_step()
        assert spec_of(model.weight.grad) == ("data", None)
    metrics = lazytpu.metrics()
    assert (metrics.compiles, metrics.executions, metrics.bytes["upload"]) == (2, 0, 0)
    assert report.fits and len(report.steps) == 3
    assert report.flops == pytest.approx(2 * 2 * 4096 * 256 * 256 / 16, rel=0.1)
    assert report.collectives["all-gather"] == 1  # of the weight; the batch stays where it is
    assert "all-gather" in str(report) and "all-gather" in report._repr_html_()
    with pytest.raises(ValueError, match="needs 16 devices"):
        shard_batch(torch.ones(16), mesh)


def test_what_is_too_large_for_one_chip_fits_on_four():
    reports = []
    for topology in ("v5e:1x1", "v5e:2x2"):
        with preflight(topology) as report:
            table = torch.ones(2**17, 2**16, device=DEVICE)
            lazytpu.shard(table, Mesh({"data": -1}), ("data", None))
        reports.append(report)
    assert [report.fits for report in reports] == [False, True]
    assert [round(report.peak_bytes / GIB) for report in reports] == [32, 8]
    assert "at least 32" in str(reports[0])


def test_a_step_whose_temporaries_are_too_large_does_not_fit():
    with preflight("v5e:2x2") as report:
        rows = lazytpu.shard(torch.empty(2**18, 8).to(DEVICE), Mesh({"data": 4}), ("data", None))
        smallest = (rows @ rows.T).sort(0).values[1].clone()
    assert not report.fits and not report.steps[0].is_lower_bound
    assert report.peak_bytes > report.hbm_bytes > smallest.nbytes


def test_a_step_is_made_to_fit_and_the_report_says_how(monkeypatch):
    monkeypatch.setenv("LAZYTPU_MEMORY_MB", "64")
    with preflight("v5e:2x2") as report, torch.device(DEVICE):
        blocks = [torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.GELU()) for _ in range(8)]
        model = torch.nn.Sequential(
            *blocks, torch.nn.Linear(512, 16, False), torch.nn.Linear(16, 2**14)
        )
        x, labels = torch.empty(2048, 512), torch.empty(2048, dtype=torch.long)
        lazytpu.mark_step()
        logits = model(x)
        torch.nn.functional.cross_entropy(logits, labels).backward()
        lazytpu.mark_step()
    assert report.fits and report.peak_bytes <= report.hbm_bytes == 2**26 < logits.nbytes
    assert len(report.steps) == 2
    for words in ("memory saved", "tiles", "activations are dropped", "GFLOP in products"):
        assert words in repr(report)


def test_tensors_that_a_step_does_not_touch_take_memory_too():
    with preflight("v5e:1x1") as report:
        held = []
        for _ in range(2):
            held.append(torch.ones(5 * 2**13, 2**16, device=DEVICE))
            mark_step()
    assert [step.fits for step in report.steps] == [True, False]


def test_values_cannot_be_read_inside_nor_used_afterwards():
    with pytest.raises(LazyTPUError, match="cannot be read inside"), preflight("v5e:2x2"):
        inside = torch.ones(3).to(DEVICE)
        pending = inside + 1
        pending.sum().item()
    for tensor in (inside, pending):
        with pytest.raises(LazyTPUError, match="made inside preflight"):
            tensor.cpu()
    assert_same(torch.ones(2, device=DEVICE) + 1, torch.full((2,), 2.0))


def test_what_was_made_outside_is_unharmed():
    def step(model, optimizer, device):
        model(torch.ones(4, 4).cumsum(0).to(device)).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    host = nn.Linear(4, 4)
    ours, on_cpu = copy.deepcopy(host).to(DEVICE), nn.BatchNorm1d(4)
    optimizers = [torch.optim.Adam(model.parameters()) for model in (host, ours)]
    step(host, optimizers[0], "cpu")
    step(ours, optimizers[1], DEVICE)
    random_state = torch.lazytpu.get_rng_state()
    with preflight("v5e:2x2"):
        fully_shard(nn.Sequential(ours, on_cpu), Mesh({"data": 4}))
        step(ours, optimizers[1], DEVICE)
        ours.bias.grad = torch.randn(4, device=DEVICE)

    assert spec_of(ours.weight) == (None, None) and ours.bias.grad is None
    assert torch.lazytpu.get_rng_state().equal(random_state)
    assert all(tensor.is_cpu for tensor in on_cpu.state_dict().values())
    assert_same(on_cpu.state_dict(), nn.BatchNorm1d(4).state_dict())
    step(host, optimizers[0], "cpu")
    step(ours, optimizers[1], DEVICE)
    assert_same(list(ours.parameters()), list(host.parameters()))


def test_a_graph_from_outside_and_writes_from_the_host_are_undone():
    weight = torch.ones(4).to(DEVICE).requires_grad_()
    table, loss = torch.ones(2, 2).to(DEVICE), (weight * weight).sum()
    with pytest.raises(ZeroDivisionError), preflight("v5e:2x2"):
        loss.backward(retain_graph=True)
        table.view(-1).mul_(2)
        mark_step()
        table.copy_(torch.zeros(2, 2))
        with torch.no_grad():
            weight.add_(1)
        _ = 1 / 0
    assert weight.grad is None and table.tolist() == [[1, 1], [1, 1]]
    loss.backward()
    assert weight.grad.tolist() == [2] * 4
    assert "__wrapped__" not in vars(nn.Module._apply)


def test_each_barrier_is_lowered_for_the_slice(monkeypatch):
    targets = []
    rule = rules()[torch.ops.aten.cos.default]
    monkeypatch.setitem(rule.by_platform, "tpu", lambda b, x: targets.append(b.target) or x)
    x = torch.zeros(3).to(DEVICE)
    assert x.cos().tolist() == [1] * 3
    lazytpu.last_graph().compile_for("v5e:2x2")
    with preflight("v5e:2x2"):
        held = x.cos()
    assert [(t.platform, t.chip) for t in targets] == [("tpu", "TPU v5 lite")] * 2
    assert x.cos().tolist() == [1] * 3 and held.shape == (3,)


def test_bad_uses_are_refused():
    with pytest.raises(ValueError, match="unknown TPU topology"):
        preflight("v5e")
    with preflight("v5e:2x2") as report:
        with pytest.raises(ValueError, match="needs 8 devices, but only 4"):
            Mesh({"data": 8})
        with pytest.raises(LazyTPUError, match="nested"), preflight("v5e:2x2"):
            pass
    with pytest.raises(LazyTPUError, match="no step"):
        _ = report.fits


def test_a_transformers_model_with_a_padding_mask_reads_nothing():
    transformers = pytest.importorskip("transformers")
    model_class, config = (
        transformers.LlamaForCausalLM,
        transformers.LlamaConfig(num_hidden_layers=1),
    )
    config.vocab_size = 2**19  # too large, which spares this test a compile
    with preflight("v5e:1x1") as report:
        with torch.device(DEVICE):
            model, ids = model_class(config), torch.ones(1, 8, dtype=torch.int64)
        model(input_ids=ids, attention_mask=ids, labels=ids).loss.backward()
    assert not report.fits and report.peak_bytes >= 2 * 4 * model.num_parameters()
