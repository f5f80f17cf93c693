"""Before hosts run a program together, checks that they mean the same one, on the same data.

Without this, different programs would wait on each other for ever, and different replicas would
give wrong numbers silently.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lazytpu.errors import LazyTPUError
from lazytpu.runtime import buffers, job
from lazytpu.tape.sharded import ShardedBuffer, checksum

_PROGRAM, _NUMBERS, _LEAVING = "program", "numbers", "leaving"
_ADVICE = {
    _PROGRAM: (
        "their graphs differ. Every host must run the same ops and keep the same tensors alive up "
        "to each barrier. To log on one host, read the value after lazytpu.mark_step()."
    ),
    _NUMBERS: (
        "their Python numbers or random states differ. Give every host the same learning rate and "
        "the same torch.manual_seed()."
    ),
}


class HostsDisagreeError(LazyTPUError):
    """Every host raises it at the same step."""


class LoneReadError(Exception):
    """One host is reading pending values, and the others are at a barrier further on."""

    def __init__(self, values: Sequence[int]) -> None:
        super().__init__("a host needs the others' help to read a value")
        self.values = tuple(values)


class RetryError(Exception):
    """The graphs differed, and some host has since run work that was its own."""


class Recourse(NamedTuple):
    """What a host can still do if the hosts' programs differ."""

    reading: Sequence[int] = ()
    """The values that it is launching the program to read."""
    run_own_work: Callable[[], bool] = lambda: False
    """Runs the pending work that needs no other host, as logging is, and says if there was any."""


NO_RECOURSE = Recourse()


def check(
    digest: str,
    inputs: Sequence[ShardedBuffer],
    numbers: Sequence[np.ndarray],
    recourse: Recourse = NO_RECOURSE,
) -> None:
    claims: dict[str, object] = {_PROGRAM: digest, _NUMBERS: list(map(checksum, numbers))}
    for position, held in enumerate(inputs):
        if not held.is_shared:
            held.claim, held.is_shared = ("", _checksum_on_device(held.parts[0])), True
        if held.claim is not None:
            claims[f"{list(held.shape)}/{position}/{held.claim[0]}"] = held.claim[1]

    _compare(claims, recourse)
    for held in inputs:
        held.claim = None


def check_all_leave() -> None:
    """Call it when this host's script has ended."""
    _compare({_PROGRAM: _LEAVING}, NO_RECOURSE)


def _compare(claims: dict[str, object], recourse: Recourse) -> None:
    assert job.current is not None
    messages = job.current.exchange([claims, recourse.reading])
    programs = [theirs[_PROGRAM] for theirs, _ in messages]
    if len(set(programs)) > 1:
        if any(job.current.exchange(recourse.run_own_work())):
            raise RetryError
        if wanted := next((values for _, values in messages if values), None):
            raise LoneReadError(wanted)
        if _LEAVING in programs:
            raise HostsDisagreeError(
                f"host {programs.index(_LEAVING)} ended its script before this step. It failed, "
                "or had fewer batches."
            )
    first: dict[str, tuple[int, object]] = {}
    for host, (theirs, _) in enumerate(messages):
        for name, claim in theirs.items():
            other, expected = first.setdefault(name, (host, claim))
            if claim != expected:
                raise HostsDisagreeError(
                    f"hosts {other} and {host} cannot run this step together: {_advice(name)}"
                )


def graphs_differ() -> HostsDisagreeError:
    return HostsDisagreeError(f"the hosts cannot run this step together: {_ADVICE[_PROGRAM]}")


def _checksum_on_device(part: buffers.Buffer) -> int:
    values = np.empty(part.shape, part.dtype)
    buffers.download(part, values)
    return checksum(values)


def _advice(name: str) -> str:
    if name in _ADVICE:
        return _ADVICE[name]
    shape, _, share = name.split("/")
    if share:
        return (
            f"they are both in {share}, but gave different rows for a batch of shape {shape}. Give "
            "the sampler the rank and size of lazytpu.parallel.data_group(mesh), and draw any "
            "random augmentation from a seed that the group shares."
        )
    return (
        f"they hold different values for one tensor of shape {shape}. Build the model from the "
        "same seed on every host, and pass each host's own data through "
        "lazytpu.parallel.shard_batch()."
    )
