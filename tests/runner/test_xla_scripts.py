"""Scripts that were written for PyTorch/XLA, under `python -m lazytpu run`."""

import importlib.util
import re

import torch
from torch import nn

from tests import forked
from tests.distributed import jobs
from tests.runner.test_scripts import ON_DEVICE, free_port, launch, losses
from tests.support import ROOT

EXAMPLE = ROOT / "examples/xla/classifier.py"
LOCAL = {"PYTHONPATH": ROOT, "GLOO_SOCKET_IFNAME": "lo"}


def checks_in(script, parameters=""):
    return re.findall(rf"^def (\w+_\w+)\({parameters}\):", script.read_text(), re.MULTILINE)


def test_there_is_no_torch_xla_outside_run():
    assert importlib.util.find_spec("torch_xla") is None


def test_xla_means_this_device():
    checks = checks_in(script := ROOT / "tests/runner/xla_checks.py")
    done = forked.run_script(ON_DEVICE, script, *checks, JAX_NUM_CPU_DEVICES=4, **LOCAL)
    jobs.assert_passed(done, checks)


def test_launched_processes(tmp_path):
    checks = checks_in(script := ROOT / "tests/runner/xla_rank_checks.py", "rank, folder")
    done = forked.run_script(ON_DEVICE, script, tmp_path, *checks, JAX_NUM_CPU_DEVICES=2, **LOCAL)
    jobs.assert_passed(done, [f"{name} {rank}" for name in checks for rank in (0, 1)])
    assert done.returncode == 0, done.stderr


def test_the_example_under_torchrun_has_eagers_losses(tmp_path):
    printed = launch(ON_DEVICE, EXAMPLE, "--steps=11", f"--save={tmp_path}/model", ranks=2)
    torch.manual_seed(0)
    model, expected = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 4)), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for x in torch.randn(11 * 64, 4, generator=torch.Generator().manual_seed(0)).split(64):
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(x), x.argmax(1))).backward()
        optimizer.step()
        expected.append(loss.item())
    torch.testing.assert_close(losses(printed[0]), expected[::10], atol=1e-3, rtol=0)
    torch.testing.assert_close(torch.load(tmp_path / "model"), model.state_dict())
    assert losses(printed[1]) == []


FAILS = """
import sys, torch_xla.distributed.xla_multiprocessing as xmp, torch_xla.core.xla_model as xm

def main(index):
    if index == 1:
        sys.exit(21)
    import time; time.sleep(600)

xmp.spawn(main, start_method="fork")
"""


def test_a_process_that_fails_ends_the_job_with_its_code(tmp_path):
    (script := tmp_path / "script.py").write_text(FAILS)
    assert forked.run_script(ON_DEVICE, script, JAX_NUM_CPU_DEVICES=2, **LOCAL).returncode == 21


ON_A_SLICE = """
import torch, torch_xla.core.xla_model as xm, torch_xla.runtime as xr
import torch_xla.distributed.parallel_loader as pl, torch_xla.distributed.spmd as xs

xr.use_spmd()
torch.distributed.init_process_group("gloo", init_method="xla://")
spec = xs.ShardingSpec(xs.get_1d_mesh("data"), ("data",), minibatch=True)
for x in pl.MpDeviceLoader([torch.full((2,), xr.process_index())], "xla", input_sharding=spec):
    print(len(x), x.sum().item(), xm.mesh_reduce("ranks", torch.distributed.get_rank(), list))
"""


def test_spmd_joins_the_hosts_of_a_slice(tmp_path):
    (script := tmp_path / "script.py").write_text(ON_A_SLICE)
    slice_ = {"TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.1", "MASTER_PORT": free_port(), **LOCAL}
    hosts = [
        forked.Script(ON_DEVICE, script, TPU_WORKER_ID=host, JAX_NUM_CPU_DEVICES=2, **slice_)
        for host in (0, 1)
    ]
    for done in [host.finish() for host in hosts]:
        assert "4 2 [0, 1]\n" in done.stdout and done.returncode == 0, done.stderr
