"""Code traced once on symbolic sizes gives, wherever its guards hold, what it gives on integers."""

import functools
import itertools
import math
import operator
import random

import pytest

from lazytpu.ir import sizes
from lazytpu.ir.sizes import DivergedError, SizeEnv


def traced(fn, *values):
    env = SizeEnv()
    return env.compile(fn(*(env.symbol((value,)) for value in values)))


def test_arithmetic_needs_no_guard():
    evaluate = traced(lambda a, b: [a * b + 1, (-a // 2, 7 % b), {"x": 1 / a}, abs(a - b)], 5, 9)
    assert evaluate([8, 3]) == [25, (-4, 1), {"x": 0.125}, 5]


def test_a_comparison_serves_the_sizes_that_answer_alike():
    evaluate = traced(lambda a, b: max(a, b) if a % 2 else 0, 5, 9)
    assert [evaluate(pair) for pair in ([7, 20], [7, 6], [8, 20])] == [20, None, None]


@pytest.mark.parametrize(
    "use", [int, float, math.sqrt, range, lambda n: [0] * n, lambda n: n.bit_length(), "%d".__mod__]
)
def test_what_needs_the_value_pins_it(use):
    evaluate = traced(lambda n: [use(n)], 5)
    assert (evaluate([5]), evaluate([6])) == ([use(5)], None)


def test_a_size_passes_for_an_int_but_cannot_be_a_key():
    size = SizeEnv().symbol((5,))
    assert isinstance(size, int) and isinstance(size / 2, float)
    with pytest.raises(TypeError, match="unhashable"):
        _ = size in {3, 4}


def test_a_lifted_function_runs_again_with_the_sizes_that_it_holds():
    evaluate = traced(lambda a, b: sizes.lift(lambda n: list(range(n, b)), a), 5, 9)
    assert evaluate([1, 4]) == [1, 2, 3]


def test_a_formula_that_raises_is_a_failed_guard():
    assert traced(lambda a, b: a // (b - 3), 5, 9)([5, 3]) is None


def test_text_is_completed_for_later_sizes():
    env = SizeEnv()
    size = env.symbol((5,))
    message = f"index {{}} is not in {(size + 1, 3)}"
    assert env.completed(message, [8]) == "index {} is not in (9, 3)"


def test_a_guard_names_the_samples_that_fail_it():
    size = SizeEnv(samples=3).symbol((6, 9, 4))
    assert size > 3
    with pytest.raises(DivergedError) as caught:
        bool(size % 2)
    assert caught.value.agrees == [True, False, True]


def test_only_a_short_cut_that_is_taken_leaves_a_guard():
    env = SizeEnv(samples=2)
    a, b, double = env.symbol((6, 9)), env.symbol((6, 7)), env.symbol((12, 18))
    assert sizes.same((2 * a, 3), (double, 3))
    assert not any(sizes.same(*pair) for pair in [(a, b), (a, 6), ((a,), (a, 1))])
    evaluate = env.compile(True)
    assert (evaluate([6, 6, 12]), evaluate([6, 6, 13])) == (True, None)


def test_random_programs_agree_with_integers():
    choices = [operator.add, operator.sub, operator.mul, min, max, operator.lt, operator.eq]
    choices += [lambda a, b: a // (b or 1), lambda a, b: a % b if b > 0 else -a]

    def program(seed, *values):
        draw, values = random.Random(seed), [*values, 0, 1, 2]
        for _ in range(6):
            values.append(draw.choice(choices)(*draw.sample(values, 2)))
        return values

    served = 0
    for seed in range(100):
        evaluate = traced(functools.partial(program, seed), 5, 9)
        assert evaluate([5, 9]) == program(seed, 5, 9)
        for pair in itertools.product(range(-1, 12, 2), range(0, 12, 3)):
            assert evaluate(pair) in (None, program(seed, *pair))
            served += evaluate(pair) is not None
    assert served > 1000
