"""Turns a JAX function into StableHLO that a program can call. It starts no back end of JAX's."""

import contextlib
import hashlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax._src import config, core, sharding_impls
from jax._src.interpreters import mlir, partial_eval
from jax.extend.core import jaxpr_as_fun
from jaxlib.mlir import ir

from lazytpu.errors import LazyTPUError
from lazytpu.runtime import buffers, client

_WIDE = {"int64", "uint64", "float64", "complex128"}
flatten = jax.tree.flatten
#: JAX's settings that a trace depends on, such as the default precision.
settings = config.trace_context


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


def needs_x64(dtypes: Sequence[str]) -> bool:
    """Without `jax_enable_x64`, JAX silently narrows a 64-bit tensor."""
    return jax.config.jax_enable_x64 or not _WIDE.isdisjoint(dtypes)


@contextlib.contextmanager
def _configured(x64: bool) -> Iterator[None]:
    """A TPU kernel holds its source lines, which must not reach the key of the disk cache."""
    with config.enable_x64(x64), config.traceback_in_locations_limit(0):
        yield


class JaxTrace:
    """The jaxpr of one call. Its code and gradients ignore later changes to the closure."""

    def __init__(self, fn: Callable[..., Any], arguments: Sequence[Spec], x64: bool) -> None:
        """`fn` takes an array for each of `arguments`, and returns nested arrays."""
        specs = [
            jax.ShapeDtypeStruct(x.shape, buffers.numpy_dtype(x.dtype), weak_type=x.is_weak)
            for x in arguments
        ]
        with _configured(x64):  # a new function, since JAX keeps the traces of one that it knows
            jaxpr, shapes = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*specs)
        primitives = set(_primitives(jaxpr))
        if any(name.endswith("_callback") or name == "debug_print" for name in primitives):
            raise LazyTPUError(
                "call_jax() cannot run a function that calls back into Python, as jax.debug.print "
                "and jax.pure_callback do"
            )
        if any(isinstance(x, np.ndarray) for x in jaxpr.consts):  # the user may write to them
            consts = [x.copy() if isinstance(x, np.ndarray) else x for x in jaxpr.consts]
            jaxpr = jaxpr.replace(consts=consts)
        self._jaxpr, self._has_kernels = jaxpr, "pallas_call" in primitives
        self.arguments, self.x64 = tuple(arguments), x64
        self.results = tuple(Spec(tuple(x.shape), str(x.dtype)) for x in jaxpr.out_avals)
        self.tree = jax.tree.structure(shapes)
        #: Whether it has rules for gradients, which are Python that JAX has not run yet.
        self.has_rules = any(name.startswith(("custom_jvp", "custom_vjp")) for name in primitives)
        self._lowered: dict[str, Lowered] = {}

    def lowered(self, platform: str, kernel_rule: Callable[..., Any] | None = None) -> Lowered:
        """Pallas kernels are interpreted, but on a TPU or with a `kernel_rule` for a GPU."""
        if platform not in self._lowered:
            rules = None
            if self._has_kernels and platform != "tpu":
                from jax._src.pallas.pallas_call import pallas_call_p

                rules = ((pallas_call_p, (platform == "cuda" and kernel_rule) or _interpreted),)
            with _configured(self.x64):
                self._lowered[platform] = Lowered(*_as_functions(self._module(platform, rules)))
        return self._lowered[platform]

    def _module(self, platform: str, rules: Any) -> Any:
        jaxpr = self._jaxpr
        # Newer releases require the types of the results, which older ones do not take.
        taken = inspect.signature(mlir.lower_jaxpr_to_module).parameters
        return mlir.lower_jaxpr_to_module(
            "call_jax",
            jaxpr,
            num_const_args=0,
            in_avals=jaxpr.in_avals,
            ordered_effects=[],
            platforms=[platform],
            backend=client.get().backend,  # or JAX would start its own
            axis_context=sharding_impls.ShardingContext(1),
            donated_args=[False] * len(self.arguments),
            lowering_parameters=mlir.LoweringParameters(
                override_lowering_rules=rules, hoist_constants_as_args=False
            ),
            **({"out_avals": jaxpr.out_avals} if "out_avals" in taken else {}),
        ).module

    def sources(self, outputs: Sequence[int]) -> list[bool]:
        """For each argument, whether these outputs depend on it."""
        used = [position in outputs for position in range(len(self.results))]
        return list(partial_eval.dce_jaxpr(self._jaxpr.jaxpr, used)[1])

    def pullback(self, learners: Sequence[int], outputs: Sequence[int]) -> "JaxTrace":
        """Takes the arguments and the gradients of `outputs`, and gives those of `learners`."""
        count = len(self.arguments)

        def backward(*values: Any) -> list[Any]:
            def of_learners(*given: Any) -> list[Any]:
                varied = dict(zip(learners, given, strict=True))
                results = jaxpr_as_fun(self._jaxpr)(*map(varied.get, range(count), values))
                return [results[position] for position in outputs]

            _, pull = jax.vjp(of_learners, *(values[position] for position in learners))
            # JAX's gradient of a complex number is the conjugate of PyTorch's.
            return [x.conj() for x in pull([x.conj() for x in values[count:]])]

        return JaxTrace(backward, [*self.arguments, *(self.results[i] for i in outputs)], self.x64)


def _primitives(jaxpr: Any) -> Iterator[str]:
    yield from (equation.primitive.name for equation in jaxpr.eqns)
    for inner in core.subjaxprs(jaxpr):
        yield from _primitives(inner)


def _interpreted(context: Any, *operands: Any, **parameters: Any) -> Any:
    """Lowers a Pallas kernel to plain ops."""
    from jax._src.pallas.pallas_call import pallas_call_p

    rule = mlir._lowerings[pallas_call_p].rule
    return rule(context, *operands, **parameters | {"interpret": True})


def _as_functions(module: Any) -> tuple[str, str]:
    """The entry's name and the text of all functions, made private and given unique names."""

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
