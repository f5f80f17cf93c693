"""What is registered after its op was first called serves the next call."""

import pytest
import torch

import lazytpu
from lazytpu import hlo
from lazytpu.lowering import registry
from lazytpu.lowering.registry import aten
from lazytpu.record import dispatch_table
from lazytpu.runtime import client
from tests.support import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore::lazytpu.errors.FallbackWarning")


@torch.library.custom_op("late::double", mutates_args=(), device_types="cpu")
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(torch.empty_like)
DOUBLE = torch.ops.late.double.default


@pytest.fixture(autouse=True)
def unregistered_afterwards():
    yield
    for table in (registry.rules(), registry.own_decompositions(), dispatch_table.handlers):
        table.pop(DOUBLE, None)
    registry.rules()[aten.tanh.default].by_platform.clear()
    dispatch_table.known.clear()


@pytest.mark.parametrize(
    "register, function",
    [
        (registry.rule, lambda b, x: x + x),
        (registry.decomposition, lambda x: x + x),
        (dispatch_table.handler, lambda x: x + x),
    ],
    ids=["rule", "decomposition", "handler"],
)
def test_an_op_that_fell_back_moves_to_the_device(register, function):
    x = torch.ones(2).to(DEVICE)
    assert double(x).tolist() == [2, 2] and lazytpu.metrics().fallbacks
    register(DOUBLE)(function)
    lazytpu.reset_metrics()
    assert double(x).tolist() == [2, 2] and not lazytpu.metrics().fallbacks


def test_an_override_reaches_compiled_steps_and_the_other_forms_of_its_op():
    def forms():
        x = torch.zeros(2).to(DEVICE)
        return [y.tolist() for y in (x.tanh(), torch._foreach_tanh([x])[0], x.tanh_())]

    assert forms() == [[0, 0]] * 3
    registry.override(client.get().platform, aten.tanh.default)(lambda b, x: hlo.cos(x))
    assert forms() == [[1, 1]] * 3
