"""The passes that every program goes through on its way to XLA."""

import torch

from lazytpu import settings
from lazytpu.ir.instructions import FENCE, Module
from lazytpu.passes import attention, ieee, levels, printer, products, scalars, verifier
from lazytpu.runtime.code import Code


def to_code(module: Module) -> Code:
    module = levels.round_products(module)
    module = scalars.keep_out_of_kernels(ieee.keep_float_semantics(module))
    kernel_flops = 0
    if kernels := attention.kernels_in(module):
        kernel_flops = products.flops_of_kernels(module)
        module = attention.call_kernels(module)
    if settings.checks_itself("programs"):
        verifier.verify(module)
    dots = (x for x in module.walk() if x.name == "stablehlo.dot_general")
    return Code(
        printer.to_text(module),
        module.mesh,
        len(module.main.arguments),
        any(module.types[x.operands[0]].dtype == torch.bfloat16 for x in dots),
        tuple(products.flops_by_passes(module).items()),
        any(x.name == FENCE for x in module.walk()),
        kernels=kernels,
        kernel_flops=kernel_flops,
    )
