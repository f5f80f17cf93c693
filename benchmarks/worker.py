"""Holds one runtime and one workload, and times a round of steps for each line that it reads."""

import json
import resource
import sys
import time

from benchmarks.runtimes import RUNTIMES
from benchmarks.workloads import build

WARM_UP_STEPS = 4
#: A step that lazytpu has cut into pieces is one program after this many.
STEPS_TO_PROMOTE = 130


def timed(step, wait, count):
    start = time.perf_counter()
    losses = [step() for _ in range(count)]
    wait(losses[-1])
    return time.perf_counter() - start, losses


def main(runtime, name):
    step, wait = RUNTIMES[runtime](name, *build(name))
    seconds, losses = timed(step, wait, WARM_UP_STEPS)
    if lazytpu := sys.modules.get("lazytpu"):
        is_cut = any(finding.kind == "cut step" for finding in lazytpu.explain().findings)
        timed(step, wait, STEPS_TO_PROMOTE if is_cut else 1)
    print(json.dumps({"warm_up": seconds, "losses": [float(x) for x in losses]}), flush=True)
    for line in sys.stdin:
        seconds, _ = timed(step, wait, int(line))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(json.dumps({"ms": 1000 * seconds / int(line), "peak_mb": peak}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
