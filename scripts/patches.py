"""Writes the tables of docs/patches.md, or checks that each patch's test fails without it."""

import argparse
import multiprocessing
import os
import re
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs/patches.md"
_TABLE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_PATIENCE_SECONDS = 600


def all_rows() -> list[Any]:
    """It imports every module that declares one, and so all the frameworks."""
    for name in ("keras", "lightning", "transformers"):
        import_module(f"lazytpu.integrations.{name}")
    for name in ("parallel", "distributed.group", "runner.sizing"):
        import_module(f"lazytpu.{name}")
    import_module("lazytpu.lowering.registry").rules()
    rows = import_module("lazytpu.patching.table").rows.values()
    return sorted(rows, key=lambda row: (row.when.value, row.module))


def _line(row: Any) -> str:
    ways = dict.fromkeys(change.undone_by or "nothing" for change in row.changes)
    source = row.module.replace(".", "/") + ".py"
    file, _, test = row.test.partition("::")
    links = f"[{Path(source).name}](../{source}), [{test}](../tests/{file})"
    why = row.why + ". *Dispensable*" * any(change.is_dispensable for change in row.changes)
    return f"| {row.what} | {why} | {', '.join(ways).capitalize()} | {links} |\n"


def _releases(rows: list[Any]) -> str:
    lines = ["| Target | From release | Before release |\n| --- | --- | --- |\n"]
    for change in (change for row in rows for change in row.changes):
        if change.added_in or change.removed_in:
            target = change.target.replace(":", ".")
            lines.append(f"| `{target}` | {change.added_in} | {change.removed_in} |\n")
    return "".join(lines)


def current_page() -> str:
    """The page, with its prose as it is and its tables made anew."""
    rows = all_rows()

    def table(marked: re.Match[str]) -> str:
        if marked[2] == "RELEASES":
            return f"{marked[1]}\n{_releases(rows)}\n{marked[3]}"
        lines = [_line(row) for row in rows if row.when.name == marked[2]]
        head = "| What | Why | Undone by | Code and test |\n| --- | --- | --- | --- |\n"
        return f"{marked[1]}\n{head}{''.join(lines)}\n{marked[3]}"

    return _TABLE.sub(table, PAGE.read_text(encoding="utf-8"))


def _list_rows() -> list[tuple[str, str]]:
    return [(row.what, row.test) for row in all_rows()]


def _run_tests(tests: list[str], without: str) -> None:
    os.environ["_LAZYTPU_WITHOUT_PATCH"] = without
    if without:  # its failure is expected
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    paths = [str(ROOT / "tests" / test) for test in dict.fromkeys(tests)]
    sys.exit(import_module("pytest").main(["-q", *["-x"] * bool(without), *paths]))


def _status(context: Any, tests: list[str], without: str = "") -> int:
    process = context.Process(target=_run_tests, args=(tests, without))
    process.start()
    process.join(_PATIENCE_SECONDS)
    process.kill()
    process.join()
    return process.exitcode


def check(pattern: str) -> bool:
    """Each run is forked from one process that has imported torch, and not lazytpu."""
    os.environ.setdefault("LAZYTPU_PLATFORM", "cpu")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])
    with context.Pool(1) as pool:
        rows = [row for row in pool.apply(_list_rows) if re.search(pattern, " ".join(row))]
    if not rows or _status(context, [test for _, test in rows]):
        print("The tests must pass with their patches." if rows else "No patch matches.")
        return False
    idle = 0
    for what, test in rows:
        passes = _status(context, [test], without=what) == 0
        print("PASSES without" if passes else "fails without", what, flush=True)
        idle += passes
    print(f"{len(rows) - idle} of {len(rows)} tests fail without their patch.")
    return not idle


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.patches", description=__doc__)
    parser.add_argument(
        "--check", nargs="?", const="", metavar="REGEX", help="picks patches by name or test"
    )
    pattern = parser.parse_args().check
    if pattern is None:
        PAGE.write_text(current_page(), encoding="utf-8")
    elif not check(pattern):
        sys.exit(1)


if __name__ == "__main__":
    main()
