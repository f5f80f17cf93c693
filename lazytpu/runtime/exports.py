"""Wraps a program in the file format of `jax.export`."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax._src import core
from jax._src.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

from lazytpu.runtime import buffers, platforms
from lazytpu.runtime.code import Code
from lazytpu.runtime.jax_functions import Spec

#: In JAX's order, which sorts the keys of a dict.
leaves, mapped = jax.tree.leaves, jax.tree.map


def serialized(
    code: Code, weights: Sequence[np.ndarray], arguments: Any, results: Any, targets: Sequence[str]
) -> bytearray:
    """`arguments`, a tuple and a dict, and `results` are nested `Spec`s.

    `code` takes the arguments and then the weights.
    """

    def lower(context: Any, *operands: Any) -> Any:
        module, symbols = context.module_context.module, context.module_context.symbol_table
        name = mlir.merge_mlir_modules(module, "forward", ir.Module.parse(code.text), symbols)
        constants = [mlir.ir_constant(x, aval=core.ShapedArray(x.shape, x.dtype)) for x in weights]
        return func.CallOp(symbols[name], [*operands, *constants]).results

    def abstract(spec: Spec) -> Any:
        return core.ShapedArray(spec.shape, buffers.numpy_dtype(spec.dtype))

    def lazytpu_export(*args: Any, **kwargs: Any) -> Any:
        return tree.unflatten(forward.bind(*leaves((args, kwargs))))

    platforms.keep_libtpu_offline()
    with jax.enable_x64(True):
        (args, kwargs), returned = mapped(abstract, (arguments, results))
        types, tree = jax.tree.flatten(returned)
        forward = core.Primitive("lazytpu_forward")
        forward.multiple_results = True
        forward.def_abstract_eval(lambda *_: types)
        mlir.register_lowering(forward, lower, cacheable=False)
        try:
            return jax.export.export(jax.jit(lazytpu_export), platforms=targets)(
                *args, **kwargs
            ).serialize()
        finally:
            del mlir._lowerings[forward]  # it holds the weights
