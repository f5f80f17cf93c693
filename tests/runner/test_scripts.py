"""Scripts that were written for GPUs, under `python -m lazytpu run`."""

import json
import re
import socket
import subprocess
import sys
import textwrap

import pytest

from tests import forked, support
from tests.distributed import jobs
from tests.support import ROOT

EXAMPLES = ROOT / "examples/cuda"
#: As `python -m lazytpu run`, and then it prints the counters.
ON_DEVICE = """
import json, sys
from lazytpu import __main__ as command, metrics
sys.argv.insert(1, "run")
command.main()
print("metrics", json.dumps(vars(metrics())))
"""
ON_CPU = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(code, *args, ranks=1, hosts=1, **environment):
    """What each rank printed. They get the variables that torchrun would give them."""
    environment |= {"PYTHONPATH": ROOT, "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": 1}
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "JAX_NUM_CPU_DEVICES": 1}
    job |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks // hosts, "TORCHELASTIC_RUN_ID": "test"}
    seats = [(rank, *divmod(rank, ranks // hosts)) for rank in range(ranks)]
    places = [job | {"RANK": r, "GROUP_RANK": host, "LOCAL_RANK": own} for r, host, own in seats]
    places = places if ranks > 1 else [{}]
    started = [forked.Script(code, *args, **environment | place) for place in places]
    finished = [script.finish() for script in started]
    assert [x.returncode for x in finished] == [0] * ranks, "\n".join(x.stderr for x in finished)
    return [process.stdout for process in finished]


def losses(printed):
    return [float(number) for number in re.findall(r"loss (\d+\.\d+)", printed)]


def counters(printed):
    found = json.loads(printed.rpartition("metrics ")[2])
    assert found["fallbacks"] == {}
    return found


def assert_same_losses(found, expected, count):
    assert losses(found) == pytest.approx(losses(expected), abs=1e-3)
    assert len(losses(found)) == count


def test_cuda_means_this_device():
    script = ROOT / "tests/runner/cuda_checks.py"
    checks = re.findall(r"^def (\w+)\(\):", script.read_text(), re.MULTILINE)
    jobs.assert_passed(forked.run_script(ON_DEVICE, script, *checks, PYTHONPATH=ROOT), checks)


def check_gpt(*options, ranks):
    steps = 12
    command = EXAMPLES / "gpt.py", f"--steps={steps}", "--layers=1", *options
    found, expected = (launch(code, *command, ranks=ranks) for code in (ON_DEVICE, ON_CPU))
    assert_same_losses(found[0], expected[0], steps)
    assert found[0].count(" ms\n") == steps
    for rank, printed in enumerate(found):
        # DDP's own code reads the parameters' shapes, and later the order of its buckets.
        own_reads = counters(printed)["host_reads"] - (steps if rank == 0 else 0)
        assert own_reads == 0 or (ranks > 1 and not options and own_reads < steps - 3)
        assert counters(printed)["executions"] <= 2 * steps


def test_gpt_alone():
    check_gpt(ranks=1)


@pytest.mark.parametrize("options", [[], ["--fsdp"]], ids=["ddp", "fsdp"])
def test_gpt_on_two_processes(options):
    check_gpt(*options, ranks=2)


def test_a_classifier_with_mixed_precision_resumes_exactly(tmp_path):
    def run(name, epochs):
        return launch(ON_DEVICE, EXAMPLES / "classifier.py", tmp_path / name, f"--epochs={epochs}")

    cache = {"LAZYTPU_CACHE_MB": "64", "LAZYTPU_CACHE_DIR": str(tmp_path)}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in cache.items():
            patch.setenv(name, value)
        (whole,), (first,), (resumed,) = run("whole", 2), run("parts", 1), run("parts", 2)
    assert losses(whole) == losses(first) + losses(resumed) and counters(whole)
    assert losses(whole)[1] < losses(whole)[0] / 2 and "accuracy 1.00" in resumed


def test_a_gan():
    (found,), (expected,) = (launch(code, EXAMPLES / "gan.py", 5) for code in (ON_DEVICE, ON_CPU))
    assert_same_losses(found, expected, 10)
    assert counters(found)["executions"] == 10


SCRIPT = """
import sys, torch, neighbour
from torch.utils.data import DataLoader

def work(rank, port):
    torch.cuda.set_device(rank)
    torch.distributed.init_process_group("nccl", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    torch.distributed.all_reduce(x := torch.ones(1).cuda(rank))
    if rank == 0:
        print("spawned", torch.distributed.get_backend(), x.item())

if __name__ == "__main__":
    print(sys.argv[2:], sys.modules["__main__"].work is work, __file__ == sys.argv[0])
    torch.multiprocessing.spawn(work, (sys.argv[1],), nprocs=2)
    print([x.cuda().item() for x in DataLoader([1, 2], num_workers=1)])
    sys.exit(7)
"""


def test_the_script_keeps_its_process(tmp_path):
    (tmp_path / "neighbour.py").touch()
    (script := tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "lazytpu", "run", "--explain", script, str(free_port())]
    environment = support.child_environment(PYTHONPATH=ROOT, JAX_NUM_CPU_DEVICES=1)
    done = subprocess.run(
        [*command, "--explain", "-m"], env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 7, done.stderr
    for expected in ("['--explain', '-m'] True True\n", "spawned nccl 2.0\n", "[1, 2]\n"):
        assert expected in done.stdout
    assert "script.py:" in done.stdout.partition("[1, 2]\n")[2]


@pytest.mark.parametrize(
    ("line", "way_out"),
    [
        ("import xformers", "xformers needs a GPU.*scaled_dot_product_attention"),
        ("torch.Stream('cuda:99')", 'call into CUDA.*give it "lazytpu"'),  # no host has that GPU
    ],
)
def test_a_module_fails_with_its_own_traceback(line, way_out, tmp_path):
    (tmp_path / "trainer.py").write_text(f"import sys, torch\nprint(sys.argv)\n{line}\n")
    report = "sys.excepthook(type(error), error, error.__traceback__.tb_next)"  # as Python would
    code = f"try:{textwrap.indent(ON_DEVICE, ' ')}except Exception as error:\n {report}"
    done = forked.run_script(code, "-m", "trainer", "-x", PYTHONPATH=f"{tmp_path}:{ROOT}")
    assert done.stdout == f"['{tmp_path}/trainer.py', '-x']\n"
    assert re.findall(r'File "(.*)"', done.stderr) == [f"{tmp_path}/trainer.py"]
    assert re.search(way_out, done.stderr)


def test_frameworks_on_two_hosts(tmp_path):
    command = ROOT / "tests/runner/frameworks_script.py", tmp_path, "--steps=4"
    found, expected = (launch(code, *command, ranks=2, hosts=2) for code in (ON_DEVICE, ON_CPU))
    assert_same_losses(found[0], expected[0], 4 * 4)
    assert counters(found[1])["executions"] >= 4 * 4 and (tmp_path / "model.safetensors").exists()
