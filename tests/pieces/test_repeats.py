from hypothesis import given, settings
from hypothesis import strategies as st

from lazytpu.pieces import repeats

letters = st.text("abc", max_size=12)


@settings(derandomize=True, max_examples=200)
@given(st.text("ab", max_size=40))
def test_each_repeat_is_true_and_cannot_be_longer(text):
    for start, stop, period in repeats.find(text):
        assert stop - start >= 2 * period
        assert text[start : stop - period] == text[start + period : stop]
        assert start == 0 or text[start - 1] != text[start - 1 + period]
        assert stop == len(text) or text[stop] != text[stop - period]


@settings(derandomize=True, max_examples=200)
@given(letters, letters, st.integers(4, 9), letters)
def test_a_loop_is_found_whatever_repeats_inside_its_turn(before, inside, turns, after):
    turn = "x" + inside
    found = repeats.find(before + turn * turns + after)
    assert any(x.period == len(turn) and x.count >= turns for x in found)
