"""The call of a function that JAX has lowered."""

from typing import Any

import torch

from lazytpu.hlo.value import Value
from lazytpu.ir.bodies import CALL_JAX
from lazytpu.ir.instructions import FOREIGN
from lazytpu.ir.numbers import Number
from lazytpu.lowering.context import Context
from lazytpu.lowering.registry import rule


@rule(CALL_JAX)
def call_jax(
    b: Context, operands: list[Value], floats: list[Number], function: Any, dtype: torch.dtype
) -> list[Value]:
    lowered = function.lowered_for(b.target.platform or function.platform)
    arguments = [*(b.value(number, dtype) for number in floats), *operands]
    return b.add(FOREIGN, arguments, b.results, callee=lowered.name, text=lowered.text)
