"""What fills new memory: a number that the dtype cannot hold, and deterministic mode's marks."""

import pytest
import torch

from tests.support import DEVICE, assert_matches_cpu, assert_same


@pytest.mark.parametrize(("dtype", "fill"), [(torch.float16, -1e9), (torch.bfloat16, 1e39)])
def test_a_single_element_overflows_and_more_are_refused(dtype, fill):
    def program(x):
        assigned, filled = x.clone(), x.clone()
        assigned[1:], filled[0] = fill, fill
        assigned[x > 2] = -fill
        return assigned, filled, torch.where(x > 1, fill, x), x.new_full((1,), fill)

    x = torch.arange(4, dtype=dtype)
    assert_matches_cpu(program, x)
    for tensor in (x, x.to(DEVICE)):
        with pytest.raises(RuntimeError, match="overflow"):
            tensor.fill_(fill)


@pytest.mark.parametrize("dtype", [torch.float16, torch.complex64, torch.uint8, torch.bool])
def test_deterministic_mode_marks_new_memory(dtype):
    def program(x):
        options = {"dtype": dtype, "device": x.device}
        return [
            torch.empty_like(x.t()),
            torch.empty_strided((2, 2), (4, 1), **options),
            torch.empty_permuted((2, 3), (1, 0), **options),
            x.new_empty(3),
            x.new_empty_strided((2,), (2,)),
            x.clone().resize_(9),
        ]

    x = torch.ones(2, 3, dtype=dtype)
    torch.use_deterministic_algorithms(True)
    try:
        assert_same(program(x.to(DEVICE)), program(x))
    finally:
        torch.use_deterministic_algorithms(False)
