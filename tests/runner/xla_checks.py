"""What a script for PyTorch/XLA finds under `python -m lazytpu run`, in one process.

The checks run in this order, and the first two come before the script has imported `torch_xla`.
"""

import functools
import importlib
import importlib.metadata
import importlib.util
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lazytpu
from lazytpu.runner.xla import names
from tests.distributed.jobs import report

PROBE = "try:\n import torch_xla.runtime\n found = True\nexcept ImportError:\n found = False"


def is_ours(*tensors):
    return all(isinstance(x, lazytpu.LazyTPUTensor) for x in tensors)


def in_library(code):
    scope = {"__name__": "library", "importlib": importlib}
    exec(compile(code, f"{Path(torch.__file__).parent.parent}/library.py", "exec"), scope)
    return scope["found"]


def close(found, expected):
    torch.testing.assert_close(found, expected, check_device=False)


def module(name):
    return importlib.import_module(f"torch_xla.{name}".rstrip("."))


def libraries_of_a_cuda_script_find_no_torch_xla():
    assert not in_library(PROBE) and not in_library("found = importlib.util.find_spec('torch_xla')")
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("torch_xla")
    assert importlib.util.find_spec("torch_xla") and "torch_xla" not in sys.modules


def a_library_that_needs_it_gets_it():
    assert in_library("import torch_xla\nfound = torch_xla.__version__") == "2.9.0"
    assert in_library(PROBE) and importlib.metadata.version("torch-xla") == "2.9.0"
    # A script that can use either has not chosen yet.
    assert torch.cuda.is_available() and torch.ones(1).cuda().is_cuda


def every_listed_name_is_there():
    for name in names.MODULES:
        assert set(names.members(name)) <= set(vars(importlib.import_module(name)))
    assert module("").core.xla_model.mark_step is module("").sync


def other_names_say_what_to_use():
    for line, advice in [
        ("import torch_xla.stablehlo", "torch_xla.stablehlo. Use lazytpu.export"),
        ("from torch_xla.core.xla_model import send", "xla_model.send. Use torch.distributed"),
        ("from torch_xla.core.functions import SyncBatchNorm", "torch.nn.SyncBatchNorm"),
        ("import torch_xla; torch_xla._XLAC._xla_metrics_report", "lazytpu.explain"),
        ("import torch_xla; torch_xla.unheard_of", "torch_xla.unheard_of. Use PyTorch's own"),
    ]:
        with pytest.raises((ImportError, AttributeError), match=advice):
            exec(line)


def every_way_to_name_the_device():
    import torch_xla
    import torch_xla.core.xla_model as xm

    x = torch.arange(2.0)
    for xla in ("xla", "xla:0", torch.device("xla"), torch_xla.device(), xm.xla_device()):
        made = [torch.zeros(2, device=xla), torch.tensor([1], device=xla), x.to(xla)]
        made += [x.new_ones(2, device=xla), nn.Linear(1, 1).to(xla).bias, x.to(device=xla)]
        made += [torch.randn(2, device=xla, generator=torch.Generator(xla))]
        with torch.device(xla):
            made += [torch.ones(1)]
        assert is_ours(*made) and made[0].to(xla) is made[0]
    y = made[0]
    assert y.device == torch_xla.device() == torch.device("xla:0") and xm.is_xla_tensor(y)
    assert y.is_xla and not (y.is_cuda or x.is_xla or torch.cuda.is_available())
    assert is_ours(x.type(y.type()), torch.ops.aten.zeros([2], device=y.device))
    assert xm.xla_device_hw(y.device) == torch_xla.runtime.device_type() == "CPU"
    assert len(torch_xla.devices()) == torch_xla.device_count() == 4
    assert 0 < xm.get_memory_info()["bytes_used"] < xm.get_memory_info()["bytes_limit"]
    with pytest.raises(IndexError):
        torch_xla.device(4)


def autocast_is_bfloat16():
    from torch_xla.amp import autocast

    x = torch.ones(2, 2, device="xla")
    for context in (torch.autocast("xla"), torch.autocast(x.device.type), autocast(x.device)):
        with context:
            assert (x @ x).dtype == torch.get_autocast_dtype("xla") == torch.bfloat16
    with autocast(x.device, enabled=False):
        assert (x @ x).dtype == torch.float32


def seeds_and_random_states():
    import torch_xla
    import torch_xla.core.xla_model as xm

    def draw():
        return torch.rand(2, device="xla").tolist()

    on_cpu = torch.get_rng_state()
    torch_xla.manual_seed(7)
    assert xm.get_rng_state() == 7 and torch.equal(on_cpu, torch.get_rng_state())
    first, state = draw(), xm.get_rng_state()
    with xm.fork_rng():
        second = draw()
    assert first != second == draw()
    xm.set_rng_state(state)
    assert draw() == second


def closures_run_after_the_loaders_barriers():
    import torch_xla.core.xla_model as xm
    import torch_xla.distributed.parallel_loader as pl

    data = [{"x": torch.full((2,), float(i))} for i in range(4)]
    for count, ran_before in ((1, [0, 1, 2, 3]), (2, [0, 0, 2, 2])):
        loader, seen, counts = pl.MpDeviceLoader(data, "xla", batches_per_execution=count), [], []
        for batch in loader:
            counts.append(len(seen))
            xm.add_step_closure(lambda x, seen=seen: seen.append(x.item()), [batch["x"].sum()])
        assert (counts, seen, len(loader)) == (ran_before, [0, 2, 4, 6], 4)
    batches = pl.ParallelLoader(data, ["xla"]).per_device_loader("xla")
    assert len(batches) == 4 and is_ours(batches.next()["x"]) and len([*batches]) == 3
    with pytest.raises(ValueError, match="XLA device"):
        pl.MpDeviceLoader(data, "cpu")


def train(model, device, steps=3, wrap=lambda step: step, batches=None, then=lambda loss: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    @wrap
    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        then(loss.detach())
        return loss.detach()

    batches = batches or [x.to(device) for x in data(steps)]
    return torch.stack([step(x).cpu() for x in batches])


def data(steps):
    return [*torch.randn(steps, 8, 4, generator=torch.Generator().manual_seed(0))]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 6))


def a_compiled_step_is_replayed():
    import torch_xla
    import torch_xla.core.xla_model as xm

    expected, seen = train(network(), "cpu", 7), []
    close(train(network().to("xla"), "xla", 7, torch_xla.compile), expected)
    assert lazytpu.metrics().replays >= 2

    def note(loss):
        xm.add_step_closure(lambda: seen.append(loss.item()))

    train(network().to("xla"), "xla", 7, torch_xla.compile(full_graph=True), then=note)
    close(torch.tensor(seen), expected)
    with torch_xla.step():
        x = torch.ones(2, device="xla") + 1
    assert "add" not in torch_xla._XLAC._get_xla_tensors_text([x])
    assert torch.compile(lambda x: x.to("xla") * 2, backend="openxla")(x).tolist() == [4, 4]


def metrics_have_their_names():
    import torch_xla
    import torch_xla.debug.metrics as met

    torch_xla.sync()
    met.clear_all()
    assert met.metric_data("ExecuteTime") is None and not met.counter_names()
    for _ in range(3):
        _x = torch.ones(5, device="xla").cos()
        torch_xla.sync()
    assert [met.metric_data(name)[0] for name in ("CompileTime", "ExecuteTime")] == [1, 3]
    assert met.counter_value("CachedCompile") == 2 and "Metric: CompileTime" in met.metrics_report()


def files_load_on_the_cpu():
    import torch_xla.core.xla_model as xm
    import torch_xla.utils.serialization as xser

    weight = torch.arange(2.0, device="xla")
    with tempfile.TemporaryDirectory() as folder:
        for save, load in ((xm.save, torch.load), (xser.save, xser.load)):
            save({"weight": weight}, path := f"{folder}/file")
            assert load(path)["weight"].is_cpu and load(path)["weight"].tolist() == [0, 1]
        assert is_ours(torch.load(path, map_location="xla")["weight"])


def traces_are_written():
    import torch_xla.debug.profiler as xp

    with tempfile.TemporaryDirectory() as folder:
        xp.start_server(9012)
        xp.trace_detached("localhost:9012", folder, duration_ms=10**6)
        with xp.StepTrace("my step", step_num=0), xp.Trace("my part"):
            xp.trace_me("my function")(torch.ones)(5, device="xla")
        xp.stop_trace()
        text = "".join(file.read_text() for file in Path(folder).iterdir())
    assert all(f"my {name}" in text for name in ("step", "part", "function"))


def loops_and_kernels():
    from torch_xla.experimental.custom_kernel import flash_attention
    from torch_xla.experimental.fori_loop import fori_loop
    from torch_xla.experimental.scan import scan
    from torch_xla.experimental.scan_layers import scan_layers

    def add(total, x):
        total += x["values"]
        return total, total

    start, values = torch.zeros(1, device="xla"), torch.arange(1.0, 4, device="xla")
    total, history = scan(add, start, {"values": values})
    assert (start.item(), total.item(), history.tolist()) == (0, 6, [[1], [3], [6]])
    layers = [nn.Linear(3, 3).to("xla") for _ in range(2)]
    close(scan_layers(layers, values), layers[1](layers[0](values)))
    bounds = torch.tensor([2, 5], device="xla")
    assert fori_loop(*bounds, lambda x: x * 2, values)[1].tolist() == [8, 16, 24]

    q, k, v, bias = torch.randn(4, 1, 2, 4, 4)
    ids = torch.tensor([[0, 0, 1, 1]])
    seen = (ids == ids.T).tril()
    expected = ((q @ k.mT + bias) * 0.5).masked_fill(~seen, -torch.inf).softmax(-1) @ v
    q, k, v, bias, ids = (x.to("xla") for x in (q, k, v, bias, ids))
    close(flash_attention(q, k, v, True, ids, ids, 0.5, ab=bias), expected)


def the_runtime_describes_one_process():
    import torch_xla.core.xla_model as xm
    import torch_xla.runtime as xr

    assert xm.get_ordinal() == xm.get_local_ordinal() == xr.host_index() == xr.process_index() == 0
    assert xm.xrt_world_size() == xr.process_count() == xr.local_process_count() == 1
    assert xr.addressable_device_count() == xr.local_device_count() == 4
    assert xr.addressable_runtime_device_count() == len(xm.get_xla_supported_devices()) == 4
    assert xm.xla_real_devices(["xla:1"]) == module("").real_devices()[1:2] == ["CPU:1"]
    assert xr.is_bf16_supported() and not xr.is_spmd() and xr.get_master_ip() == "127.0.0.1"
    module("backends").set_mat_mul_precision("default")
    assert torch.get_float32_matmul_precision() == "medium"
    module("backends").set_mat_mul_precision("highest")
    assert module("backends").get_mat_mul_precision() == "highest"


def a_loop_with_the_lesser_helpers_has_eagers_weights():
    import torch_xla.core.xla_model as xm
    import torch_xla.debug.metrics as met
    import torch_xla.distributed.xla_multiprocessing as xmp
    from torch_xla.amp import GradScaler, syncfree

    eager, model = network(), xmp.MpModelWrapper(network()).to("xla")
    optimizer, scaler = syncfree.SGD(model.parameters(), lr=0.1, momentum=0.9), GradScaler()
    train(eager, "cpu", batches=data(1) * 2)
    tracker, checkpoint = xm.RateTracker(), module("utils.checkpoint").checkpoint
    for x in module("utils.utils").SampleGenerator(data(1), 2):
        optimizer.zero_grad()
        (x,) = xm.send_cpu_data_to_device(x, "xla")
        scaler.scale(loss := checkpoint(model, x).square().mean()).backward()
        assert "stablehlo.tanh" in xm.get_stablehlo([loss])
        xm.reduce_gradients(optimizer)
        scaler.step(optimizer)
        scaler.update()
        tracker.add(len(x))
    xm.wait_device_ops()
    close(model.state_dict(), eager.state_dict())
    assert tracker.global_rate() > 0 and met.executed_fallback_ops() == []
    assert "ExecuteTime" in met.metric_names() and "ExecuteTime" in met.short_metrics_report()


def meshes_of_several_shapes_share_a_step():
    import torch_xla
    import torch_xla.distributed.spmd as xs
    import torch_xla.runtime as xr

    xr.use_spmd()
    ids = np.arange(xr.global_runtime_device_count())
    square, row = xs.Mesh(ids, (2, 2), ("x", "y")), xs.Mesh(ids, (4, 1))
    a, b = torch.randn(8, 4), torch.randn(4, 6)
    left = xs.mark_sharding(a.to("xla"), row, (0, 1))
    right = xs.mark_sharding(b.to("xla"), square, ("y", None))
    uneven = xs.mark_sharding(b.to("xla"), square, (None, ("x", "y")))
    assert left.sharding_spec == "{devices=[4,1]0,1,2,3}"
    assert right.sharding_spec == "{devices=[2,1,2]0,2,1,3 last_tile_dim_replicate}"
    assert [x.data.shape for x in uneven.local_shards] == [(4, 3)] * 4
    close(right.local_shards[1].data, b[2:])
    close(left.global_tensor @ (right + uneven), a @ (b + b))
    assert isinstance(left, xs.XLAShardedTensor) and not isinstance(a, xs.XLAShardedTensor)
    assert torch_xla._XLAC._get_xla_sharding_spec(xs.clear_sharding(left)) == "{replicated}"
    for spec in (("x",), ("x", "x"), ("z", None), (2, None)):
        with pytest.raises(ValueError, match=r"spec|no axis"):
            xs.mark_sharding(left, square, spec)
    with pytest.raises(ValueError, match="each of the 4 devices"):
        xs.Mesh([0, 1], (2,))
    assert xr.world_size() == 1


def dtensors_api_marks_shardings():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    x = distribute_tensor(torch.ones(2, 8), init_device_mesh("xla", (4,)), [Shard(1)])
    assert x.sharding_spec == "{devices=[1,4]0,1,2,3}"


def fsdp_on_a_mesh_trains_and_resumes():
    import torch_xla.distributed.parallel_loader as pl
    import torch_xla.distributed.spmd as xs
    from torch_xla.distributed.fsdp import checkpoint_module
    from torch_xla.distributed.fsdp.wrap import transformer_auto_wrap_policy
    from torch_xla.experimental.distributed_checkpoint import CheckpointManager
    from torch_xla.experimental.spmd_fully_sharded_data_parallel import (
        SpmdFullyShardedDataParallel as FSDP,
    )

    xs.set_global_mesh(mesh := xs.Mesh(range(4), (4, 1), ("fsdp", "model")))
    policy = functools.partial(transformer_auto_wrap_policy, transformer_layer_cls={nn.Linear})
    model = FSDP(
        network(),
        auto_wrap_policy=policy,
        auto_wrapper_callable=lambda layer, **options: FSDP(checkpoint_module(layer), **options),
    )
    loader = pl.MpDeviceLoader(data(3), "xla", input_sharding=xs.ShardingSpec(mesh, ("fsdp", None)))
    assert next(iter(loader)).sharding_spec == model[0].weight.sharding_spec != ""
    close(train(model, "xla", batches=loader), train(network(), "cpu"))
    assert "_orig_module.0._orig_module.weight" in model.state_dict()

    with tempfile.TemporaryDirectory() as folder:
        manager, state = CheckpointManager(folder, 2, max_to_keep=2), {"model": model.state_dict()}
        expected = model[0].weight.detach().cpu()
        assert [manager.save_async(step, state) for step in range(5)] == [True, False] * 2 + [True]
        F.relu(model[0].weight.data, inplace=True)
        assert manager.all_steps() == [2, 4]
        manager.restore(4, state)
    close(model[0].weight.cpu(), expected)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        report(name, globals()[name])
