"""Times the programs of `loop_programs.py` with a cold cache, each in a process of its own.

Usage: python -m benchmarks.loops [NAME ...]. Set LAZYTPU_COMPILE=whole to compare.
"""

import os
import random
import subprocess
import sys
import time
import warnings

import torch

import lazytpu
from benchmarks.loop_programs import PROGRAMS

LIMIT_SECONDS = 200


def parts(program, device):
    torch.manual_seed(0)
    random.seed(0)
    start, compiles = time.perf_counter(), lazytpu.metrics().compiles
    for name, result in program(device):
        result, seconds = result.cpu(), time.perf_counter() - start
        yield name, result, seconds, lazytpu.metrics().compiles - compiles
        start, compiles = time.perf_counter(), lazytpu.metrics().compiles


def measure(name):
    program = next(program for program in PROGRAMS if program.__name__ == name)
    list(parts(program, "cpu"))  # for its imports
    eager = list(parts(program, "cpu"))
    for ours, theirs in zip(parts(program, "lazytpu"), eager, strict=True):
        # By the mean, since an untrained sampler magnifies rounding in single pixels.
        error, scale = (
            x.double().abs().mean() for x in (ours[1].double() - theirs[1].double(), theirs[1])
        )
        assert error <= 1e-2 * scale, (error, scale)
        print(f"{name}, {ours[0]}: {ours[2]:.1f} s and {ours[3]} compiles; eager {theirs[2]:.2f} s")


def main(names):
    for name in names or [program.__name__ for program in PROGRAMS]:
        command = [sys.executable, "-u", "-m", "benchmarks.loops", "--here", name]
        try:
            subprocess.run(
                command, env=os.environ | {"LAZYTPU_CACHE_MB": "0"}, timeout=LIMIT_SECONDS
            )
        except subprocess.TimeoutExpired:
            print(f"{name}: not done after {LIMIT_SECONDS} s", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    measure(sys.argv[2]) if sys.argv[1:2] == ["--here"] else main(sys.argv[1:])
