import torch

import lazytpu
from tests.support import assert_same, to_device


def test_products_of_halves_in_float32():
    def products(x, bias, **dtype):
        return (
            torch.mm(x[0], x[1], **dtype),
            torch.bmm(x, x, **dtype),
            torch.addmm(bias, x[0], x[1], alpha=2, **dtype),
            torch.baddbmm(bias, x, x, beta=3, **dtype),
        )

    x, bias = torch.randn(2, 3, 3).bfloat16(), torch.randn(3, 3)
    actual = products(*to_device((x, bias)), out_dtype=torch.float32)
    assert_same(actual, products(x.float(), bias))
    assert not lazytpu.metrics().fallbacks
