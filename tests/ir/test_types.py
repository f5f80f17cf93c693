"""A layout says of a tensor what PyTorch does."""

import itertools
import random

import pytest
import torch

from lazytpu.ir.types import Layout, TensorType, contiguous_strides, strides_in_order


def test_a_type_has_a_size_and_a_name():
    type_ = TensorType((2, 3), torch.bfloat16)
    assert (type_.numel, type_.nbytes, str(type_)) == (6, 12, "bf16[2, 3]")


@pytest.mark.parametrize("shape", [(), (4,), (2, 0, 3), (2, 1, 3)])
def test_contiguous_strides_are_pytorchs(shape):
    expected = torch.empty(shape).stride()
    assert contiguous_strides(shape) == strides_in_order(shape, range(len(shape))) == expected


def test_equal_layouts_are_one_object():
    x = torch.empty(2, 3, dtype=torch.complex64)
    assert Layout.of(x) is Layout.contiguous([2, 3], x.dtype)
    assert len({Layout.of(y) for y in (x, x.conj(), x.t(), x.t().contiguous())}) == 4


def test_attributes_follow_from_the_addresses():
    draw = random.Random(0)
    for _ in range(500):
        shape = [draw.randint(1, 3) for _ in range(draw.randint(0, 3))]
        strides = [draw.choice([0, 1, 2, 3, 4, 6]) for _ in shape]
        layout = Layout.get(shape, strides, torch.float32)
        steps = [[i * stride for i in range(n)] for n, stride in zip(shape, strides, strict=True)]
        addresses = sorted(map(sum, itertools.product(*steps)))
        assert layout.extent == addresses[-1] + 1
        assert layout.dense == (addresses == list(range(len(addresses))))
        assert layout.expanded == any(x[1:2] == [0] for x in steps)
        assert [strides[dim] for dim in layout.order] == sorted(strides, reverse=True)
        assert layout.packed().plain and layout.packed().shape == layout.shape


def test_packing_keeps_the_order_of_dimensions():
    x = torch.empty(4, 5, 6).permute(2, 0, 1)[::2]
    assert Layout.of(x).packed() is Layout.of(x.clone())


def test_an_empty_layout_takes_no_memory():
    assert Layout.get((3, 0), (7, 2), torch.int8).extent == 0


def test_an_unknown_dtype_is_refused():
    with pytest.raises(NotImplementedError, match="complex32"):
        Layout.contiguous((1,), torch.complex32)
