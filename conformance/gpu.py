"""Gives OpInfo's programs to XLA's GPU compiler. It needs the `cuda` extra, and no GPU.

The samples of an entry are lowered for the GPU as one program. Only what a sample reads on the host
is run, and no value is checked.
"""

import argparse
import contextlib
import fnmatch
import functools
import gc
import os
import random
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo

from conformance import entries, workers
from conformance.modes import MODES, STANDARD
from lazytpu.execute import programs
from lazytpu.execute.one_device import OneDevice
from lazytpu.inspection.target_report import target_of
from lazytpu.runtime import cross_compiler, gpu_compiler
from lazytpu.tape.step import Step
from lazytpu.tape.tape import Tape, state

_SECONDS_PER_ENTRY = 900


def _results(name: str, modes: Sequence[str], count: int) -> Iterator[Any]:
    """Of the samples that the device takes. The other sweep reports those that it does not."""
    entry = entries.everything()[name]
    count = 1 if isinstance(entry, UnaryUfuncInfo | BinaryUfuncInfo) else count
    for label in modes:
        if not (mode := MODES[label]).applies_to(entry):
            continue
        samples = mode.samples(entry, mode.dtype)
        random.Random(label).shuffle(samples)
        samples.sort(key=lambda x: any(y.numel() < 2 for y in entries.tensors_in(x.input)))
        for sample in samples[:count]:
            with contextlib.suppress(Exception):
                result = mode.run(entry, entries.copy_to("lazytpu", entry, sample))
                yield [x.clone() for x in entries.tensors_in(result)]  # a view is no program


def _check(options: argparse.Namespace, name: str) -> tuple[int, int, list[str]]:
    """The numbers of samples and of programs, and the refusals."""
    target, run = target_of(options.gpu), OneDevice.run
    digests, refusals = set[str](), list[str]()

    def compile_step(step: Step) -> None:
        if not step.out_spec.outputs:
            return
        try:
            code = programs.build(step.recording, step.out_spec, target).artifact.code
            if code.digest not in digests:
                digests.add(code.digest)
                cross_compiler.compile_code(code, options.gpu)
        except Exception as error:
            refusals.append(" ".join(str(error.__cause__ or error).split())[:400])

    def compile_and_run(executor: OneDevice, step: Step, *rest: Any, **named: Any) -> Any:
        compile_step(step)
        return run(executor, step, *rest, **named)

    with warnings.catch_warnings(), mock.patch.object(OneDevice, "run", compile_and_run):
        warnings.simplefilter("ignore")
        held = list(_results(name, options.modes, options.samples))
    compile_step(state.tape.take(with_shardings=False))
    state.tape = Tape()
    return len(held), len(digests), refusals


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m conformance.gpu", description=__doc__)
    add, standard = parser.add_argument, [mode for mode in STANDARD if mode in MODES]
    add("--only", nargs="+", metavar="PATTERN", default=["*"], help="entries")
    add("--modes", nargs="+", metavar="MODE", choices=MODES, default=standard)
    add("--samples", type=int, default=entries.MOST_SAMPLES, help="the most in each mode")
    add("--gpu", choices=["h100", "a100"], default="h100")
    add("--jobs", type=int, default=1, help="worker processes")
    options = parser.parse_args()
    if not gpu_compiler.installed():
        parser.error("the GPU compiler is not installed: pip install '.[cuda]'")
    for pattern in options.only:
        if not fnmatch.filter(entries.checked(), pattern):
            parser.error(f"no entry matches {pattern!r}")
    return options


def main() -> int:
    os.environ.update(LAZYTPU_PLATFORM="cpu", JAX_PLATFORMS="cpu")
    options = _options()
    names = [n for n in entries.checked() if any(fnmatch.fnmatch(n, p) for p in options.only)]
    check = functools.partial(_check, options)
    samples = compiled = accepted = failures = 0
    gc.freeze()
    for name, outcome in workers.run(check, names, options.jobs, _SECONDS_PER_ENTRY):
        is_lost = isinstance(outcome, workers.Lost)
        taken, made, refusals = (0, 0, [outcome.reason]) if is_lost else outcome
        samples, compiled = samples + taken, compiled + made
        accepted, failures = accepted + bool(made and not refusals), failures + bool(refusals)
        print(f"FAIL {name}: {refusals[0]}" if refusals else f"{name}: {made}", flush=True)
    print(f"{accepted} of {accepted + failures} entries: {compiled} programs, {samples} samples")
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
