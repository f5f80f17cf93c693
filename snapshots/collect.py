"""Writes the StableHLO of each case to a folder.

It must work with any revision of lazytpu, so it uses the public API and jaxlib alone.
"""

import contextlib
import gc
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from jaxlib import xla_client

import lazytpu
from benchmarks import workloads
from conformance import entries
from tests.parity import programs, steady_loops
from tests.support import DEVICE, public_functions

ENTRIES, SAMPLES, LOOP_STEPS = 200, 4, 3
Case = Callable[[], list[str]]


def _compiled_by(run: Callable[[], Any]) -> list[str]:
    texts, compile_and_load = [], xla_client.Client.compile_and_load

    def note(client: Any, text: str, devices: Any, options: Any) -> Any:
        texts.append(text)
        options.executable_build_options.debug_options.xla_backend_optimization_level = 0
        return compile_and_load(client, text, devices, options)

    with mock.patch.object(xla_client.Client, "compile_and_load", note):
        run()
        lazytpu.mark_step(wait=True)
    return texts


def _loop(make: Callable[[str], Callable[[int], Any]]) -> None:
    one_step = make(DEVICE)
    for i in range(LOOP_STEPS):
        result = one_step(i)
        lazytpu.mark_step()
        del result


def _workload(name: str) -> list[str]:
    model, x, y = (part.to(DEVICE) for part in workloads.build(name))
    optimizer = torch.optim.AdamW(model.parameters())
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    return [lazytpu.graph().stablehlo()]


def _entry(name: str) -> list[str]:
    entry, texts = entries.everything()[name], []
    for sample in entries.samples(entry, torch.float32)[:SAMPLES]:
        call = entries.copy_to(DEVICE, entry, sample)
        with contextlib.suppress(RuntimeError):  # a sample that eager CPU refuses too
            results = entries.tensors_in(entry.op(*call.args, **call.kwargs))
            texts.append(lazytpu.graph(*(x for x in results if not x.is_cpu)).stablehlo())
    return texts


def _cases() -> Iterator[tuple[str, Case]]:
    for name, program in public_functions(programs).items():
        if name.startswith("threads_"):  # its programs depend on the threads' timing
            continue
        yield (
            f"program.{name}",
            lambda p=program: _compiled_by(lambda: p(DEVICE, lazytpu.mark_step)),
        )
    for name, make in public_functions(steady_loops).items():
        yield f"loop.{name}", lambda make=make: _compiled_by(lambda: _loop(make))
    for name in ("mlp", "gpt", "cnn", "deep"):
        yield f"workload.{name}", lambda name=name: _workload(name)
    names = [n for n, e in entries.checked().items() if torch.float32 in e.supported_dtypes("cpu")]
    for name in random.Random(0).sample(names, ENTRIES):
        yield f"op.{name}", lambda name=name: _entry(name)


def main(folder: Path) -> None:
    warnings.simplefilter("ignore")
    gc.disable()
    for name, case in _cases():
        torch.manual_seed(0)
        (folder / f"{name}.mlir").write_text("\n".join(case()))
        gc.collect(0)  # which tensors are alive at the next barrier is part of its program
        with contextlib.suppress(Exception):  # a bad value that the case left unread
            lazytpu.mark_step(wait=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
