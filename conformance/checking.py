"""Checks one entry in one mode. All its samples are recorded and then run as one program."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.testing._internal.opinfo.core import OpInfo, SampleInput
from torch.utils import _pytree as pytree

import lazytpu
from conformance import ambiguity, comparing, distributions, entries, results
from conformance.comparing import MismatchError
from conformance.modes import COMPILED_FOR_TPU, MODES, Mode, error_type, gradients, strides
from conformance.results import Result
from lazytpu.diagnostics import journal
from lazytpu.execute import programs
from lazytpu.record import dispatch
from lazytpu.record.signatures import trials

DEVICE = "lazytpu"
Leaves = list[Any]


@dataclass
class _Case:
    sample: SampleInput
    expected: Leaves
    is_random: bool


class _SampleError(Exception):
    def __init__(self, case: _Case, cause: Exception) -> None:
        kind = "" if isinstance(cause, MismatchError) else f"{type(cause).__name__}: "
        reason = " ".join(str(cause).split())[:300]
        super().__init__(f"{kind}{reason} [{entries.describe(case.sample)}]")


def check(name: str, mode_name: str) -> Result:
    entry, mode = entries.everything()[name], MODES[mode_name]
    with (
        warnings.catch_warnings(),
        _launches() as launches,
        _probing(mode.probes_cpu),
        _poisoning() if mode.poisons else contextlib.nullcontext(),
    ):
        warnings.simplefilter("ignore")
        cases = _cases(entry, mode)
        result = Result(samples=len(cases))
        reset_device()
        try:
            outcomes = _on_device(entry, mode, cases)
            result.by_float64 = sum(
                _compare(entry, mode, *pair) for pair in zip(cases, outcomes, strict=True)
            )
            _compare_distributions(entry, mode, [case for case in cases if case.is_random])
        except _SampleError as error:
            result.failure = str(error)
    result.fallbacks = sorted(lazytpu.metrics().fallbacks)
    notes = [launch.note for launch in launches if launch.note]
    result.padded = sum(bool(note.values) for note in notes)
    result.obstacles = sorted({note.obstacle for note in notes if note.obstacle})
    if mode_name in COMPILED_FOR_TPU:
        texts = dict.fromkeys(launch.code.text for launch in launches if launch.code)
        result.programs = [results.save_program(text) for text in texts]
    return result


def reset_device() -> None:
    for _ in range(3):
        with contextlib.suppress(Exception):  # what an earlier entry left to fail
            lazytpu.mark_step(wait=True)
    lazytpu.reset_metrics()
    torch.manual_seed(1)


@contextlib.contextmanager
def _launches() -> Iterator[list[journal.Launch]]:
    launches: list[journal.Launch] = []
    launched = journal.launched

    def note(launch: journal.Launch) -> None:
        launches.append(launch)
        launched(launch)

    with mock.patch.object(journal, "launched", note):
        yield launches


@contextlib.contextmanager
def _poisoning() -> Iterator[None]:
    """A cached program would serve the same step in another mode, exact or poisoned."""
    programs.forget()
    with mock.patch.dict(os.environ, _LAZYTPU_SELF_CHECK="programs,padding"):
        yield
    programs.forget()


@contextlib.contextmanager
def _probing(enabled: bool) -> Iterator[None]:
    if enabled:
        yield
        return
    with mock.patch.object(trials, "SMALL_ELEMENTS", -1):
        _forget_signatures()
        yield
    _forget_signatures()


def _forget_signatures() -> None:
    for entry in dispatch._entries.values():
        entry.cache.clear()
        entry.older.clear()


def _run(entry: OpInfo, mode: Mode, sample: SampleInput, device: str, wide: bool = False) -> Leaves:
    """The results, and then the arguments as the call left them."""
    call = entries.copy_to(device, entry, sample, wide)
    returned = pytree.tree_leaves(mode.run(entry, call))
    if not (ambiguity.applies(entry) or entry.name in ("to", "cpu")):
        strays = [x.device for x in entries.tensors_in(returned) if x.device.type != device]
        if strays and any(x.device.type == device for x in call.tensors):
            raise MismatchError(f"a result is on {strays[0]}")
    # A view is cut out on the host when it is read. Its copy is made by the device.
    copies = [x.detach().clone() if torch.is_tensor(x) else x for x in returned]
    return copies if mode.run in (gradients, strides, error_type) else [*copies, *call.tensors]


def _cases(entry: OpInfo, mode: Mode) -> list[_Case]:
    """The samples for which eager CPU has an answer."""
    cases = []
    for sample in mode.samples(entry, mode.dtype):
        before = torch.get_rng_state()
        with contextlib.suppress(Exception):
            expected = _run(entry, mode, sample, "cpu")
            drew = not torch.equal(before, torch.get_rng_state())
            cases.append(_Case(sample, expected, drew and bool(entries.tensors_in(expected))))
    return cases


def _on_device(entry: OpInfo, mode: Mode, cases: list[_Case]) -> list[Leaves]:
    try:
        pending = [_run(entry, mode, case.sample, DEVICE) for case in cases]
        lazytpu.mark_step(wait=True)
        return pytree.tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), pending)
    except Exception as error:
        if len(cases) == 1:
            raise _SampleError(cases[0], error) from error
        together = _SampleError(cases[0], RuntimeError(f"only with the other samples: {error}"))
    pending = []
    reset_device()
    for half in (cases[: len(cases) // 2], cases[len(cases) // 2 :]):
        _on_device(entry, mode, half)
    raise together


def _compare(entry: OpInfo, mode: Mode, case: _Case, actual: Leaves) -> bool:
    """Says whether it took the float64 result to accept the sample."""
    try:
        comparing.check_types(actual, case.expected)
        if case.is_random or entries.leaves_memory_unset(entry):
            return False
        with contextlib.suppress(MismatchError):
            comparing.check_values(entry, actual, case.expected)
            return False
        exact = None
        with contextlib.suppress(Exception):
            exact = _run(entry, mode, case.sample, "cpu", wide=True)
        comparing.check_values(entry, actual, case.expected, exact)
        return True
    except MismatchError as error:
        raise _SampleError(case, error) from error


def _compare_distributions(entry: OpInfo, mode: Mode, cases: list[_Case]) -> None:
    if not cases:
        return
    draws = [_on_device(entry, mode, cases) for _ in range(distributions.DRAWS)]
    for index, case in enumerate(cases):
        actual = [entries.tensors_in(draw[index]) for draw in draws]
        expected = [entries.tensors_in(_run(entry, mode, case.sample, "cpu")) for _ in draws]
        for got, want in zip(zip(*actual, strict=True), zip(*expected, strict=True), strict=True):
            try:
                tolerances = comparing.tolerances(entry, want[0].dtype)
                distributions.check(torch.stack(got), torch.stack(want).detach(), *tolerances)
            except MismatchError as error:
                raise _SampleError(case, error) from error
