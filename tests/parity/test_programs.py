import pytest

import lazytpu
from tests.parity import faults, programs, steady_loops
from tests.support import DEVICE, assert_same, public_functions

PROGRAMS = public_functions(programs) | public_functions(faults)
LOOPS = public_functions(steady_loops)
NOT_YET_FIXED = {
    "integer_threshold_that_becomes_a_float",
    "linearized_function_follows_its_tangent",
    "exported_module_uses_a_tensor_that_it_closes_over",
    "nan_times_a_false_mask_is_nan",
    "large_integer_variance_is_refused",
    "bad_number_after_a_good_one_is_refused",
    "out_tensors_of_another_dtype_are_refused",
    "indexed_writes_refuse_their_own_target_as_an_operand",
    "embedding_bag_rejects_indices_of_three_dimensions",
    "half_selected_against_a_large_fill",
    "bool_to_the_power_of_a_bool",
    "grown_tensor_keeps_its_spare_room_to_itself",
    "tensor_is_built_from_a_storage",
    "deterministic_mode_fills_empty_tensors",
    "forward_mode_tangent_crosses_devices_in_a_copy",
    "embeddings_with_sparse_gradients_train",
    "index_of_a_tensor_subclass",
    "large_results_have_the_strides_of_small_ones",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_gives_eager_answer(name, request):
    request.applymarker(pytest.mark.xfail(name in NOT_YET_FIXED, reason="a fault", strict=True))
    expected = PROGRAMS[name]("cpu", lambda: None)
    assert_same(PROGRAMS[name](DEVICE, lazytpu.mark_step), expected)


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
