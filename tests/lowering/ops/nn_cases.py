"""Compares many calls with eager CPU behind one barrier, since each compile costs far more."""

import torch
from torch.utils import _pytree as pytree

import lazytpu
from tests.support import assert_same, to_device


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_(dtype.is_floating_point)


def _with_gradients(fn, args):
    result = fn(*args)
    leaves = [x for x in pytree.tree_leaves(args) if getattr(x, "requires_grad", False)]
    outputs = [x for x in pytree.tree_leaves(result) if getattr(x, "requires_grad", False)]
    if not outputs:
        return result
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(x.shape, generator=generator).to(x.dtype).to(x.device) for x in outputs]
    return result, torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)


def assert_cases_match(cases, **tolerances):
    """Each case is a function and its arguments. Gradients count too, and nothing may fall back.

    Returns the program.
    """
    cases = list(cases)
    got = [_with_gradients(fn, to_device(args)) for fn, *args in cases]
    lazytpu.mark_step()
    graph = lazytpu.last_graph()
    wrong = []
    for number, ((fn, *args), actual) in enumerate(zip(cases, got, strict=True)):
        try:
            assert_same(actual, _with_gradients(fn, args), **tolerances)
        except AssertionError as error:
            shown = pytree.tree_map_only(torch.Tensor, lambda x: (x.dtype, *x.shape), args)
            wrong.append(f"case {number}, {fn} of {shown}: {error}")
    assert not wrong, "\n".join(wrong)
    assert not lazytpu.metrics().fallbacks
    return graph


def assert_float32_cases_match(cases, **tolerances):
    assert "f64>" not in assert_cases_match(cases, **tolerances).stablehlo()
