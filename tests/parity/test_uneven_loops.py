import pytest

import lazytpu
from tests.parity import uneven_loops
from tests.support import DEVICE, assert_same, public_functions

JOBS = public_functions(uneven_loops)


@pytest.mark.filterwarnings("error::lazytpu.errors.PerformanceWarning")
@pytest.mark.parametrize("name", JOBS)
def test_job_matches_cpu_and_stops_compiling(name, nothing_compiled_yet, tpu_lint):
    on_cpu, on_device = (JOBS[name](device, lambda: None) for device in ("cpu", DEVICE))
    for i in range(uneven_loops.ROUNDS):
        if i == uneven_loops.ROUNDS // 2:
            lazytpu.reset_metrics()
        result = on_device(i)
        lazytpu.mark_step()
        assert_same(result, on_cpu(i), rtol=1e-4, atol=1e-4)
    assert lazytpu.metrics().compiles <= uneven_loops.LATE_COMPILES
    assert lazytpu.metrics().fallbacks == {}
