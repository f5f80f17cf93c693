"""Finds a new signature's result types, or raises what eager CPU PyTorch would raise.

The meta kernel gives the types. It checks less than the CPU kernel, words its errors otherwise and
may choose other strides, so the CPU kernel is tried too.
"""

import re
from typing import Any

import torch
from torch._prims_common import suggest_memory_format

from lazytpu.ir import Layout
from lazytpu.ir.types import strides_in_order
from lazytpu.record.arguments import by_name, tensors_in
from lazytpu.record.dispatch_table import Args, DispatchEntry, Kwargs
from lazytpu.record.host import silently
from lazytpu.record.signatures import miniatures, stand_ins, trials
from lazytpu.tape.tape import UntraceableError, state

#: Where the meta kernel fails, a call up to this size is left to the CPU's, which may accept it.
_ELEMENTS_TO_EXPLAIN_AN_ERROR = 2**26

#: In evaluation they save no statistics on the CPU. The meta kernels follow CUDA, which does.
_BATCH_NORMS = (
    "aten.native_batch_norm.default",
    "aten._native_batch_norm_legit.default",
    "aten._native_batch_norm_legit_no_training.default",
)
#: The sizes of these are often related by arithmetic, and then they have no miniature.
_KEEPS_CHANNELS_LAST = re.compile(
    r"aten\.(convolution|native_group_norm|_?native_batch_norm|_?(adaptive_)?(avg|max)_pool2d|"
    r"_?upsample_\w+[23]d\w*(?<!backward)\.|re(flec|plica)tion_pad[23]d|pixel_|channel_shuffle)"
)


def infer(entry: DispatchEntry, args: Args, kwargs: Kwargs) -> trials.Outcome:
    """What the call returns, in terms of `ResultRef` and `OperandRef`, and the results' layouts."""
    warns = not state.tape.tracing  # eager never makes the calls of a decomposition
    try:
        returns, layouts = trials.on_meta(entry, *miniatures.resized(entry, args, kwargs, None))
    except Exception as error:
        size = trials.count_elements(args, kwargs)
        if size <= _ELEMENTS_TO_EXPLAIN_AN_ERROR and stand_ins.exist_for(entry, args, kwargs):
            call: tuple[Any, ...] = (entry, *miniatures.resized(entry, args, kwargs, None), {})
            outcome, warned = silently(trials.on_cpu, *call)
            return trials.on_cpu(*call) if warns and warned else outcome
        if isinstance(error, NotImplementedError):
            raise UntraceableError("PyTorch has no meta kernel for it") from error
        raise

    if entry.name in _BATCH_NORMS and not by_name(entry, args, kwargs).get("training"):
        layouts = (layouts[0], *(Layout.contiguous((0,), saved.dtype) for saved in layouts[1:]))
    result_elements = sum(layout.type.numel for layout in layouts)
    tried = trials.check(entry, args, kwargs, result_elements, warns=warns)
    if len(tried) == len(layouts):
        # Further results are saved for the backward, in CUDA's dtypes, which lose less.
        dtypes = [x.dtype for x in (tried if len(tried) == 1 else layouts)]
        layouts = tuple(map(_in_order_of, layouts, tried, dtypes))
    elif _KEEPS_CHANNELS_LAST.match(entry.name):
        layouts = _following_channels_last(entry, args, layouts)
    return returns, layouts


def _in_order_of(layout: Layout, tried: Layout, dtype: torch.dtype) -> Layout:
    """The meta kernel's shape, with the CPU's order of dimensions."""

    def spread(of: Layout) -> list[int]:
        return [dim for dim in of.order if layout.shape[dim] > 1]

    if layout.shape == tried.shape:
        return tried.packed(dtype)
    if len(layout.shape) != len(tried.shape) or spread(layout) == spread(tried):
        return layout.packed(dtype)
    return Layout.get(layout.shape, strides_in_order(layout.shape, tried.order), dtype)


def _following_channels_last(
    entry: DispatchEntry, args: Args, layouts: tuple[Layout, ...]
) -> tuple[Layout, ...]:
    """Images come out `channels_last` if the input or the kernel is, and otherwise contiguous."""
    first = int("backward" in entry.name)  # the gradient comes before the input
    deciding = tensors_in(args[first : first + 1 + ("convolution" in entry.name)])
    formats = {suggest_memory_format(x) for x in deciding} - {torch.contiguous_format}
    rank = deciding[0].dim()
    order = (0, *range(2, rank), 1) if formats else range(rank)
    return tuple(
        Layout.get(x.shape, strides_in_order(x.shape, order), x.dtype)
        if len(x.shape) == rank
        else x
        for x in layouts
    )
