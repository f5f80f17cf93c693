"""Flash attention for GPUs, in Pallas on Triton. It takes any mask, and dropout.

The algorithm is that of Dao, "FlashAttention-2". A program of the forward pass has one block of
queries. One of the backward pass has a block of keys and then a block of queries, which evens out
the work under a causal mask, and needs no atomic addition.
"""

import functools
import inspect
import io
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.interpreters import mlir
from jax._src.pallas.triton import lowering
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxlib.mlir import ir

from lazytpu.runtime.attention import calls
from lazytpu.runtime.attention.calls import Arrays, Call

_FEATURES = ("q", "k", "v", "grad")
#: These have over 200 KiB of shared memory for a program. An A100 has 163, and others 99.
_ROOMY_CHIPS = ("H100", "H200", "H800", "B200", "B300")


class _Blocks(NamedTuple):
    own: int
    """The positions that a program keeps."""
    step: int
    """Those on the other side that it takes at a time."""
    warps: int
    stages: int


def _blocks(call: Call, x: Arrays, is_backward: bool) -> _Blocks:
    width = pl.next_power_of_2(max(x["q"].shape[3], x["v"].shape[3]))
    row_bytes, has_extras = width * x["q"].dtype.itemsize, "mask" in x or "seed" in x
    if row_bytes > 512:
        return _Blocks(32, 16, 4, 1)
    if row_bytes > 256 or x["q"].dtype == jnp.float32:
        return _Blocks(32 if is_backward else 64, 32, 4, 2)
    if any(name in call.chip.upper() for name in _ROOMY_CHIPS) and not has_extras:
        return _Blocks(128, 64, 8, 3) if width > 64 or not is_backward else _Blocks(64, 64, 4, 3)
    if is_backward:
        return _Blocks(64, 32 if width > 64 else 64, 4, 2)
    return _Blocks(128, 64, 8, 2)


def forward(call: Call, x: Arrays) -> list[Any]:
    (batch, heads, queries, _), width = x["q"].shape, x["v"].shape[3]
    blocks = _blocks(call, x, is_backward=False)
    x = calls.in_whole_blocks(call, x, blocks.own, blocks.step)
    x["key_ranges"] = _ranges(calls.reach(call, x, blocks.own, blocks.step))
    rows = jax.ShapeDtypeStruct(x["q"].shape[:3], jnp.float32)
    out = jax.ShapeDtypeStruct((*rows.shape, width), x["q"].dtype)
    grid = (rows.shape[2] // blocks.own, heads, batch)
    results = _launch(_forward_kernel, call, blocks, grid, x, [out, rows, rows])
    return [y[:, :, :queries] for y in results]


def backward(call: Call, x: Arrays) -> list[Any]:
    (queries, keys), blocks = calls.lengths(x), _blocks(call, x, is_backward=True)
    x = calls.in_whole_blocks(call, x, blocks.own, blocks.own)
    along = (x["grad"].astype(jnp.float32) * x.pop("out").astype(jnp.float32)).sum(3)
    x["along"], total = along - x.pop("total_grad", 0), x.pop("total")
    x["share"] = jnp.where(total == 0, 0, 1 / total)
    x["top"] = jnp.where(total == 0, jnp.inf, x["top"])  # a row of padding may have any scores
    x["key_ranges"] = _ranges(calls.reach(call, x, blocks.own, blocks.step))
    x["query_ranges"] = _ranges(calls.reach(call, x, blocks.step, blocks.own).swapaxes(1, 2))
    batch, groups = x["k"].shape[:2]
    grid = (max(calls.lengths(x)) // blocks.own, groups, batch)
    grads = _launch(_backward_kernel, call, blocks, grid, x, [x[name] for name in "qkv"])
    return [y[:, :, :n] for y, n in zip(grads, (queries, keys, keys), strict=True)]


def _ranges(reach: Any) -> Any:
    """For each row of a table, its first block in use, and one more than its last."""
    arrays, count = np if isinstance(reach, np.ndarray) else jnp, reach.shape[2]
    index = np.arange(count, dtype=np.int32)
    ends = arrays.where(reach, index, count).min(2), arrays.where(reach, index + 1, 0).max(2)
    return jnp.asarray(arrays.stack(ends, 2), jnp.int32)


def _launch(
    kernel: Callable[..., None], call: Call, blocks: _Blocks, grid: Any, x: Arrays, results: Any
) -> list[Any]:
    """Triton needs a power of two of features, and bytes in place of bools."""

    def widened(array: Any) -> Any:
        return call.swapped(calls.grown(array, 3, max(pl.next_power_of_2(array.shape[3]), 16)))

    program = functools.partial(_Program, call, blocks, x["q"].shape[1] // x["k"].shape[1])
    x = {name: widened(array) if name in _FEATURES else array for name, array in x.items()}
    if "mask" in x and x["mask"].dtype == bool:
        x["mask"] = x["mask"].astype(jnp.int8)
    outputs = pl.pallas_call(
        lambda refs, *outputs: kernel(program(refs), *outputs),
        out_shape=[jax.eval_shape(widened, y) if y.ndim == 4 else y for y in results],
        grid=grid,
        compiler_params=pltriton.CompilerParams(num_warps=blocks.warps, num_stages=blocks.stages),
        name=f"attention{kernel.__name__.removesuffix('_kernel')}",
    )(x)
    pairs = zip(outputs, results, strict=True)
    return [call.swapped(y)[..., : like.shape[3]] if y.ndim == 4 else y for y, like in pairs]


class _Program:
    """What one program of the grid can read. Its spans of positions are slices."""

    def __init__(self, call: Call, blocks: _Blocks, group: int, refs: Arrays) -> None:
        self.call, self.blocks, self.group, self.refs = call, blocks, group, refs
        self.block, self.head, self.row = map(pl.program_id, range(3))
        self.own = pl.ds(self.block * blocks.own, blocks.own)

    def index(self, head: Any, span: Any) -> tuple[Any, ...]:
        return (self.row, span, head) if self.call.heads_inside else (self.row, head, span)

    def features(self, name: str, head: Any, span: Any) -> Any:
        return self.refs[name][self.index(head, span)]

    def for_each_block(self, ranges: str, body: Callable[..., Any], state: Any) -> Any:
        table, step = self.refs[ranges], self.blocks.step
        first, stop = (table[self.row if table.shape[0] > 1 else 0, self.block, i] for i in (0, 1))
        return lax.fori_loop(first, stop, lambda i, xs: body(pl.ds(i * step, step), *xs), state)

    def dot(self, x: Any, y: Any) -> Any:
        precision: Any = lax.Precision.DEFAULT
        if y.dtype == jnp.float32 and self.call.precision == "highest":
            is_compiled = self.call.platform == "cuda"
            precision = lax.DotAlgorithmPreset.TF32_TF32_F32_X3 if is_compiled else "highest"
        return lax.dot(
            x.astype(y.dtype), y, precision=precision, preferred_element_type=jnp.float32
        )


class _Tile:
    """The scores of some queries and keys. If it is `turned`, the keys are its rows."""

    def __init__(self, p: _Program, head: Any, rows: Any, columns: Any, turned: bool) -> None:
        self.p, self.head, self.rows, self.columns, self.turned = p, head, rows, columns, turned
        self.keys = self._spread(columns.start + jnp.arange(columns.size), not turned)

    @staticmethod
    def _spread(vector: Any, along_columns: bool) -> Any:
        return vector[None, :] if along_columns else vector[:, None]

    def by_query(self, name: str) -> Any:
        ref = self.p.refs[name]
        return self._spread(ref[self.p.row, *[self.head] * (ref.ndim - 2), self.rows], self.turned)

    def product(self, by_query: Any, by_key: Any) -> Any:
        return self.p.dot(by_key, by_query.T) if self.turned else self.p.dot(by_query, by_key.T)

    def scores(self, q: Any, k: Any) -> Any:
        p, refs = self.p, self.p.refs
        scores = self.product(q, k) * p.call.scale
        diagonal = self._spread(self.rows.start + jnp.arange(self.rows.size), self.turned)
        diagonal = self.by_query("diagonal") if "diagonal" in refs else diagonal
        conditions = [p.call.within_window(diagonal, self.keys)]
        if "q_segments" in refs:
            of_keys = self._spread(refs["k_segments"][p.row, self.columns], not self.turned)
            conditions.append(self.by_query("q_segments") == of_keys)
        if "mask" in refs:
            if (mask := self._mask()).dtype == jnp.int8:
                conditions.append(mask != 0)
            else:
                scores += mask.astype(jnp.float32)
        for condition in conditions:
            scores = scores if condition is None else jnp.where(condition, scores, -jnp.inf)
        return scores

    def _mask(self) -> Any:
        ref, places = self.p.refs["mask"], (self.p.row, self.head, self.rows, self.columns)
        mask = ref[tuple(at if size > 1 else 0 for at, size in zip(places, ref.shape, strict=True))]
        if mask.ndim == 1:
            return self._spread(mask, (ref.shape[3] > 1) != self.turned)
        return mask.T if self.turned else mask

    def dropper(self) -> Callable[[Any], Any]:
        """It draws the bits that `hlo.random_bits_at` would."""
        refs = self.p.refs
        if "seed" not in refs:
            return lambda x: x
        low, seed = self.by_query("low"), refs["seed"]
        position = low + self.keys.astype(jnp.uint32)
        high = (self.by_query("high") + (position < low).astype(jnp.uint32)) | (seed[2] << 10)
        bits, _ = self.p.call.threefry((seed[0], seed[1]), position, high)
        is_kept = (bits >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24 < refs["rates"][0]
        gain = jnp.where(is_kept, refs["rates"][1], 0.0)
        return lambda x: x * gain

    def gradients(self, q: Any, k: Any, v: Any, grad: Any) -> tuple[Any, Any]:
        """The weights after dropout, and the gradient of the scores."""
        weights = _exp(self.scores(q, k) - self.by_query("top")) * self.by_query("share")
        drop = self.dropper()
        return drop(weights), weights * (drop(self.product(grad, v)) - self.by_query("along"))


def _exp(x: Any) -> Any:
    """One instruction of the GPU's, where `exp` is several."""
    return jnp.exp2(x * math.log2(math.e))


def _zeros(p: _Program, like: Any) -> Any:
    return jnp.zeros((p.blocks.own, like.shape[3]), jnp.float32)


def _forward_kernel(p: _Program, out_ref: Any, top_ref: Any, total_ref: Any) -> None:
    q, shared = p.features("q", p.head, p.own), lax.div(p.head, p.group)

    def step(columns: Any, out: Any, top: Any, total: Any) -> Any:
        tile = _Tile(p, p.head, p.own, columns, turned=False)
        scores = tile.scores(q, p.features("k", shared, columns))
        new_top = jnp.maximum(top, scores.max(1))
        shift = jnp.where(new_top == -jnp.inf, 0.0, new_top)
        weights, decay = _exp(scores - shift[:, None]), _exp(top - shift)
        added = p.dot(tile.dropper()(weights), p.features("v", shared, columns))
        return out * decay[:, None] + added, new_top, total * decay + weights.sum(1)

    total = jnp.zeros(p.blocks.own, jnp.float32)
    start = _zeros(p, out_ref), total - jnp.inf, total
    out, top, total = p.for_each_block("key_ranges", step, start)
    out /= jnp.where(total == 0, 1.0, total)[:, None]
    out_ref[p.index(p.head, p.own)] = out.astype(out_ref.dtype)
    top_ref[p.row, p.head, p.own] = jnp.where(top == -jnp.inf, 0.0, top)
    total_ref[p.row, p.head, p.own] = total


def _backward_kernel(p: _Program, q_grad_ref: Any, k_grad_ref: Any, v_grad_ref: Any) -> None:
    """The program's head is one of the keys', and it serves all of the queries' that share it."""
    heads = p.head * p.group, (p.head + 1) * p.group

    @pl.when(p.block < p.refs["query_ranges"].shape[1])
    def of_keys() -> None:
        k, v = (p.features(name, p.head, p.own) for name in "kv")

        def step(head: Any, rows: Any, k_grad: Any, v_grad: Any) -> Any:
            q, grad = p.features("q", head, rows), p.features("grad", head, rows)
            weights, scores_grad = _Tile(p, head, rows, p.own, True).gradients(q, k, v, grad)
            return k_grad + p.dot(scores_grad, q), v_grad + p.dot(weights, grad)

        def of_head(head: Any, grads: Any) -> Any:
            return p.for_each_block("query_ranges", functools.partial(step, head), grads)

        zeros = _zeros(p, k_grad_ref), _zeros(p, v_grad_ref)
        k_grad, v_grad = lax.fori_loop(*heads, of_head, zeros)
        k_grad_ref[p.index(p.head, p.own)] = (k_grad * p.call.scale).astype(k.dtype)
        v_grad_ref[p.index(p.head, p.own)] = v_grad.astype(v.dtype)

    def of_queries(head: Any, _: None) -> None:
        q, grad = p.features("q", head, p.own), p.features("grad", head, p.own)

        def step(columns: Any, q_grad: Any) -> Any:
            k, v = (p.features(name, p.head, columns) for name in "kv")
            _, scores_grad = _Tile(p, head, p.own, columns, False).gradients(q, k, v, grad)
            return (q_grad + p.dot(scores_grad, k),)

        (q_grad,) = p.for_each_block("key_ranges", step, (_zeros(p, q_grad_ref),))
        q_grad_ref[p.index(head, p.own)] = (q_grad * p.call.scale).astype(q.dtype)

    pl.when(p.block < p.refs["key_ranges"].shape[1])(
        lambda: lax.fori_loop(*heads, of_queries, None)
    )


def lower_on_gpu(
    context: Any, *operands: Any, jaxpr: Any, grid_mapping: Any, compiler_params: Any, **rest: Any
) -> Any:
    """The call of a kernel that XLA compiles. JAX's own rule would start a second client."""
    lower = lowering.lower_jaxpr_to_triton_module
    known = {"compute_capability": None, "mlir_ctx": context.module_context}
    taken = {name: x for name, x in known.items() if name in inspect.signature(lower).parameters}
    kernel, code = lower(jaxpr, grid_mapping, "cuda", **taken), io.BytesIO()
    kernel.module.operation.write_bytecode(code)
    sizes = dict(zip(("grid_x", "grid_y", "grid_z"), kernel.grid, strict=True))
    sizes |= {"num_warps": compiler_params.num_warps, "num_stages": compiler_params.num_stages}
    return mlir.custom_call(
        "__gpu$xla.gpu.triton",
        result_types=[
            ir.RankedTensorType.get(y.shape, mlir.dtype_to_ir_type(y.dtype))
            for y in context.avals_out
        ],
        operands=operands,
        backend_config={
            "name": ir.StringAttr.get(mlir.sanitize_name(jaxpr.debug_info.func_name)),
            "ir": ir.StringAttr.get(code.getvalue()),
            "debug": ir.BoolAttr.get(False),
            **{name: mlir.i32_attr(size) for name, size in sizes.items()},
        },
        api_version=4,
        operand_layouts=[range(y.ndim)[::-1] for y in context.avals_in],
        result_layouts=[range(y.ndim)[::-1] for y in context.avals_out],
    ).results
