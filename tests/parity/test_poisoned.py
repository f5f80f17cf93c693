"""The parity programs with every size padded, and NaN and extreme integers in the padding."""

import pytest

import lazytpu
from lazytpu.execute import programs
from tests.parity.test_programs import PROGRAMS
from tests.support import DEVICE, assert_same


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_gives_eager_answer(name, nothing_compiled_yet, monkeypatch, request):
    if name == "long_chain_without_a_barrier" and not request.config.getoption("optimized"):
        pytest.skip("XLA's quick code generator overflows its stack on it; pass --optimized")
    monkeypatch.setenv("_LAZYTPU_SELF_CHECK", "programs,padding")
    try:
        assert_same(PROGRAMS[name](DEVICE, lazytpu.mark_step), PROGRAMS[name]("cpu", lambda: None))
    finally:
        programs.forget()  # lest a later test run a poisoned one
