"""Runs a script or a module as Python itself would."""

import builtins
import contextlib
import importlib.machinery
import os
import runpy
import sys
from collections.abc import Sequence
from types import ModuleType, TracebackType
from typing import Any

import lazytpu
from lazytpu import runner
from lazytpu.distributed import joining
from lazytpu.errors import LazyTPUError
from lazytpu.runner import cuda_only

_OWN_FILES = (os.path.dirname(lazytpu.__file__) + os.sep, "<frozen runpy>", runpy.__file__)


def run(
    target: str, arguments: Sequence[str], is_module: bool, explain: bool, topology: str | None
) -> None:
    """Whatever the script raises is left to Python, and so is the exit code."""
    sys.excepthook = _report
    runner.install()
    with contextlib.ExitStack() as stack:
        if explain:
            stack.callback(_explain, os.getpid())
        if topology:
            from lazytpu.runner import sizing

            stack.enter_context(sizing.first_steps(topology))
        else:
            joining.join_if_launched()
        main = sys.modules["__main__"] = ModuleType("__main__")
        main.__builtins__ = builtins  # type: ignore[attr-defined]
        sys.argv = [target, *arguments]
        try:
            if is_module:
                runpy._run_module_as_main(target)  # type: ignore[attr-defined]
            else:
                _run_path(target, main)
        except SystemExit as exit_:
            joining.note_exit(exit_.code)
            raise


def _run_path(target: str, main: ModuleType) -> None:
    path = os.path.abspath(target)
    if not sys.flags.safe_path:
        del sys.path[0]  # the working folder, which `python -m` put there
    if os.path.isdir(path):
        sys.path.insert(0, path)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    if not sys.flags.safe_path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _explain(process: int) -> None:
    """Once for the job: not in a forked child, and not on the other ranks."""
    if os.getpid() == process and os.environ.get("RANK", "0") == "0":
        print(lazytpu.explain())


def _report(kind: Any, error: BaseException, traceback: TracebackType | None) -> None:
    """Prints an uncaught error, without the runner's own frames."""
    while traceback and traceback.tb_frame.f_code.co_filename.startswith(_OWN_FILES):
        traceback = traceback.tb_next
    if traceback is None and isinstance(error, LazyTPUError):
        print(f"lazytpu: {error}", file=sys.stderr)
        return
    cuda_only.add_advice(error)
    sys.__excepthook__(kind, error.with_traceback(traceback), traceback)
