"""What the kernels share: how they are called, and which of their blocks any query sees.

Each kernel's module has `forward` and `backward`. They take a `Call`, and arrays by the names in
`ir/attention.py`. A key whose segment is negative is hidden from all, and so is such a query.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from lazytpu.runtime.jax_functions import JaxTrace, Lowered, Spec

Arrays = dict[str, Any]
_BY_QUERY = ("q", "out", "grad", "top", "total", "total_grad", "low", "high")


@dataclass(frozen=True)
class Call:
    platform: str
    chip: str
    window: tuple[int | None, int | None]
    scale: float
    precision: str
    heads_inside: bool
    """Whether a kernel that can take (batch, position, head, feature) should."""
    threefry: Callable[..., Any]
    """From a key and a counter to random bits, in operators that JAX's arrays have too."""

    def swapped(self, x: Any) -> Any:
        """To or from the order of dimensions that the kernel takes."""
        return x.swapaxes(1, 2) if self.heads_inside else x

    def within_window(self, diagonal: Any, keys: Any) -> Any:
        before, after = self.window
        found = [] if before is None else [keys >= diagonal - before]
        found += [] if after is None else [keys <= diagonal + after]
        return functools.reduce(jnp.logical_and, found) if found else None


@functools.lru_cache(maxsize=64)
def lowered(
    module: str, call: Call, names: Sequence[str], specs: Sequence[tuple[tuple[int, ...], str]]
) -> Lowered:
    kernel = importlib.import_module(f"{__package__}.{module}")
    function = kernel.backward if "grad" in names else kernel.forward

    def flat(*arrays: Any) -> Any:
        return function(call, dict(zip(names, arrays, strict=True)))

    trace = JaxTrace(flat, [Spec(*spec) for spec in specs], x64=False)
    return trace.lowered(call.platform, kernel.lower_on_gpu if module == "triton" else None)


def lengths(x: Arrays) -> tuple[int, int]:
    return x["q"].shape[2], x["k"].shape[2]


def grown(array: Any, axis: int, length: int, fill: int = 0) -> Any:
    widths = [(0, length - size if dim == axis else 0) for dim, size in enumerate(array.shape)]
    return jnp.pad(array, widths, constant_values=fill) if widths[axis][1] else array


def in_whole_blocks(call: Call, x: Arrays, rows: int, columns: int) -> Arrays:
    """The arrays with lengths that these divide, and with all padding hidden by segments."""
    x, (queries, keys) = dict(x), lengths(x)
    rows, columns = -(-queries // rows) * rows, -(-keys // columns) * columns
    is_after_all = call.window[1] == 0 and queries <= keys and "diagonal" not in x
    if "q_segments" not in x and ("lengths" in x or (columns > keys and not is_after_all)):
        x["q_segments"] = jnp.zeros((len(x["q"]), queries), jnp.int32)
        x["k_segments"] = jnp.zeros((len(x["q"]), keys), jnp.int32)
    if "lengths" in x:
        true = x.pop("lengths")
        x["q_segments"] = jnp.where(jnp.arange(queries) < true[0], x["q_segments"], -2)
        x["k_segments"] = jnp.where(jnp.arange(keys) < true[1], x["k_segments"], -1)
    for name, array in x.items():
        if name in (*_BY_QUERY, "k", "v"):
            x[name] = grown(array, 2, rows if name in _BY_QUERY else columns)
        elif name in ("q_segments", "diagonal"):
            x[name] = grown(array, 1, rows, -2)
        elif name == "k_segments":
            x[name] = grown(array, 1, columns, -1)
        elif name == "mask":
            array = grown(array, 2, rows) if array.shape[2] > 1 else array
            x[name] = grown(array, 3, columns) if array.shape[3] > 1 else array
    return x


def reach(call: Call, x: Arrays, rows: int, columns: int) -> Any:
    """For each row of the batch, or for all at once, which blocks of this size it may need.

    It is a NumPy array if the window alone decides.
    """
    (queries, keys), (before, after) = lengths(x), call.window

    def bounds(numbers: Any, block: int, axis: int, least: int | None = None) -> list[Any]:
        blocks = numbers.reshape(len(numbers), -1, block)
        shown = blocks if least is None else jnp.where(blocks < least, 2**31 - 1, blocks)
        index = np.s_[:, :, None] if axis == 2 else np.s_[:, None]
        return [shown.min(2)[index], blocks.max(2)[index]]

    low, high = bounds(x.get("diagonal", np.arange(queries, dtype=np.int32)[None]), rows, 2)
    first, last = bounds(np.arange(keys, dtype=np.int32)[None], columns, 1)
    found = np.ones((1, queries // rows, keys // columns), bool)
    found = found if before is None else found & (last >= low - before)
    found = found if after is None else found & (first <= high + after)
    if "q_segments" in x:
        low, high = bounds(x["q_segments"], rows, 2, least=0)
        first, last = bounds(x["k_segments"], columns, 1, least=0)
        found = found & (last >= low) & (first <= high)
    return found


def log_totals(x: Arrays) -> Any:
    """For a backward pass that takes one number for each row. A hidden row's weights become 0."""
    return jnp.where(x["total"] == 0, 1e30, x["top"] + jnp.log(x["total"]))


def saved(out: Any, log_total: Any, is_hidden: Any = None) -> list[Any]:
    """The forward pass's results, from a kernel that gives one number for each row."""
    results = [out, log_total, jnp.ones_like(log_total)]
    if is_hidden is None:
        return results
    return [jnp.where(is_hidden[..., None] if y is out else is_hidden, 0, y) for y in results]
