"""The device's random state: a seed and a count of draws, both kept on the host.

Each random op takes the next key when it is recorded, and the key is an input of the program. So
the stream does not depend on where the barriers fall, and a new step is not a new program.
"""

import struct
import sys
from typing import Any

import torch

from lazytpu.ir import random_keys
from lazytpu.tape.listener import Event, tell

#: Why a function that does so cannot be replayed, and what to do about it.
SEEDING = "it sets or reads a seed or a random state", "Do that outside the function."
_STATE = struct.Struct("<QQ")


class Stream:
    def __init__(self, seed: int) -> None:
        self.manual_seed(seed)

    def manual_seed(self, seed: int) -> None:
        tell(Event.UNREPEATABLE, *SEEDING)
        self.seed, self.draws = int(seed) % 2**64, 0

    def initial_seed(self) -> int:
        tell(Event.UNREPEATABLE, *SEEDING)
        return self.seed

    def next_key(self) -> int:
        self.draws += 1
        return random_keys.key_at(self.seed, self.draws)

    def get_state(self) -> torch.Tensor:
        tell(Event.RANDOM_STATE, sys._getframe())
        packed = _STATE.pack(self.seed, self.draws)
        return torch.tensor(list(packed), dtype=torch.uint8, device="cpu")

    def set_state(self, state: torch.Tensor) -> None:
        tell(Event.RANDOM_STATE, sys._getframe())
        if state.dtype != torch.uint8 or state.shape != (_STATE.size,):
            raise RuntimeError(f"lazytpu's RNG state is a ByteTensor of {_STATE.size} elements")
        self.seed, self.draws = _STATE.unpack(bytes(state.tolist()))


stream = Stream(torch.initial_seed())


def next_key(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int]:
    """Two 32-bit words, from the call's own generator if it has one."""
    for generator in (kwargs.get("generator"), *args):
        if isinstance(generator, torch.Generator):
            tell(Event.DRAW, generator)
            high, low = torch.randint(2**32, (2,), generator=generator, device="cpu").tolist()
            return high, low
    tell(Event.DRAW, None)
    return divmod(stream.next_key(), 2**32)
