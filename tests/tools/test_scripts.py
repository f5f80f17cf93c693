"""The scripts behind `make`, run against a Python that only notes what it is asked."""

import os
import subprocess
import sys
import textwrap

import pytest

from lazytpu.patching import versions
from tests.support import ROOT


def executable(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("#!/usr/bin/env bash\n" + textwrap.dedent(script))
    path.chmod(0o755)
    return path


def run(*command, **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize(
    "machine, status", [("Linux x86_64", 0), ("Linux x86_64", 1), ("Darwin arm64", 1)]
)
def test_installing_libtpu_is_silent_and_may_fail(machine, status, tmp_path):
    executable(tmp_path / "bin/uname", f"echo {machine}")
    python = executable(
        tmp_path / "bin/python",
        f"""
        [[ $1 == -c ]] && echo 0.10.2 && exit
        echo "asked: $*"
        echo "ERROR: no such package" >&2
        exit {status}
        """,
    )
    path = f"{python.parent}:{os.environ['PATH']}"
    done = run(ROOT / "scripts/install-libtpu", python, "--constraint", "pins.txt", PATH=path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    log = tmp_path / "install-libtpu.log"
    if machine.startswith("Linux"):
        assert "--constraint pins.txt jax[tpu]==0.10.2\nERROR" in log.read_text()
    else:
        assert not log.exists()


def test_skipped_tests_take_one_line(tmp_path):
    code = """
        import pytest

        @pytest.mark.skip(reason="no compiler")
        @pytest.mark.parametrize("case", range(3))
        def test_first(case): ...

        @pytest.mark.skip(reason="no compiler")
        def test_second(): ...

        @pytest.mark.skip(reason="too old")
        def test_third(): ...
    """
    (tmp_path / "test_it.py").write_text(textwrap.dedent(code))
    options = ["-q", "-c", "pyproject.toml", "-p", "tests.conftest", "-p", "no:cacheprovider"]
    done = run(
        sys.executable, "-m", "pytest", *options, tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"
    )
    _, line, total = done.stdout.splitlines()
    assert line == "Skipped: 4 tests (no compiler), 1 test (too old)."
    assert total.startswith("5 skipped")


@pytest.mark.parametrize("status", [0, 1])
def test_the_frameworks_set_asks_for_each_lower_bound(status, tmp_path):
    venv = tmp_path / ".venv-frameworks"
    executable(venv / "bin/pip", "")
    executable(
        venv / "bin/python",
        f"""
        [[ $1 == - ]] && exec "{sys.executable}" "$@"
        echo "$*"
        [[ $2 != pytest ]] || exit {status}
        """,
    )
    environment = dict(SETS="frameworks", VENVS=tmp_path, OLDEST_PYTHON="unused")
    done = run(ROOT / "scripts/test-versions", "-x", **environment)
    assert done.returncode == status, done.stderr
    asked = {line for line in (venv / "requirements.txt").read_text().split() if "==" in line}
    oldest = {
        f"{name}=={first}.*" for name, (first, _) in versions.TESTED.items() if name != "torch"
    }
    assert asked == oldest
    assert "-m pytest -o testpaths=tests/integrations" in done.stdout
