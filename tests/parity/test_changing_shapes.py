import pytest

import lazytpu
from tests.parity import changing_shapes
from tests.support import DEVICE, assert_same, public_functions

pytestmark = pytest.mark.usefixtures("nothing_compiled_yet", "tpu_lint")
LOOPS = public_functions(changing_shapes)


@pytest.mark.filterwarnings("error::lazytpu.errors.PerformanceWarning")
@pytest.mark.parametrize("name", LOOPS)
def test_loop_matches_cpu_within_its_compiles(name):
    on_cpu, on_device = LOOPS[name]("cpu"), LOOPS[name](DEVICE)
    lazytpu.mark_step()
    lazytpu.reset_metrics()
    for i in range(changing_shapes.STEPS):
        result = on_device(i)
        lazytpu.mark_step()
        assert_same(result, on_cpu(i), rtol=1e-4, atol=1e-5)
    metrics = lazytpu.metrics()
    programs = round(metrics.executions / changing_shapes.STEPS)
    assert metrics.compiles <= changing_shapes.COMPILES_PER_PROGRAM * programs
    assert metrics.fallbacks == {}
