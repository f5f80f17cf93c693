"""A process fails if a check has failed, though nothing has read the result."""

import subprocess
import sys

import pytest

from tests.forked import Script
from tests.support import child_environment

START = """
import torch, lazytpu
table, index = torch.ones(2).to("lazytpu"), torch.tensor([5]).to("lazytpu")
"""


def test_the_status_is_1_and_no_handler_or_output_is_lost(tmp_path):
    """Under `run`, with the failing op still on the tape."""
    (tmp_path / "script.py").write_text(
        "import atexit, ctypes, torch\n"
        "log = open('log', 'w')\n"
        "log.write('buffered')\n"
        "ctypes.CDLL(None).printf(b'from C')\n"
        "weight = torch.ones(2, device='cuda')\n"
        "atexit.register(lambda: print(weight.tolist()))\n"
        "weight[torch.tensor([5], device='cuda')]\n"
    )
    command = [sys.executable, "-m", "lazytpu", "run", "script.py"]
    result = subprocess.run(
        command, cwd=tmp_path, env=child_environment(), capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 1
    assert "IndexError: index 5 is out of bounds" in result.stderr
    assert "script.py:7" in result.stderr
    assert "[1.0, 1.0]" in result.stdout
    assert "from C" in result.stdout
    assert (tmp_path / "log").read_text() == "buffered"


ENDINGS = {
    "launched": ("table[index]; lazytpu.mark_step()", 1, True),
    "caught": (
        "try:\n    for _ in range(3): table[index]; lazytpu.mark_step()\n    table.cpu()\n"
        "except IndexError: pass",
        0,
        False,
    ),
    "in a notebook": (
        "import builtins, multiprocessing as mp\n"
        "builtins.get_ipython, mp.parent_process = list, lambda: None\n"
        "from lazytpu.execute import in_flight; in_flight.look = list\n"
        "table[index]; lazytpu.mark_step()",
        0,
        True,
    ),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_the_status(name):
    """In a child of multiprocessing, which ends with `os._exit`."""
    code, status, is_printed = ENDINGS[name]
    result = Script(START + code).finish()
    assert (result.returncode, "IndexError" in result.stderr) == (status, is_printed)


def test_a_forked_worker_leaves_its_parents_pending_checks_alone():
    result = Script("""
        import multiprocessing, torch, lazytpu
        torch.ones(2, device="lazytpu")[torch.full((1,), 5, device="lazytpu")]
        worker = multiprocessing.get_context("fork").Process(target=list)
        worker.start()
        worker.join()
        print(worker.exitcode)
    """).finish()
    assert (result.stdout, result.stderr.count("IndexError"), result.returncode) == ("0\n", 1, 1)
