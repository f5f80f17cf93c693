"""`torch.profiler` shows the device's time by op, module and line, and the model's FLOPs."""

import dataclasses
import gzip
import itertools
import json

import pytest
import torch
import torch.nn.functional as F
from jax.profiler import ProfileData
from torch import nn
from torch.profiler import ProfilerActivity, profile, schedule
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode, flop_registry

import lazytpu
from lazytpu.errors import LazyTPUWarning
from lazytpu.integrations.profiler import FOR_CUDA
from lazytpu.ir import flops
from lazytpu.lowering.registry import rules
from lazytpu.parallel import data_parallel
from lazytpu.runtime import client, profiler, topologies
from tests.memory import limits
from tests.support import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore:.*Profiler (clears|won't):UserWarning")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 32)

    def forward(self, x):
        x = self.linear(x)
        return x.sort().values


def network():
    return nn.Sequential(Block(), Block(), Block()).to(DEVICE)


def train(model, x):
    model.zero_grad()
    model(x).sum().backward()


def flops_of_training(rows):
    return (3 * 3 - 1) * 2 * rows * 32 * 32  # the input needs no gradient


def on_device(events):
    return [x for x in events if x.device_type == torch.autograd.DeviceType.PrivateUse1]


def kernels_in_trace(profiled, path):
    profiled.export_chrome_trace(str(path))
    events = json.loads((gzip.open if path.suffix == ".gz" else open)(path).read())["traceEvents"]
    return [x for x in events if x.get("cat") == "kernel"], events


def test_the_table_has_the_devices_time_by_op_module_and_line():
    model, x = network(), torch.ones(8, 32).to(DEVICE)
    with profile(with_modules=True, record_shapes=True) as profiled:
        train(model, x), lazytpu.mark_step()
    rows = {x.key: x.self_device_time_total for x in on_device(profiled.key_averages())}
    line = Block.forward.__code__.co_firstlineno + 2
    assert rows["nn.Module: model"] > rows["nn.Module: model.1"] > rows["nn.Module: model.1.linear"]
    assert rows[f"line: test_profiler.py:{line}"] >= rows["aten::sort"] > 0
    by_line = on_device(profiled.key_averages(group_by_input_shape=True, group_by_stack_n=1))
    (sort,) = (x for x in by_line if x.key == "aten::sort")
    assert sort.stack == [f"{__file__}({line}): forward"] and sort.input_shapes == [[8, 32]]
    table = profiled.key_averages().table(sort_by="self_device_time_total")
    assert "Self XLA time total" in table and "Model FLOPs for each device: 131 kFLOP" in table
    assert "utilization" not in table and profiler.session is None


@pytest.mark.parametrize("how", ["whole", "in pieces", "under jit", "on a mesh", "padded"])
def test_each_kernel_is_traced_to_its_step_and_module(how, request, tmp_path):
    model, step, sizes, devices = network(), train, [8] * 6, 1
    if how == "in pieces":
        request.getfixturevalue("cut_everywhere")
    elif how == "under jit":
        step = lazytpu.jit(train)
    elif how == "on a mesh":
        data_parallel(model, lazytpu.Mesh({"data": (devices := 2)}))
    elif how == "padded":
        sizes = [*range(33, 39)]
    *first, _, _ = batches = [torch.ones(rows, 32).to(DEVICE) for rows in sizes]
    for x in first:
        step(model, x), lazytpu.mark_step()
    lazytpu.reset_metrics()
    with profile() as profiled:
        for x in batches[-2:]:
            step(model, x), lazytpu.mark_step()
    assert lazytpu.metrics().replays == 2 * (how == "under jit")
    assert (lazytpu.metrics().executions > 2) == (how == "in pieces")
    kernels, events = kernels_in_trace(profiled, tmp_path / "trace.json")
    sorts = {
        tuple(map(x["args"].get, ("step", "module", "code", "device")))
        for x in kernels
        if x["name"] == "aten::sort"
    }
    code = "return x.sort().values"
    assert sorts == {
        *itertools.product((1, 2), ("model.0", "model.1", "model.2"), [code], range(devices))
    }
    launch = min(x["ts"] for x in events if x["name"] == "lazytpu::executing")
    assert abs(min(x["ts"] for x in kernels) - launch) < 60e6  # one clock, in microseconds
    want = sum(map(flops_of_training, sizes[-2:])) / devices
    assert profiled.key_averages().utilization.flops == want


@pytest.mark.parametrize("how", ["scanned", "compiled"])
def test_the_ops_inside_a_loop_or_a_region_have_their_own_rows(how):
    model, x = network(), torch.ones(8, 32).to(DEVICE)
    compiled = torch.compile(model, backend="lazytpu")
    with profile() as profiled:
        (compiled(x) if how == "compiled" else lazytpu.scan_layers(model, x)).sum().backward()
        lazytpu.mark_step()
    assert "aten::sort" in {x.key for x in on_device(profiled.events())}
    assert flops_of_training(8) <= profiled.key_averages().utilization.flops <= 9 * 2 * 8 * 32 * 32


def test_a_step_that_is_made_to_fit_has_the_same_model_flops_and_its_own_ops(monkeypatch):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2048)).to(DEVICE)
    x, y = torch.ones(512, 8).to(DEVICE), torch.zeros(512).long().to(DEVICE)
    limits.leave_room(monkeypatch, 3)
    with profile(with_modules=True) as profiled:
        F.cross_entropy(model(x), y).backward(), lazytpu.mark_step()
    assert limits.last_plan().tiled
    averages = profiled.key_averages()
    assert averages.utilization.flops == 2 * 512 * 8 * (2 * 8 + 3 * 2048)
    assert {"aten::_log_softmax", "nn.Module: model.1"} <= {x.key for x in on_device(averages)}


def test_utilization_is_given_where_the_peak_is_known(monkeypatch):
    chip = dataclasses.replace(topologies.CHIPS["v5e"], kinds=(client.get().device_kind,))
    monkeypatch.setitem(topologies.CHIPS, "v5e", chip)
    x = torch.ones(8, 8).to(DEVICE)
    with profile(activities=[ProfilerActivity.PrivateUse1]) as profiled:
        y = x @ x  # these activities end with a barrier
    averages = profiled.key_averages()
    assert averages.utilization.flops == 2 * y.numel() * 8
    averages.utilization = dataclasses.replace(averages.utilization, flops=197e12, seconds=4)
    assert "utilization: 25.0% of v5e's 197 TFLOP/s" in averages.table()


def test_a_gpu_scripts_activity_is_this_device():
    x = torch.ones(8, 8).to(DEVICE)
    with FOR_CUDA.applied(), profile(activities=[ProfilerActivity.CUDA]) as profiled:
        x = x @ x
    assert "aten::mm" in profiled.key_averages().table(sort_by="cuda_time_total")


def test_a_schedule_profiles_only_its_active_steps_and_adds_up_cycles(tmp_path):
    x, plan = torch.ones(8, 8).to(DEVICE), schedule(wait=1, warmup=1, active=1, repeat=2)
    with profile(schedule=plan, acc_events=True) as profiled:
        for _ in range(7):
            (x @ x).sum().item()
            profiled.step()
    assert profiled.key_averages().utilization.flops == 2 * 2 * 8**3
    assert {x["args"]["step"] for x in kernels_in_trace(profiled, tmp_path / "t.gz")[0]} == {1}


def test_without_a_launch_or_a_profile_xlas_profiler_is_left_alone(monkeypatch):
    monkeypatch.setattr(profiler, "Session", None)
    assert (torch.ones(2).to(DEVICE) * 2).sum().item() == 4
    with profile() as profiled:
        torch.ones(2).sum()
    assert "XLA" not in profiled.key_averages().table()


def test_an_error_in_the_block_ends_xlas_session_and_another_session_is_warned_of():
    x = torch.ones(2).to(DEVICE)
    with pytest.raises(IndexError), profile():
        x[torch.tensor([5]).to(DEVICE)].sum().item()
    other = profiler.Session()
    try:
        with pytest.warns(LazyTPUWarning, match="lacks the device's time"), profile():
            assert x.sum().item() == 2
    finally:
        other.stop()


def plane_of(name, lines, names, stats=()):
    """A plane in XLA's format. Each event is its name's number, its start, its length and stats."""
    text = f'name: "{name}"'
    for line, events in lines.items():
        text += f' lines {{ name: "{line}"'
        for index, start, length, *values in events:
            given = (
                f'stats {{ metadata_id: {i} str_value: "{x}" }}' for i, x in enumerate(values, 1)
            )
            times = f"offset_ps: {start}000 duration_ps: {length}000"
            text += f" events {{ metadata_id: {index} {times} {' '.join(given)} }}"
        text += " }"
    for kind, table in (("event", names), ("stat", stats)):
        for i, x in enumerate(table, 1):
            text += f' {kind}_metadata {{ key: {i} value {{ id: {i} name: "{x}" }} }}'
    return ProfileData.from_text_proto(f"planes {{ {text} }}")


def test_the_planes_of_tpus_and_gpus_are_read():
    lines = {"XLA Modules": [(1, 10, 20), (2, 40, 9)], "XLA Ops": [(3, 12, 5), (3, 41, 5)]}
    tpu = plane_of("/device:TPU:3", lines, ["lazytpu(7)", "jit_f(8)", "%fusion.2 = f32[] fusion()"])
    want = profiler.Kernel("fusion.2", "fusion.2", 3, "XLA Ops", 12, 5)
    assert [x for plane in tpu.planes for x in profiler.kernels_of(plane)] == [(want, 20)]
    lines = {"Stream #9": [(1, 12, 4, "dot.1", "lazytpu"), (1, 20, 4, "dot.1", "jit_f")]}
    gpu = plane_of("/device:GPU:1", lines, ["gemm"], ["hlo_op", "hlo_module"])
    want = profiler.Kernel("dot.1", "gemm", 1, "Stream #9", 12, 4)
    assert [x for plane in gpu.planes for x in profiler.kernels_of(plane)] == [(want, 14)]


def pending_flops():
    return flops.Counter().of_function(lazytpu.graph()._lowered.graph)


def leaves(device, *shapes):
    return [torch.ones(shape).to(device).requires_grad_() for shape in shapes]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(2, 3, 4), (5, 4), (5,)]),
        (lambda x, w: F.linear(x, w.detach()), [(3, 4), (5, 4)]),
        (torch.matmul, [(2, 3, 4), (2, 4, 5)]),
        (torch.addmm, [(5,), (3, 4), (4, 5)]),
        (lambda x, w: F.conv2d(x, w, stride=2, padding=1), [(2, 3, 8, 8), (4, 3, 3, 3)]),
        (F.conv_transpose1d, [(2, 3, 8), (3, 4, 3)]),
    ],
)
def test_model_flops_are_those_that_pytorch_counts(function, shapes):
    with FlopCounterMode(display=False) as theirs:
        function(*leaves("cpu", *shapes)).sum().backward()
    (loss := function(*(held := leaves(DEVICE, *shapes))).sum()).backward()
    assert pending_flops() == theirs.get_total_flops()
    del loss, held


@pytest.mark.parametrize("length", [8, 512])
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_counts_the_pairs_that_it_needs(length, is_causal):
    held = leaves(DEVICE, *[(1, 2, length, 4)] * 3)
    F.scaled_dot_product_attention(*held, is_causal=is_causal).sum().backward()
    pairs = length * (length + 1) // 2 if is_causal else length**2
    assert pending_flops() == 3 * 4 * 2 * pairs * 4


def test_a_recurrent_layer_counts_each_turn():
    layer = nn.LSTM(3, 4).to(DEVICE)
    layer(*leaves(DEVICE, (7, 2, 3)))[0].sum().backward()
    assert pending_flops() == 3 * 2 * 7 * 2 * 16 * (3 + 4)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_what_a_checkpoint_computes_again_does_not_count(is_reentrant):
    model, (x,) = network(), leaves(DEVICE, (8, 32))
    y = x
    for block in model:
        y = checkpoint(block, y, use_reentrant=is_reentrant)
    y.sum().backward()
    assert pending_flops() == 9 * 2 * 8 * 32 * 32


def test_each_rule_of_a_product_has_a_formula():
    products = [target for target, rule in rules().items() if rule.precision]
    packets = {getattr(target, "overloadpacket", target) for target in products}
    names = {getattr(x, "__name__", x) for x in packets if x not in flop_registry}
    assert names <= flops._FORMULAS.keys()
