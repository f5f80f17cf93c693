"""The command line."""

import argparse
import fnmatch
import os
import random
import sys

from conformance import entries, known, results, sweep, table
from conformance.modes import MODES, STANDARD, TPU
from lazytpu.runtime import tpu_compiler


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m conformance",
        description="Checks PyTorch's OpInfo entries against eager CPU. With no choice of entries "
        "or modes it checks them all and writes docs/ops.md.",
    )
    add = parser.add_argument
    add("--only", nargs="+", metavar="PATTERN", help="entries by name, such as add or 'linalg.*'")
    add("--skip", nargs="+", metavar="PATTERN", default=[], help="entries to leave out")
    add("--sample", type=int, metavar="N", help="a seeded choice of N entries")
    add("--fixed-sample", action="store_true", help="the entries that `make test` checks")
    add("--modes", help=f"some of {','.join([*MODES, TPU])}")
    add("--resume", action="store_true", help="keep the results of earlier runs")
    add("--retry", action="store_true", help="keep only those that were right with no fallback")
    add("--report", action="store_true", help="only write docs/ops.md, from the kept results")
    add("--jobs", type=int, default=1, help="worker processes")
    options = parser.parse_args()
    if options.modes:
        options.modes = options.modes.split(",")
    else:
        options.modes = [mode for mode in STANDARD if mode != TPU or tpu_compiler.installed()]
        if TPU not in options.modes:
            print("Without libtpu the mode tpu is skipped.")
    if unknown := set(options.modes) - {*MODES, TPU}:
        parser.error(f"no such mode: {', '.join(sorted(unknown))}")
    if TPU in options.modes and not tpu_compiler.installed():
        parser.error("the mode tpu needs libtpu: pip install 'jax[tpu]', or choose other --modes")
    names = entries.fixed_sample() if options.fixed_sample else list(entries.checked())
    for pattern in options.only or []:
        if not fnmatch.filter(names, pattern):
            parser.error(f"no entry matches {pattern!r}")
    names = [n for n in names if _matches(n, options.only or ["*"])]
    names = [n for n in names if not _matches(n, options.skip)]
    if options.sample is not None:
        names = random.Random(0).sample(names, min(options.sample, len(names)))
    options.names = names
    return options


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def main() -> int:
    # A second sweep then compiles only the programs that have changed.
    os.environ.setdefault("LAZYTPU_CACHE_DIR", str(results.FOLDER / "executables"))
    options, expected = _options(), known.failures()
    if options.report:
        table.write(results.load())
        return 0
    done = results.load() if options.resume or options.retry else {}
    if options.retry:
        done = {k: r for k, r in done.items() if not (r.failure or r.fallbacks or k[1] == TPU)}
    found = {}
    for key, result in sweep.run(sweep.checks(options.names, options.modes), done, options.jobs):
        found[key] = result
        if result.failure:
            label = "known" if key in expected else "FAIL"
            print(f"{label} {' '.join(key)}: {result.failure}", flush=True)
        elif result.fallbacks and options.only:
            print(f"fallback {' '.join(key)}: {' '.join(result.fallbacks)}", flush=True)
    for mode in options.modes:
        counted = [r for (_, m), r in found.items() if m == mode and r.counts]
        right = [result for result in counted if not result.failure]
        on_device = sum(not result.fallbacks for result in right)
        print(f"{mode}: {len(right)} of {len(counted)} right, {on_device} with no fallback")
        if mode != TPU and MODES[mode].poisons:
            padded = [result for result in right if result.padded and not result.fallbacks]
            whole = sum(not result.obstacles for result in padded)
            print(f"{mode}: {len(padded)} of those were padded, {whole} of them in every size")
    if options.names == list(entries.checked()) and set(table.RUN_MODES) <= set(options.modes):
        table.write(found)
    new, fixed = known.surprises(found, expected)
    for key in fixed:
        print(f"PASSES {' '.join(key)}: take it out of conformance/known_failures.toml")
    return 1 if new or fixed else 0


if __name__ == "__main__":
    sys.exit(main())
