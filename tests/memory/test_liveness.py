import torch

from lazytpu.memory.liveness import Liveness
from lazytpu.tape.tape import state
from tests.support import DEVICE

SIZE = 4 * 16 * 16


def pending():
    step = state.tape.take(with_shardings=False)
    return Liveness(step.function(), step.out_spec.donors)


def test_a_value_lives_until_the_last_reader_of_a_view_of_it():
    x = torch.randn(16, 16).to(DEVICE)
    first = x @ x
    result = (x @ x.T @ x) @ first.T
    del first
    assert pending().peak == 3 * SIZE and result.shape == x.shape


def test_a_chain_of_elementwise_ops_takes_no_memory_before_its_reduction():
    x = torch.randn(16, 16).to(DEVICE)
    total = (x[:, None] - x).square().sum()
    assert pending().peak == total.nbytes


def test_an_update_in_place_takes_none():
    x = torch.randn(16, 16).to(DEVICE)
    x.add_(1)
    assert pending().peak == 0
