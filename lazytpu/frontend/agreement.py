"""Before hosts run a program together, checks that they mean the same one, on the same data.

Without this, different programs would wait on each other for ever, and different replicas would
give wrong numbers silently.
"""

import functools
import hashlib
import json
from collections.abc import Sequence

import numpy as np

from lazytpu.errors import LazyTPUError
from lazytpu.frontend.placed import Placed, checksum
from lazytpu.runtime import hosts

_PROGRAM, _NUMBERS = "program", "numbers"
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


def check(
    text: str, inputs: Sequence[Placed], numbers: Sequence[np.ndarray], reading: Sequence[int] = ()
) -> None:
    """`reading` has the values that this host is launching the program to read, if any."""
    claims = {_PROGRAM: _digest(text), _NUMBERS: [checksum(array) for array in numbers]}
    for position, held in enumerate(inputs):
        if not held.is_shared:
            held.claim, held.is_shared = ("", checksum(np.asarray(held.parts[0]))), True
        if held.claim is not None:
            claims[f"{list(held.shape)}/{position}/{held.claim[0]}"] = held.claim[1]

    messages = [json.loads(message) for message in hosts.exchange(json.dumps([claims, reading]))]
    wanted = next((values for _, values in messages if values), None)
    if wanted and len({theirs[_PROGRAM] for theirs, _ in messages}) > 1:
        raise LoneReadError(wanted)
    first: dict[str, tuple[int, object]] = {}
    for host, (theirs, _) in enumerate(messages):
        for name, claim in theirs.items():
            other, expected = first.setdefault(name, (host, claim))
            if claim != expected:
                raise HostsDisagreeError(
                    f"hosts {other} and {host} cannot run this step together: {_advice(name)}"
                )
    for held in inputs:
        held.claim = None


def graphs_differ() -> HostsDisagreeError:
    return HostsDisagreeError(f"the hosts cannot run this step together: {_ADVICE[_PROGRAM]}")


@functools.lru_cache(maxsize=32)
def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _advice(name: str) -> str:
    return _ADVICE.get(name) or (
        f"they hold different values for one tensor of shape {name.partition('/')[0]}. Build the "
        "model from the same seed on every host, and pass each host's own data through "
        "lazytpu.parallel.shard_batch()."
    )
