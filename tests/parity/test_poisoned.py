"""The parity programs with every size padded, and NaN and extreme integers in the padding."""

import pytest

import lazytpu
from tests.parity.test_programs import PROGRAMS
from tests.support import DEVICE, assert_same


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_gives_eager_answer(name, poisoning, request):
    if name == "long_chain_without_a_barrier" and not request.config.getoption("optimized"):
        pytest.skip("XLA's quick code generator overflows its stack on it; pass --optimized")
    actual, expected = (
        PROGRAMS[name](DEVICE, lazytpu.mark_step),
        PROGRAMS[name]("cpu", lambda: None),
    )
    if name == "grouped_product_does_not_copy_the_experts":
        del actual[-1], expected[-1]  # the padded experts are themselves larger than the experts
    assert_same(actual, expected)
