"""The keys of a random stream: SplitMix64's sequence, in which each key tells those after it.

So a body that draws many times needs only the first key, and draws what its ops would one by one.
"""

from typing import Any

_MASK = 2**64 - 1
_STEP = 0x9E3779B97F4A7C15
_FACTORS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_INVERSES = [pow(factor, -1, 2**64) for factor in _FACTORS]


def _mix(x: Any) -> Any:
    """A bijection that spreads each bit over all 64."""
    x = (x ^ x >> 30) * _FACTORS[0] & _MASK
    x = (x ^ x >> 27) * _FACTORS[1] & _MASK
    return x ^ x >> 31


def _unmix(x: Any) -> Any:
    x = (x ^ x >> 31 ^ x >> 62) * _INVERSES[1] & _MASK
    x = (x ^ x >> 27 ^ x >> 54) * _INVERSES[0] & _MASK
    return x ^ x >> 30 ^ x >> 60


def key_at(seed: int, draw: int) -> int:
    return _mix(_mix(seed) + draw * _STEP & _MASK)


def later_word(high: Any, low: Any, draws: int, which: int) -> Any:
    """One of the two words of the key that comes `draws` after this. They are ints or uint64."""
    key = _mix(_unmix(high << 32 | low) + (draws * _STEP & _MASK) & _MASK)
    return (key >> 32, key & 2**32 - 1)[which]
