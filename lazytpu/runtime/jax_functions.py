"""Turns a JAX function into StableHLO that a program can call. It starts no back end of JAX's."""

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lazytpu.errors import LazyTPUError
from lazytpu.runtime import buffers, client

Function = Callable[..., Any]
_WIDE = {"int64", "uint64", "float64", "complex128"}


@dataclass(frozen=True)
class Spec:
    shape: tuple[int, ...]
    dtype: str
    is_weak: bool = False
    """Whether it stands for a Python number, which takes the dtype of what it meets."""


@dataclass(frozen=True)
class Lowered:
    name: str
    """Of the function to call. It is a hash of the text."""
    text: str
    results: tuple[Spec, ...]
    tree: Any
    """How the results nest."""


def flatten(tree: Any) -> tuple[list[Any], Any]:
    import jax

    return jax.tree.flatten(tree)


def needs_x64(dtypes: Sequence[str]) -> bool:
    """JAX would narrow a 64-bit tensor without a word."""
    import jax

    return jax.config.jax_enable_x64 or not _WIDE.isdisjoint(dtypes)


@contextlib.contextmanager
def _settings(platform: str, x64: bool) -> Iterator[None]:
    """All are local to this thread, and put back."""
    from jax._src import config

    interpret = config.pallas_tpu_interpret_mode_context_manager
    before = interpret.swap_local(None if platform == "tpu" else True)
    try:
        # A TPU kernel holds its source lines, which must not reach the key of the disk cache.
        with config.enable_x64(x64), config.traceback_in_locations_limit(0):
            yield
    finally:
        interpret.set_local(before)


def lower(fn: Function, arguments: Sequence[Spec], platform: str, x64: bool) -> Lowered:
    """`fn` takes an array for each of `arguments`, and returns nested arrays."""
    import jax
    from jax._src import sharding_impls
    from jax._src.interpreters import mlir

    specs = [
        jax.ShapeDtypeStruct(x.shape, buffers.numpy_dtype(x.dtype), weak_type=x.is_weak)
        for x in arguments
    ]
    with _settings(platform, x64):
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*specs)
        if _calls_the_host(jaxpr):
            raise LazyTPUError(
                "call_jax() cannot run a function that calls back into Python, as jax.debug.print "
                "and jax.pure_callback do"
            )
        # Newer releases require the types of the results, which older ones do not take.
        taken = inspect.signature(mlir.lower_jaxpr_to_module).parameters
        lowering = mlir.lower_jaxpr_to_module(
            "call_jax",
            jaxpr,
            num_const_args=0,
            in_avals=jaxpr.in_avals,
            ordered_effects=[],
            platforms=[platform],
            backend=client.get().backend,  # or JAX would start its own
            axis_context=sharding_impls.ShardingContext(1),
            donated_args=[False] * len(specs),
            lowering_parameters=mlir.LoweringParameters(hoist_constants_as_args=False),
            **({"out_avals": jaxpr.out_avals} if "out_avals" in taken else {}),
        )
    results = tuple(Spec(tuple(x.shape), str(x.dtype)) for x in jaxpr.out_avals)
    return Lowered(*_as_functions(lowering.module), results, jax.tree.structure(shapes))


def _calls_the_host(jaxpr: Any) -> bool:
    from jax._src import core

    names = (equation.primitive.name for equation in jaxpr.eqns)
    if any(name.endswith("_callback") or name == "debug_print" for name in names):
        return True
    return any(map(_calls_the_host, core.subjaxprs(jaxpr)))


def _as_functions(module: Any) -> tuple[str, str]:
    """Private ones, with names that no other module has."""
    from jaxlib.mlir import ir

    def text() -> str:
        parts = (
            op.operation.get_asm(enable_debug_info=False, use_local_scope=True)
            for op in module.body
        )
        return "".join(part.rstrip() + "\n" for part in parts)

    prefix = "jax_" + hashlib.sha256(text().encode()).hexdigest()[:16]
    with module.context:
        for op in module.body:
            name = op.attributes["sym_name"].value
            for user in module.body:
                ir.SymbolTable.replace_all_symbol_uses(name, f"{prefix}_{name}", user)
            ir.SymbolTable.set_symbol_name(op, f"{prefix}_{name}")
            if op.operation.name == "func.func":
                ir.SymbolTable.set_visibility(op, "private")
    return f"{prefix}_main", text()


@functools.lru_cache(maxsize=256)
def pullback(
    fn: Function, count: int, learners: tuple[int, ...], outputs: tuple[int, ...]
) -> Function:
    """From `fn`'s `count` arguments and the gradients of some outputs, those of some arguments."""
    import jax

    def backward(*values: Any) -> list[Any]:
        def of_learners(*given: Any) -> list[Any]:
            arguments = dict(enumerate(values[:count])) | dict(zip(learners, given, strict=True))
            results = jax.tree.leaves(fn(*arguments.values()))
            return [results[position] for position in outputs]

        _, pull = jax.vjp(of_learners, *(values[position] for position in learners))
        # JAX's gradient of a complex number is the conjugate of PyTorch's.
        return [x.conj() for x in pull([x.conj() for x in values[count:]])]

    return backward


def flash_attention(q: Any, k: Any, v: Any, causal: bool, scale: str) -> Any:
    """JAX's Pallas kernel for a TPU. The scale is text, so that it stays a constant."""
    from jax.experimental.pallas.ops.tpu import flash_attention as kernel

    k, v = (x.repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    return kernel.flash_attention(q, k, v, causal=causal, sm_scale=float(scale))
