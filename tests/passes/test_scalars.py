"""What XLA makes of a program grows no faster than the program."""

import re

import torch

import lazytpu
from lazytpu.diagnostics import journal
from lazytpu.runtime import executables


def kernels_of(function, *tensors):
    """The text of each fusion, without its names. The results must be those of the CPU."""
    inputs = [x.to("lazytpu") for x in tensors]
    actual = function(*inputs)
    lazytpu.mark_step()
    code = journal.last_launch[-1].code
    torch.testing.assert_close([x.cpu() for x in actual], function(*tensors))
    executable, _ = executables.get(executables.key_of(code), code)
    text = re.sub(r"(%|param_)[\w.-]+|, metadata=.*", "", executable.hlo_modules()[0].to_string())
    return re.findall(r"^ \(.*?^}", text, re.MULTILINE | re.DOTALL)


def test_a_long_sum_of_scalars_is_not_compiled_again_for_each_user():
    def normalized(*tensors):
        total = sum(x.square().sum() for x in tensors)
        return [x * total for x in tensors]

    few, many = (
        sum(kernel.count("\n") for kernel in kernels_of(normalized, *torch.rand(count, 16, 16)))
        for count in (30, 90)
    )
    assert many < 3.5 * few


def test_kernels_that_differ_only_in_their_numbers_are_alike():
    def scaled(*tensors):
        return [x * (1.5 + i) for i, x in enumerate(tensors)]

    kernels = kernels_of(scaled, *torch.rand(40, 8))
    assert len(kernels) >= 40
    assert len(set(kernels)) < 4
