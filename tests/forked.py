"""Runs Python source in a fork of a process that has imported torch, Dynamo and jax.

Those imports are nine tenths of a short script's time. A test of the order of imports, or of a
variable that they read, needs `support.run_script`.
"""

import multiprocessing
import subprocess
import tempfile
import textwrap
from pathlib import Path

from tests import forked_child
from tests.support import child_environment

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "jax"])


class Script:
    """It starts at once. A variable set to None is removed."""

    def __init__(self, code, *args, **environment):
        self._folder = tempfile.TemporaryDirectory()
        self._streams = [Path(self._folder.name, name) for name in ("out", "err")]
        given = textwrap.dedent(code), [*map(str, args)], child_environment(**environment)
        self._process = _context.Process(target=forked_child.main, args=(*given, *self._streams))
        self._process.start()

    def finish(self, timeout=600):
        """Waits for it, and kills it if it takes too long."""
        with self._folder:
            try:
                self._process.join(timeout)
            finally:
                self._process.kill()
                self._process.join()
            printed = [path.read_text() for path in self._streams]
        return subprocess.CompletedProcess("-c", self._process.exitcode, *printed)


def run_script(code, *args, **environment):
    return Script(code, *args, **environment).finish()


def output_of(code, *args, **environment):
    result = run_script(code, *args, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout
