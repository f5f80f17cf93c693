"""The builder gives typed instructions, and no more of them than are needed."""

import numpy as np
import pytest
import torch

from lazytpu import hlo
from lazytpu.hlo.builder import Builder, broadcast_shapes
from lazytpu.ir import TensorType
from lazytpu.ir.numbers import GuardSet
from lazytpu.ir.sizes import SizeEnv


def fresh(b, *shape, dtype=torch.float32):
    return b.fresh(TensorType(shape, dtype))


def names(b):
    return [x.name.removeprefix("stablehlo.") for x in b.instructions]


@pytest.fixture
def b():
    return Builder()


def test_equal_instructions_are_merged(b):
    x = fresh(b, 3)
    assert (x + 1).id == (x + 1).id != (x + 2).id
    assert names(b).count("add") == 2


def test_the_zeros_of_either_sign_stay_apart(b):
    assert b.constant(0.0, torch.float32).id != b.constant(-0.0, torch.float32).id


def test_operators_broadcast_and_never_promote(b):
    x = fresh(b, 4, 1)
    assert (x < fresh(b, 3)).type == TensorType((4, 3), torch.bool)
    with pytest.raises(TypeError, match="different dtypes"):
        x + fresh(b, 4, 1, dtype=torch.float64)
    with pytest.raises(TypeError, match="do not broadcast"):
        x + fresh(b, 5, 3)
    with pytest.raises(TypeError, match="cannot branch"):
        bool(x)


@pytest.mark.parametrize("shapes", [[(), (2,)], [(1, 0), (3, 1)], [(5, 1, 1), (4, 1), (3,)]])
def test_shapes_broadcast_as_in_pytorch(shapes):
    assert broadcast_shapes(*shapes) == torch.broadcast_shapes(*shapes)


def test_moves_that_cancel_give_back_their_operand(b):
    x = fresh(b, 2, 3, 4)
    assert hlo.reshape(hlo.reshape(x, (24,)), x.shape) is x
    assert hlo.transpose(hlo.transpose(x, (1, 2, 0)), (2, 0, 1)) is x
    assert hlo.narrow(x, 1, 0, 3) is hlo.pad_dim(x, 0, 0, 0) is x
    assert names(b) == ["reshape", "transpose"]


def test_a_region_shares_values_only_if_it_captures(b):
    one = b.constant(1, torch.int32)
    closed, open_ = (b.region([], lambda: b.constant(1, torch.int32), x) for x in (False, True))
    assert (len(closed.instructions), open_.instructions, open_.results) == (1, [], (one.id,))
    inner = b.region([], lambda: b.constant(2, torch.int32), captures=True)
    assert b.constant(2, torch.int32).id not in inner.results


def test_numbers_travel_in_one_vector_for_each_dtype(b):
    guards, x = GuardSet({0: [0.5, 3]}), fresh(b, 2)
    rate, count = guards.slot(0, 0), guards.slot(0, 1)
    results = [x * rate + rate, x * (1 - rate), b.value(count, torch.int64)]
    module = b.module([x], results)
    vectors = [str(module.types[id_]) for id_ in module.main.arguments[1:]]
    assert vectors == ["f32[2]", "i64[1]"]
    packed = [pack.evaluate({0: [0.25, 8]}) for pack in b.packer.packs.values()]
    assert np.concatenate(packed).tolist() == [0.25, 0.75, 8]


def test_symbolic_shapes_are_formulas_that_hold_where_sizes_coincide():
    env, b = SizeEnv(samples=2), Builder(any_size=True)
    length = env.symbol((9, 14))
    x = fresh(b, length, 32) + fresh(b, 32)
    rows = hlo.narrow(hlo.concatenate([x, x], 0), 0, 1, 2 * length, 2)
    y = hlo.matmul(hlo.pad_dim(rows, 0, 1, length % 2), hlo.transpose(x, (1, 0)))
    evaluate = env.compile(y.shape)
    assert [evaluate([n]) for n in (5, 32, 100)] == [(7, 5), (33, 32), (101, 100)]
