"""The command line."""

import argparse
import difflib
import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / "build" / "snapshots"
_OP = re.compile(r"\b(?:stablehlo|chlo|sdy)\.\w+")


def _git(*arguments: str) -> bytes:
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout


def _collect(source: Path, folder: Path) -> None:
    """Runs this tree's cases on the `lazytpu` in `source`."""
    settings = {"LAZYTPU_PLATFORM": "cpu", "LAZYTPU_CACHE_MB": "0", "PYTHONHASHSEED": "0"}
    settings["LAZYTPU_COMPILE"] = "whole"
    environment = os.environ | settings | {"PYTHONPATH": f"{source}{os.pathsep}{ROOT}"}
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "snapshots.collect", scratch]
        subprocess.run(command, cwd=source, env=environment, check=True)
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(scratch, folder)


def _of_revision(revision: str) -> Path:
    folder = FOLDER / _git("rev-parse", "--short", revision).decode().strip()
    if not folder.exists():
        with tempfile.TemporaryDirectory() as source:
            with tarfile.open(fileobj=io.BytesIO(_git("archive", revision, "lazytpu"))) as archive:
                archive.extractall(source, filter="data")
            _collect(Path(source), folder)
    return folder


def _lines(path: Path) -> list[str]:
    """Without the names of values, which one new line would all shift."""
    return re.sub(r"%\w+", "%", path.read_text()).splitlines() if path.exists() else []


def _renumbered(path: Path) -> list[str]:
    """Each module, with its values named in the order in which they appear."""

    def renumber(module: str) -> str:
        names: dict[str, str] = {}
        return re.sub(r"%\w+", lambda name: names.setdefault(name[0], f"%{len(names)}"), module)

    return list(map(renumber, path.read_text().split("module @"))) if path.exists() else []


def compare(old: Path, new: Path) -> int:
    """Prints which ops each case has gained and lost, and counts the cases that differ."""
    names = sorted({path.name for folder in (old, new) for path in folder.glob("*.mlir")})
    differing = [name for name in names if _renumbered(old / name) != _renumbered(new / name)]
    report = []
    for name in differing:
        before, after = _lines(old / name), _lines(new / name)
        ops = Counter(_OP.findall("\n".join(after)))
        ops.subtract(_OP.findall("\n".join(before)))
        changes = ", ".join(f"{count:+} {op}" for op, count in sorted(ops.items()) if count)
        print(f"{name}: {changes or 'the same ops, with other operands, attributes or names'}")
        report += difflib.unified_diff(
            before, after, f"old/{name}", f"new/{name}", n=0, lineterm=""
        )
    (FOLDER / "changes.diff").write_text("\n".join(report))
    print(f"{len(differing)} of {len(names)} cases differ. See {FOLDER / 'changes.diff'}")
    return len(differing)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m snapshots",
        description="Compares the working tree's StableHLO with a revision's, for the parity "
        "programs, the workloads and a sample of OpInfo.",
    )
    parser.add_argument("revision", nargs="?", default="HEAD", help="default: %(default)s")
    old = _of_revision(parser.parse_args().revision)
    _collect(ROOT, FOLDER / "working-tree")
    return 1 if compare(old, FOLDER / "working-tree") else 0


if __name__ == "__main__":
    sys.exit(main())
