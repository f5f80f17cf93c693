"""What a program may assume of its numbers."""

import math

import pytest

from lazytpu.ir.numbers import Assumptions, GuardSet, Number, apply, same_number


@pytest.fixture
def guards():
    return GuardSet({7: [0.5, 3]})


def test_arithmetic_is_done_again_on_each_step_and_assumes_nothing(guards):
    number = apply(max, 1 - guards.slot(7, 0) * guards.slot(7, 1), -1.0)
    assert (number.peek(), number.evaluate({7: [0.25, 2]})) == (-0.5, 0.5)
    assert (number.slots, number.kind) == ({(7, 0), (7, 1)}, float)
    assert guards.assumptions == Assumptions()


def test_a_branch_holds_for_each_number_that_takes_it(guards):
    assert guards.slot(7, 0) > 0
    holds = [guards.assumptions.hold({7: [x, 9]}) for x in (2.0, 0.0, math.nan)]
    assert holds == [True, False, False]


def test_asking_for_the_value_pins_it(guards):
    assert int(guards.slot(7, 1)) == 3
    assert guards.assumptions.hold({7: [1.0, 3]}) and not guards.assumptions.hold({7: [0.5, 4]})


def test_a_specialized_number_is_built_in_until_it_has_changed(guards):
    assert guards.slot(7, 1).specialize().equals_constant(3)
    changed = guards.assumptions.moved({7: [0.1, 4]})
    assert changed == [(7, 1)]
    later = GuardSet({7: [0.1, 4]}, Assumptions(frozenset(changed)))
    assert not later.slot(7, 1).specialize().is_constant
    assert later.assumptions.hold({7: [0.1, 5]})


def test_constants_fold():
    assert (Number.of(2) * 3 - 1).equals_constant(5)


def test_division_by_zero_gives_what_a_tensor_would():
    quotients = [(Number.of(a) / b).peek() for a, b in [(1, 0.0), (1, -0.0), (0, 0)]]
    assert repr(quotients) == "[inf, -inf, nan]"


def test_numbers_are_told_apart_by_sign_and_kind():
    assert same_number(math.nan, float("nan"))
    assert not same_number(0.0, -0.0) and not same_number(1, 1.0)
