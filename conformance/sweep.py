"""Runs many checks, and keeps their results."""

import time
from collections.abc import Iterator, Mapping, Sequence

from conformance import checking, entries, results, tpu, workers
from conformance.modes import COMPILED_FOR_TPU, MODES, TPU
from conformance.results import Key, Result

_SECONDS_PER_CHECK = 900

Job = tuple[Key, Sequence[str]]
"""A check and, for the TPU compiler, the programs."""


def checks(names: Sequence[str], modes: Sequence[str]) -> list[Key]:
    """The checks that apply, with the TPU compiler's last: it needs the others' programs."""
    database = entries.everything()
    runs = dict.fromkeys([*modes, *(COMPILED_FOR_TPU if TPU in modes else ())])
    keys = [(n, m) for n in names for m in runs if m != TPU and MODES[m].applies_to(database[n])]
    return keys + [(name, TPU) for name in names if TPU in modes]


def run(keys: Sequence[Key], done: Mapping[Key, Result], jobs: int) -> Iterator[tuple[Key, Result]]:
    """The result of each check. Those in `done` are not run again."""
    found = {key: done[key] for key in keys if key in done}
    yield from found.copy().items()
    for is_tpu in (False, True):
        todo = [
            (key, _programs(key[0], found) if is_tpu else ())
            for key in keys
            if (key[1] == TPU) == is_tpu and key not in found
        ]
        for (key, _), outcome in workers.run(_work, todo, jobs, _SECONDS_PER_CHECK):
            lost = isinstance(outcome, workers.Lost)
            found[key] = Result(failure=outcome.reason) if lost else outcome
            results.save(key, found[key])
            yield key, found[key]


def _programs(name: str, found: Mapping[Key, Result]) -> list[str]:
    runs = [found.get((name, mode), Result()) for mode in COMPILED_FOR_TPU]
    return [digest for result in runs for digest in result.programs]


def _work(job: Job) -> Result:
    (name, mode), programs = job
    start = time.process_time()
    if mode == TPU:
        result = Result(samples=len(programs), failure=tpu.refusal(programs))
    else:
        result = checking.check(name, mode)
    result.seconds = round(time.process_time() - start, 2)
    return result
