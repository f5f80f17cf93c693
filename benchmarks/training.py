"""Times a training step on each runtime, and writes the tables of docs/performance.md.

Each runtime has a process of its own, with cold caches. They take turns, and the best round counts.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from benchmarks import report
from benchmarks.runtimes import RUNTIMES

ROOT = Path(__file__).parent.parent
STEPS_PER_ROUND = {"mlp": 60, "gpt": 5, "cnn": 15, "deep": 40}
LOSS_TOLERANCE = 1e-3


def environment(runtime, scratch):
    variables = os.environ | {
        "LAZYTPU_CACHE_DIR": scratch,
        "TORCHINDUCTOR_CACHE_DIR": scratch,
        "TPU_SKIP_MDS_QUERY": "1",
    }
    variables.setdefault("LAZYTPU_PLATFORM", "cpu")
    variables.setdefault("JAX_PLATFORMS", variables["LAZYTPU_PLATFORM"])
    if runtime == "PyTorch/XLA":
        libraries = [sysconfig.get_config_var("LIBDIR"), os.environ.get("LD_LIBRARY_PATH")]
        variables |= {"PJRT_DEVICE": "CPU", "LD_LIBRARY_PATH": ":".join(filter(None, libraries))}
    return variables


def answer(worker):
    line = worker.stdout.readline()
    if not line:
        raise SystemExit(f"{' '.join(map(str, worker.args))} failed")
    return json.loads(line)


def measure(name, runtimes, rounds, xla_python):
    with contextlib.ExitStack() as stack:
        workers, results = {}, {}
        for runtime in runtimes:
            python = xla_python if runtime == "PyTorch/XLA" else sys.executable
            worker = subprocess.Popen(
                [python, "-m", "benchmarks.worker", runtime, name],
                cwd=ROOT,
                env=environment(runtime, stack.enter_context(tempfile.TemporaryDirectory())),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            workers[runtime] = stack.enter_context(worker)
            results[runtime] = answer(worker) | {"ms": float("inf")}
        for _ in range(rounds):
            for runtime, worker in workers.items():
                print(STEPS_PER_ROUND[name], file=worker.stdin, flush=True)
                latest = answer(worker)
                results[runtime] |= latest | {"ms": min(latest["ms"], results[runtime]["ms"])}
    expected = results[runtimes[0]]["losses"]
    for runtime, result in results.items():
        if not all(
            abs(a - b) < LOSS_TOLERANCE for a, b in zip(result["losses"], expected, strict=True)
        ):
            raise SystemExit(f"{name} on {runtime}: losses {result['losses']}, not {expected}")
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=STEPS_PER_ROUND)
    parser.add_argument("--runtimes", nargs="+", choices=RUNTIMES)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--xla-python", default=ROOT / ".venv-xla/bin/python", type=Path)
    options = parser.parse_args()
    runtimes = options.runtimes or list(RUNTIMES)
    if "PyTorch/XLA" in runtimes and not options.xla_python.exists():
        print("Leaving out PyTorch/XLA; `make bench-xla` installs it.")
        runtimes.remove("PyTorch/XLA")

    results = {}
    for name in options.workloads or STEPS_PER_ROUND:
        print(f"Timing {name}", flush=True)
        results[name] = measure(name, runtimes, options.rounds, options.xla_python)
    print(report.tables(results))
    if not (options.workloads or options.runtimes):
        report.write(results, ROOT / "docs")


if __name__ == "__main__":
    main()
