"""Every `_foreach_` op of aten, in place too."""

import pytest
import torch

from lazytpu.lowering.registry import aten, overloads
from tests.lowering.ops.nn_cases import assert_cases_match

NAMES = {
    name.removeprefix("aten::").partition(".")[0]
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("aten::_foreach_")
}
MAKERS = {
    "List[Tensor]": lambda: [torch.rand(3, 3) * 0.8 + 0.1, torch.rand(2, 2) * 0.8 + 0.1],
    "List[number]": lambda: [0.3, 2],
    "Tensor": lambda: torch.tensor(0.6),
    "number": lambda: 0.7,
}


def case(op):
    required = [a for a in op._schema.arguments if not a.has_default_value()]
    # These take one number for each tensor, in a tensor that must stay on the CPU.
    on_cpu = [torch.tensor([0.3, 2.0])] * ("addc" in op.name() and op.name().endswith("Tensor"))

    def call(*args):
        first = [x.clone() for x in args[0]] if op._schema.is_mutable else args[0]
        return str(op), op(first, *args[1:], *on_cpu) or first

    return call, *(MAKERS[str(a.type)]() for a in required[: len(required) - len(on_cpu)])


@pytest.mark.parametrize("in_place", [False, True])
def test_every_overload(in_place):
    packets = tuple(getattr(aten, name) for name in sorted(NAMES) if name.endswith("_") == in_place)
    assert_cases_match(map(case, overloads(packets)))
