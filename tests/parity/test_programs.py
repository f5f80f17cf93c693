import pytest

import lazytpu
from tests.parity import faults, missing_ops, programs, stale_replays, steady_loops, wrong_results
from tests.support import DEVICE, assert_same, public_functions

pytestmark = pytest.mark.usefixtures("relowering", "tpu_lint")
PROGRAMS = {
    name: program
    for module in (programs, faults, missing_ops, stale_replays, wrong_results)
    for name, program in public_functions(module).items()
}
LOOPS = public_functions(steady_loops)


@pytest.mark.optimized
@pytest.mark.parametrize("name", PROGRAMS)
def test_program_gives_eager_answer(name):
    expected = PROGRAMS[name]("cpu", lambda: None)
    assert_same(PROGRAMS[name](DEVICE, lazytpu.mark_step), expected)


@pytest.mark.optimized
@pytest.mark.parametrize("name", LOOPS)
def test_loop_matches_cpu_and_stops_compiling(name):
    on_cpu, on_device = LOOPS[name]("cpu"), LOOPS[name](DEVICE)
    for i in range(steady_loops.MAX_STEPS):
        if i == 12:
            lazytpu.reset_metrics()
        result = on_device(i)
        lazytpu.mark_step()
        if name in steady_loops.RANDOM:
            assert result.cpu().isfinite().all()
        else:
            assert_same(result, on_cpu(i), rtol=1e-4, atol=1e-5)
    assert lazytpu.metrics().compiles == 0
    assert lazytpu.metrics().fallbacks == {}
