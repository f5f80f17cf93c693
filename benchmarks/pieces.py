"""What compiling in pieces gains and costs. Each measurement has a process and a cold cache."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

import torch
import torch.nn.functional as F

import lazytpu
from benchmarks import loop_programs, workloads
from lazytpu.runtime import executables, memory
from tests.parity import uneven_loops

DEVICE, ROUNDS = "lazytpu", 3
JOBS = [name for name, x in vars(uneven_loops).items() if callable(x) and name[0] != "_"]


def uneven_job(name, by_hand):
    """Processor seconds, compiles included."""
    start = time.process_time()
    one_round = getattr(uneven_loops, name)(DEVICE, lazytpu.mark_step if by_hand else lambda: None)
    for i in range(uneven_loops.ROUNDS):
        result = one_round(i)
        lazytpu.mark_step()
    result.cpu()
    return time.process_time() - start


def llama(layers, steps):
    """The seconds until the third loss, and the programs of the last step."""
    model = loop_programs.llama(layers).to(DEVICE)
    optimizer, start = torch.optim.AdamW(model.parameters()), time.perf_counter()
    for step in range(1, steps + 1):
        tokens, before = torch.randint(256, (2, 32)).to(DEVICE), lazytpu.metrics().executions
        (loss := model(tokens, labels=tokens).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        lazytpu.mark_step()
        if loss.item() and step == 3:
            third = time.perf_counter() - start
    return third, lazytpu.metrics().executions - before


def peak_bytes(layers, width, context):
    """The most that the device holds at a launch, with that program's temporaries and results."""
    peak, launch = 0, executables.launch

    def watched(executable, *rest):
        nonlocal peak
        peak = max(peak, memory.in_use_and_peak()[0] + sum(memory.Footprint.of(executable)))
        return launch(executable, *rest)

    executables.launch = watched
    model = workloads.GPT(256, width, 4, layers, context).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        tokens = torch.randint(256, (4, context)).to(DEVICE)
        F.cross_entropy(model(tokens), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        lazytpu.mark_step(wait=True)
    return peak


def apart(function, *args, mode="auto"):
    command = [
        sys.executable,
        "-m",
        __spec__.name,
        "--here",
        json.dumps([function.__name__, *args]),
    ]
    variables = os.environ | {"LAZYTPU_CACHE_MB": "0", "LAZYTPU_COMPILE": mode}
    return json.loads(subprocess.check_output(command, env=variables, stderr=subprocess.DEVNULL))


def uneven():
    """A job that never calls `turn` has no barriers to place by hand."""
    for name in JOBS:
        text = f"{name}: {(ours := apart(uneven_job, name, False)):.1f} s"
        if "turn" in getattr(uneven_loops, name).__code__.co_cellvars:
            text += (
                f", {ours / apart(uneven_job, name, True):.2f} of the time with barriers by hand"
            )
        print(text, flush=True)


def depth():
    pairs = [[apart(llama, layers, 3)[0] for layers in (48, 2)] for _ in range(ROUNDS)]
    deep, shallow = map(statistics.median, zip(*pairs, strict=True))
    print(f"Third loss: {deep:.1f} s with 48 layers, {shallow:.1f} s with 2 ({deep / shallow:.2f})")
    print(f"Programs in step 150 of 48 layers: {apart(llama, 48, 150)[1]}", flush=True)


def peaks():
    for name, sizes in {"activations": (12, 128, 256), "weights": (12, 512, 8)}.items():
        ours, theirs = (apart(peak_bytes, *sizes, mode=mode) for mode in ("auto", "whole"))
        print(
            f"Peak, mostly {name}: {ours / 2**20:.0f} MiB, {ours / theirs:.2f} of whole", flush=True
        )


if __name__ == "__main__":
    cases = {case.__name__: case for case in (uneven, depth, peaks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="case", help=", ".join(cases))
    parser.add_argument("--here", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        function, *arguments = json.loads(options.here)
        print(json.dumps(globals()[function](*arguments)))
    for case in () if options.here else options.cases or cases:
        cases[case]()
