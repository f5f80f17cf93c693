"""`Mesh` and `shard`, on four virtual CPU devices."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lazytpu
from lazytpu import Mesh, mark_step, shard
from lazytpu.errors import LazyTPUError
from lazytpu.parallel import data_parallel, fully_shard, shard_batch, spec_of
from tests.support import DEVICE, assert_same


@pytest.fixture
def line():
    return Mesh({"data": 4})


@pytest.fixture
def square():
    return Mesh({"data": 2, "model": 2})


def part_shapes(tensor):
    return [part.shape for part in tensor._ref[0].buffer.parts]


@pytest.mark.parametrize(
    ("spec", "part"),
    [
        (("data", None), (4, 4)),
        (("model", "data"), (4, 2)),
        ((None, ("model", "data")), (8, 1)),
        ((None, None), (8, 4)),
    ],
)
def test_each_device_holds_its_part_of_every_dtype(square, spec, part):
    dtypes = (torch.bool, torch.int64, torch.bfloat16, torch.float64, torch.complex64)
    hosts = [(torch.randn(8, 4) * 2**40).to(dtype) for dtype in dtypes]
    uploaded = [shard(x.to(DEVICE), square, spec) for x in hosts]
    computed = [x * x.new_ones(()) for x in uploaded]
    assert_same(uploaded + computed, hosts + hosts, rtol=0, atol=0)
    for x in uploaded + computed:
        assert (spec_of(x), part_shapes(x)) == (spec, [part] * 4)


def test_views_alias_a_sharded_tensor_and_it_keeps_its_sharding(line):
    def program(x, mark):
        flat = x.view(-1)
        assert mark(x, ("data", None)) is x
        x[1:7, ::2].mul_(3)
        x.t()[2] += 1
        flat.add_(torch.arange(32, device=x.device))
        mark(x[:4], (None, "data")).neg_()
        flat.mul_(2)
        return x, flat, x.t().flip(0)

    host = torch.randn(8, 4)
    results = program(host.to(DEVICE), lambda t, spec: shard(t, line, spec))
    assert_same(results, program(host, lambda t, spec: t))
    assert part_shapes(results[0]) == [(2, 4)] * 4


@pytest.mark.parametrize("axes", [{"data": 4}, {"data": 1}])
def test_results_of_awkward_shapes_leave_a_step_and_enter_the_next(axes):
    def program(x):
        results = [x[:6] * 2, x.view(2, 4, 6).sin(), x.view(3, 16) + 1, x[:0] + 1, x.t() @ x]
        results += [x.cumsum(0), *x.sort(0), *x.topk(3, 0), x.roll(1, 0), torch.cat([x, x[:1]])]
        results += [x[x.argmax(0)], torch.fft.rfft(x, dim=0), torch.fft.fft(x, dim=1)]
        mark_step()
        return results, [result.sum() for result in results]

    host = torch.randn(8, 6)
    assert_same(program(shard_batch(host, Mesh(axes))), program(host), atol=1e-4, rtol=1e-4)


def test_overwriting_keeps_the_sharding(line):
    host = torch.randn(8, 4)
    a, b, c = (shard(torch.zeros(8, 4).to(DEVICE), line, (None, "data")) for _ in range(3))
    a.copy_(host)
    b.copy_(host.to(DEVICE))
    c.t().copy_(host.t())
    assert_same([a, b, c], [host] * 3)
    assert part_shapes(a) == part_shapes(b) == part_shapes(c) == [(8, 1)] * 4


def test_a_tensor_can_be_sharded_again_and_on_another_mesh(line, square):
    host = torch.randn(8, 4)
    x = shard(host.to(DEVICE), line, ("data", None))
    shard(x, line, (None, "data"))
    mark_step()
    assert part_shapes(x) == [(8, 1)] * 4
    shard(x.add_(1), square, ("model", None))
    assert_same(x, host + 1)
    assert part_shapes(x) == [(4, 4)] * 4


def test_random_values_do_not_depend_on_the_sharding(square):
    def draw(mark):
        torch.manual_seed(3)
        x = mark(torch.randn(8, 6, device=DEVICE))
        return x.cpu(), F.dropout(x, 0.5).cpu()

    assert_same(draw(lambda x: shard(x, square, ("data", "model"))), draw(lambda x: x))


def test_a_bad_value_on_any_device_is_an_error(line):
    table = shard(torch.randn(8, 4).to(DEVICE), line, ("data", None))
    rows = F.embedding(shard_batch(torch.tensor([0, 1, 2, 99]), line), table)
    with pytest.raises(IndexError, match="99"):
        rows.cpu()
    assert table.cpu().shape == (8, 4)


def test_an_activation_and_its_gradient_are_constrained(square):
    host = torch.randn(4, 8, requires_grad=True)
    x = host.detach().to(DEVICE).requires_grad_()
    hidden = shard(x.sin(), square, ("data", "model"))
    hidden.square().sum().backward()
    assert lazytpu.graph().stablehlo().count("sharding_constraint") == 2
    host.sin().square().sum().backward()
    assert_same(x.grad, host.grad)
    assert part_shapes(hidden) == [(2, 4)] * 4


def test_unmarked_tensors_are_replicated_once(line, square):
    x, total, scale = torch.ones(4, 4), torch.zeros(4, 4).to(DEVICE), torch.ones(4).to(DEVICE)
    sharded = shard_batch(x, line)
    for _ in range(2):
        lazytpu.reset_metrics()
        total += sharded * scale
        mark_step()
    assert lazytpu.metrics().bytes["upload"] == 0
    assert part_shapes(total) == [(4, 4)] * 4
    for other in (square, Mesh({"data": 2})):
        assert_same(total + shard_batch(x, other), x * 3)


def test_two_meshes_can_share_a_barrier_but_not_an_op(line, square):
    host = torch.randn(4, 4)
    a, b, both = shard_batch(host, line), shard_batch(host, square), host.to(DEVICE)
    first, second = a + both, b * both
    both.zero_()
    mixed = a + b
    with pytest.raises(LazyTPUError, match=r"(?s)test_sharding\.py.*two meshes"):
        mark_step()
    assert_same([first, second, both, a], [host + host, host * host, host * 0, host])
    with pytest.raises(LazyTPUError, match="two meshes"):
        mixed.cpu()


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"data": 64}, "needs 64 devices, but only 4"),
        ({"data": 0}, "positive int"),
        ({"data": 2.0}, "positive int"),
        ({'a"]>': 2}, "is named with"),
        ({"a": -1, "b": -1}, "only one axis"),
        ({"a": -1, "b": 3}, "do not divide"),
        ({}, "axis names and sizes"),
    ],
)
def test_a_bad_mesh_is_refused(axes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Mesh(axes)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (("rows", None), "unknown axis 'rows'"),
        (("data",), "rank 1, but the tensor has 2"),
        ((None, "data"), "does not divide"),
        (("data", "data"), "more than once"),
        ("data", "an entry for each dimension"),
    ],
)
def test_a_bad_spec_is_refused(line, spec, message):
    x = torch.ones(8, 6).to(DEVICE)
    with pytest.raises((TypeError, ValueError), match=message):
        shard(x, line, spec)
    assert_same(x, torch.ones(8, 6))


def test_shard_refuses_a_cpu_tensor(line):
    with pytest.raises(TypeError, match="not one on cpu"):
        shard(torch.ones(4), line, ("data",))


def test_shard_batch_keeps_the_structure(line):
    batch = {"x": torch.randn(4, 2), "more": (torch.arange(8), "name", torch.tensor(1.0))}
    sharded = shard_batch(batch, Mesh({"data": -1}))
    assert_same(sharded, batch)
    assert (spec_of(sharded["x"]), spec_of(sharded["more"][0])) == (("data", None), ("data",))


def test_a_model_made_on_the_device_is_never_whole(line):
    def build():
        torch.manual_seed(0)
        with torch.device(DEVICE):
            return nn.Linear(512, 512)

    expected = build().weight.cpu()
    model = fully_shard(build(), line)
    assert "512,512]" not in lazytpu.graph().hlo()
    assert_same(model.weight, expected)
    assert part_shapes(model.weight) == [(128, 512)] * 4


def test_data_parallel_splits_inputs_and_batch_norm_sees_them_all(line):
    host = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4))
    model, x = data_parallel(copy.deepcopy(host), line), torch.randn(8, 2, 5, 5)
    out = model(x.to(DEVICE))
    assert_same([out, list(model.buffers())], [host(x), list(host.buffers())])
    assert spec_of(out) == ("data", None, None, None)


def test_one_input_can_go_to_modules_on_two_meshes(line, square):
    host, x = nn.Linear(4, 4), torch.randn(4, 4)
    shared = x.to(DEVICE)
    for mesh in (line, square):
        assert_same(data_parallel(copy.deepcopy(host), mesh)(shared), host(x))


def test_torch_compile_gives_the_same_gradients(line):
    host = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    model, x = fully_shard(copy.deepcopy(host), line), torch.randn(8, 4)

    def loss(x):
        return shard(model(x), line, ("data", None)).square().sum()

    torch.compile(loss, backend="lazytpu")(shard_batch(x, line)).backward()
    host(x).square().sum().backward()
    assert_same([p.grad for p in model.parameters()], [p.grad for p in host.parameters()])
    assert spec_of(model[0].weight.grad) == ("data", None)


def test_a_sharded_program_comes_from_the_disk_cache(line, tmp_path, monkeypatch):
    from lazytpu.execute import programs
    from lazytpu.runtime import executables

    monkeypatch.setenv("LAZYTPU_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("LAZYTPU_CACHE_MB", "16")
    host = torch.randn(12, 3)
    for _ in range(2):
        programs.forget()
        executables._loaded.entries.clear()
        x = shard_batch(host, line)
        assert_same(x.cumsum(1) - x.sum(), host.cumsum(1) - host.sum())
    assert (lazytpu.metrics().compiles, lazytpu.metrics().disk_hits) == (1, 1)
