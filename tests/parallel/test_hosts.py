"""Two processes on loopback, with two devices each."""

import json
import socket
import subprocess
import sys

import pytest
import torch

import lazytpu
from lazytpu.errors import LazyTPUError
from lazytpu.parallel import fully_shard, join_hosts, load_checkpoint, shard_batch
from tests import forked
from tests.parallel import host_script
from tests.support import ROOT, assert_same, child_environment

TIMEOUT = 30


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_host(rank, port, folder):
    """As torchrun would, but with nobody to end the survivor for us."""
    settings = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    code = "import sys; from tests.parallel import host_script; host_script.main(*sys.argv[1:])"
    settings |= {"JAX_NUM_CPU_DEVICES": 2, "LAZYTPU_PLATFORM": "cpu"}
    return forked.Script(code, folder / "checkpoint", TIMEOUT, **settings)


def facts_in(output):
    lines = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return {name: fact for line in lines for name, fact in line.items()}


def train(state, steps, place=lambda x: x):
    losses = []
    for _ in range(steps):
        loss = host_script.backward(state, place(host_script.batch(state["step"])))
        host_script.update(state)
        losses.append(loss.item())
    return losses


def test_two_hosts_train_as_one_and_a_lost_host_is_an_error(tmp_path):
    port = free_port()
    hosts = [start_host(rank, port, tmp_path) for rank in range(2)]
    results = [host.finish() for host in hosts]
    seen = [facts_in(result.stdout) for result in results]
    codes, errors = zip(*((result.returncode, result.stderr) for result in results), strict=True)
    assert all("numbers" in facts for facts in seen), "\n".join(errors)

    expected = train(host_script.build(), host_script.STEPS + 2)
    assert seen[0]["losses"] == pytest.approx(expected[:-2], abs=1e-5)
    assert seen[0]["total"] == seen[0]["losses"][2]
    for rank, facts in enumerate(seen):
        assert " out of memory." in facts["no_room"] and facts["is_unchanged"]
        assert facts["groups"] == [[rank, 2], [rank, 2], [0, 1]]
        assert facts["shared"] == pytest.approx(host_script.batch(0).sum().item(), abs=1e-5)
        assert "both in data group 0, but gave different rows" in facts["rows"]
        assert torch.tensor(facts["gathered"]).equal(host_script.batch(host_script.STEPS))
        assert "other hosts hold parts" in facts["split"]
        assert "graphs differ" in facts["graphs"]
        assert "different values for one tensor of shape [4]" in facts["data"]
        assert "numbers or random states differ" in facts["numbers"]

    assert codes[1] == -9
    assert codes[0] != 0 and "survived" not in seen[0]
    assert "host 1 has died" in errors[0] or "detected fatal errors" in errors[0], errors[0]

    assert len(list((tmp_path / "checkpoint").glob("parts-*/*.distcp"))) == 2
    mesh, state = lazytpu.Mesh({"data": 2}), host_script.build()
    fully_shard(state["model"], mesh)
    load_checkpoint(state, tmp_path / "checkpoint")
    resumed = train(state, 2, lambda x: shard_batch(x, mesh))
    assert resumed == pytest.approx(expected[-2:], abs=1e-5)

    for name in ("ours", "theirs", "last"):
        fresh, unbroken = host_script.build(), host_script.build()
        saved = load_checkpoint({"model": fresh["model"]}, tmp_path / f"checkpoint-{name}")
        steps = saved.get("step", host_script.STEPS)
        assert (steps > host_script.STEPS) == (name == "last")
        for _ in range(steps):
            host_script.backward(unbroken, host_script.batch(unbroken["step"]))
            host_script.update(unbroken)
        assert_same(saved["model"].state_dict(), unbroken["model"].state_dict(), atol=1e-4, rtol=0)


def test_joining_outside_torchrun(monkeypatch):
    for name in ("WORLD_SIZE", "RANK"):
        monkeypatch.delenv(name, raising=False)
    assert join_hosts() == (0, 1)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(LazyTPUError, match="torchrun"):
        join_hosts()


LAST_WORDS = """
import torch, lazytpu
from lazytpu.parallel import join_hosts, shard_batch

rank, _ = join_hosts(60)
rows = shard_batch(torch.full((1,), rank + 1.0), lazytpu.Mesh({"data": 2}))
total = rows.sum()
if rank == 0:
    print("total", total.item())
    try:
        rows.mul_(2)
        lazytpu.mark_step()
    except RuntimeError as error:
        print(error)
"""


def test_under_torchrun_a_host_that_has_finished_helps_to_read_and_says_that_it_left(tmp_path):
    (tmp_path / "script.py").write_text(LAST_WORDS)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", tmp_path / "script.py"]
    settings = {"JAX_NUM_CPU_DEVICES": "1", "LAZYTPU_PLATFORM": "cpu", "PYTHONPATH": str(ROOT)}
    job = subprocess.run(
        command, env=child_environment(**settings), capture_output=True, text=True, timeout=600
    )
    assert job.returncode == 0, job.stderr
    assert "total 3.0" in job.stdout
    assert "host 1 ended its script" in job.stdout
