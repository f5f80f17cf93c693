from hypothesis import given, settings
from hypothesis import strategies as st

from lazytpu.ir.random_keys import key_at, later_word


@settings(derandomize=True)
@given(st.integers(0, 2**64 - 1), st.integers(0, 2**40), st.integers(0, 10_000))
def test_a_key_tells_the_later_ones(seed, draw, later):
    key = divmod(key_at(seed, draw), 2**32)
    words = tuple(later_word(*key, later, which) for which in range(2))
    assert words == divmod(key_at(seed, draw + later), 2**32)
