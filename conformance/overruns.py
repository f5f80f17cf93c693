"""Looks for trials that corrupt the heap or leak a warning: `python -m conformance.overruns`.

Each entry is recorded with its gradients, under glibc's checking allocator, which aborts when it
frees a block that was overrun. Trials happen while recording, so nothing is compiled or run.
"""

import argparse
import contextlib
import fnmatch
import gc
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch.testing._internal.opinfo.core import OpInfo, SampleInput
from torch.utils import _pytree as pytree

from conformance import entries, workers
from lazytpu.errors import FallbackWarning, LazyTPUError
from lazytpu.execute import barrier
from lazytpu.execute.compile_only import CompileOnly
from lazytpu.lowering.target import Target
from lazytpu.record.signatures import trials

_CHECKING_ALLOCATOR = {"LD_PRELOAD": "libc_malloc_debug.so.0", "MALLOC_CHECK_": "3"}
_SECONDS_PER_ENTRY = 1800
_MOST_ELEMENTS = 2**22
#: Each sample is also tried with up to this many of its sizes changed, one at a time.
_SIZES_CHANGED = 3


class _RecordOnly(CompileOnly):
    target = Target("cpu", "cpu")
    device_count = 1

    def compile(self, *_: Any) -> NoReturn:
        raise LazyTPUError("nothing runs in this sweep")

    run = compile  # type: ignore[assignment]


def variants(sample: SampleInput) -> Iterator[SampleInput]:
    """The sample, and the like with sizes of 0, of 1, and so large that it needs a miniature."""
    yield sample
    tensors = entries.tensors_in(sample.input, sample.args, sample.kwargs)
    sizes = sorted({size for x in tensors for size in x.shape if size > 1})
    if not sizes:
        return
    chosen = random.Random(0).sample(sizes, min(len(sizes), _SIZES_CHANGED))
    largest = max(tensors, key=torch.numel)
    growth = trials.SMALL_ELEMENTS // max(largest.numel(), 1) + 2
    each = int(growth ** (1 / max(sum(size > 1 for size in largest.shape), 1))) + 1
    tables = [dict.fromkeys(sizes, 1), dict.fromkeys(largest.shape[-2:], 1)]
    tables += [{size: size * each for size in sizes}]
    tables += [{size: new} for size in chosen for new in (0, 1)]
    tables += [
        {size: size * (growth if largest.shape.count(size) < 2 else each)} for size in chosen
    ]
    for table in tables:
        shapes = [torch.Size(table.get(size, size) for size in x.shape) for x in tensors]
        if sum(shape.numel() for shape in shapes) <= _MOST_ELEMENTS:
            yield _resized(sample, table, with_integers=False)
            yield _resized(sample, table, with_integers=True)


def _resized(sample: SampleInput, table: dict[int, int], with_integers: bool) -> SampleInput:
    """The values are dropped, as a trial sees none."""

    def resize(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            shape = [table.get(size, size) for size in leaf.shape]
            return (
                torch.zeros((), dtype=leaf.dtype).expand(shape).requires_grad_(leaf.requires_grad)
            )
        return table.get(leaf, leaf) if with_integers and type(leaf) is int else leaf

    first, args, kwargs = pytree.tree_map(resize, (sample.input, sample.args, dict(sample.kwargs)))
    return SampleInput(first, args=args, kwargs=kwargs)


def _call(entry: OpInfo, sample: SampleInput, device: str) -> set[str]:
    """The warnings of the call and of its backward pass. Many variants are invalid, and raise."""

    def leaf(x: torch.Tensor) -> torch.Tensor:
        return x.detach().to(device, copy=True).requires_grad_(x.requires_grad)

    given = (sample.input, *sample.args), dict(sample.kwargs)
    with warnings.catch_warnings(record=True) as caught, contextlib.suppress(Exception):
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", FallbackWarning)
        args, kwargs = pytree.tree_map_only(torch.Tensor, leaf, given)
        if "device" in kwargs or entry.is_factory_function:
            kwargs["device"] = device
        outputs = [x for x in entries.tensors_in(entry.op(*args, **kwargs)) if x.requires_grad]
        torch.autograd.backward(outputs, [torch.ones_like(x) for x in outputs])
    return {str(warning.message).partition(" (Triggered")[0] for warning in caught}


def _samples(entry: OpInfo) -> list[SampleInput]:
    supported = entry.supported_dtypes("cpu")
    dtype = torch.float32 if torch.float32 in supported else min(supported, key=str)
    learns = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    with warnings.catch_warnings(action="ignore"):
        found = [v for sample in entries.samples(entry, dtype, learns) for v in variants(sample)]
    return list({entries.describe(sample): sample for sample in found}.values())


def _record(entry: OpInfo, samples: Sequence[SampleInput]) -> list[str]:
    """The warnings that eager does not give."""
    leaks = []
    torch.set_warn_always(True)
    for sample in samples:
        executor = _RecordOnly("this sweep")
        with barrier.using(executor):
            heard = _call(entry, sample, "lazytpu")
            executor.close()
        if heard:
            heard -= _call(entry, sample, "cpu")
            leaks += [f"it warns {text!r} [{entries.describe(sample)}]" for text in heard]
    gc.collect()  # a block is checked when it is freed
    gc.freeze()  # or walking the cached signatures again would take most of the sweep's time
    return leaks


def _record_entry(name: str) -> tuple[int, list[str]]:
    entry = entries.everything()[name]
    samples = _samples(entry)
    return len(samples), _record(entry, samples)


def _isolate(name: str, lost: workers.Lost) -> tuple[int, list[str]]:
    """Finds the calls that killed a worker. One that kills eager alike is no fault of its trial."""
    entry = entries.everything()[name]
    samples = _samples(entry)

    def each(work: Callable[[int], Any], indices: Iterable[int]) -> dict[int, Any]:
        return dict(workers.run(work, indices, 1, _SECONDS_PER_ENTRY))

    ours = each(lambda index: _record(entry, [samples[index]]), range(len(samples)))
    fatal = [index for index, outcome in ours.items() if isinstance(outcome, workers.Lost)]
    eager = each(lambda index: _call(entry, samples[index], "cpu"), fatal)
    faults = [] if fatal else [lost.reason]
    for index, outcome in ours.items():
        if index not in fatal:
            faults += outcome
        elif outcome == eager[index]:
            print(f"eager dies too: {name} [{entries.describe(samples[index])}]", flush=True)
        else:
            faults.append(f"{outcome.reason} [{entries.describe(samples[index])}]")
    return len(samples), faults


def sweep(names: Sequence[str], jobs: int = 1) -> int:
    """Prints each entry that fails, and gives their number."""
    calls = failures = 0
    gc.freeze()
    for name, outcome in workers.run(_record_entry, names, jobs, _SECONDS_PER_ENTRY):
        count, faults = _isolate(name, outcome) if isinstance(outcome, workers.Lost) else outcome
        calls, failures = calls + count, failures + bool(faults)
        if faults:
            print(f"FAIL {name}: {faults[0]}", flush=True)
    print(f"{len(names) - failures} of {len(names)} entries are clean, in {calls} calls")
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance.overruns", description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="PATTERN", default=["*"], help="entries")
    parser.add_argument("--jobs", type=int, default=1, help="worker processes")
    options = parser.parse_args()
    if "MALLOC_CHECK_" not in os.environ:  # the allocator is chosen when a process starts
        os.execve(sys.executable, sys.orig_argv, os.environ | _CHECKING_ALLOCATOR)
    with open("/proc/self/maps") as maps:
        if "libc_malloc_debug" not in maps.read():
            parser.error("libc_malloc_debug.so.0, of glibc 2.34 or later, is not loaded")
    for pattern in options.only:
        if not fnmatch.filter(entries.checked(), pattern):
            parser.error(f"no entry matches {pattern!r}")
    names = [n for n in entries.checked() if any(fnmatch.fnmatch(n, p) for p in options.only)]
    return min(sweep(names, options.jobs), 1)


if __name__ == "__main__":
    sys.exit(main())
