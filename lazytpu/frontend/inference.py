"""Finds a new signature's result types, or raises what eager CPU PyTorch would raise.

The meta kernel gives the types. It checks less than the CPU kernel and words its errors otherwise,
so the CPU kernel is also tried, once, on small stand-ins that hold none of the user's data.
"""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import torch
from torch._prims_common import suggest_memory_format

from lazytpu.frontend.arguments import by_name, map_tensors, tensors_in
from lazytpu.frontend.host import cpu_dispatch
from lazytpu.frontend.plans import Args, Kwargs, Plan
from lazytpu.frontend.tape import UntraceableError
from lazytpu.ir import Layout, OperandRef, ResultRef
from lazytpu.ir.op import substitute
from lazytpu.ir.types import strides_in_order

SMALL_ELEMENTS = 2**14
_ELEMENTS_TO_EXPLAIN_AN_ERROR = 2**26

#: The CPU's refusals of what CUDA accepts. Libraries pass these to any device but the CPU.
_CUDA_ACCEPTS = re.compile(
    r"not implemented for '(Half|BFloat16|Float8)|not supported on CPU|Could not run|"
    r"Unsupported dtype (Half|BFloat16)|"
    r"histogram_cpu\" not implemented for '(Byte|Char|Short|Int|Long)|"
    r"(abs_cpu|trace)\" not implemented for 'Bool|nansum.* (support|implemented for) '?[Cc]omplex"
)
_ABOUT_DTYPES = re.compile(r"dtype|scalar type|same type|not implemented for|[Bb]ool|complex")
#: Their integer operands must agree with their other arguments, which no stand-in does.
_NEED_REAL_VALUES = ("repeat_interleave", "segment_reduce", "ctc_loss", "embedding_bag", "_assert")
#: In evaluation they save no statistics on the CPU. The meta kernels follow CUDA, which does.
_BATCH_NORMS = (
    "aten.native_batch_norm.default",
    "aten._native_batch_norm_legit.default",
    "aten._native_batch_norm_legit_no_training.default",
)
#: The meta kernels of some of these choose other strides than the CPU's and CUDA's.
_KEEPS_CHANNELS_LAST = re.compile(
    r"aten\.(convolution|native_group_norm|_?native_batch_norm|_?(adaptive_)?(avg|max)_pool2d|"
    r"_?upsample_\w+[23]d\w*(?<!backward)\.|re(flec|plica)tion_pad[23]d|pixel_|channel_shuffle)"
)
#: Still valid when every dimension is cut down to two. So is every pointwise op.
_SHRINKABLE = re.compile(
    r"aten\.(mm|bmm|addmm|baddbmm|mv|dot|_softmax|_log_softmax|mean|sum|floor_divide)\."
)


def infer(plan: Plan, args: Args, kwargs: Kwargs) -> tuple[Any, tuple[Layout, ...]]:
    """What the call returns, in terms of `ResultRef` and `OperandRef`, and the results' layouts."""
    size = sum(tensor.numel() for tensor in tensors_in(args, *kwargs.values()))
    try:
        returns, layouts = _run(plan, args, kwargs, "meta", _meta_like)
    except Exception as error:
        if size <= _ELEMENTS_TO_EXPLAIN_AN_ERROR and _takes_stand_ins(plan):
            return _on_cpu(plan, args, kwargs)
        if isinstance(error, NotImplementedError):
            raise UntraceableError("PyTorch has no meta kernel for it") from error
        raise

    if plan.name in _BATCH_NORMS and not by_name(plan, args, kwargs).get("training"):
        layouts = (layouts[0], *(Layout.contiguous((0,), saved.dtype) for saved in layouts[1:]))
    small = size + sum(layout.type.numel for layout in layouts) <= SMALL_ELEMENTS
    try:
        if small and _takes_stand_ins(plan):
            _, on_cpu = _on_cpu(plan, args, kwargs)
            if [layout.type for layout in on_cpu] == [layout.type for layout in layouts]:
                layouts = on_cpu  # for its strides
        elif torch.Tag.pointwise in plan.func.tags or _SHRINKABLE.match(plan.name):
            _, on_cpu = _on_cpu(plan, args, kwargs, largest=2)
            layouts = tuple(map(_in_order_of, layouts, on_cpu))
        elif _KEEPS_CHANNELS_LAST.match(plan.name):
            layouts = _following_channels_last(plan, args, layouts)
    except Exception as error:
        is_accepted = _CUDA_ACCEPTS.search(str(error)) or _is_about_statistics(plan, error)
        if not is_accepted and (small or _ABOUT_DTYPES.search(str(error))):
            raise
    return returns, layouts


def _is_about_statistics(plan: Plan, error: Exception) -> bool:
    """In half precision, a norm saves them in another dtype than the CPU's backward expects."""
    return "_norm" in plan.name and "backward" in plan.name and "scalar type" in str(error)


def _in_order_of(layout: Layout, shrunk: Layout) -> Layout:
    """The meta kernels do not always choose the CPU's order of dimensions."""

    def spread(of: Layout) -> list[int]:
        return [dim for dim in of.order if of.shape[dim] > 1]

    if len(layout.shape) != len(shrunk.shape) or spread(layout) == spread(shrunk):
        return layout
    return Layout.get(layout.shape, strides_in_order(layout.shape, shrunk.order), layout.dtype)


def _following_channels_last(
    plan: Plan, args: Args, layouts: tuple[Layout, ...]
) -> tuple[Layout, ...]:
    """Images come out `channels_last` if the input or the kernel is, and otherwise contiguous."""
    first = int("backward" in plan.name)  # the gradient comes before the input
    deciding = tensors_in(args[first : first + 1 + ("convolution" in plan.name)])
    formats = {suggest_memory_format(x) for x in deciding} - {torch.contiguous_format}
    rank = deciding[0].dim()
    order = (0, *range(2, rank), 1) if formats else range(rank)
    return tuple(
        Layout.get(x.shape, strides_in_order(x.shape, order), x.dtype)
        if len(x.shape) == rank
        else x
        for x in layouts
    )


def check_out_dtypes(plan: Plan, args: Args, kwargs: Kwargs) -> None:
    """Some `out=` kernels convert their result and some refuse to. Only they know which."""
    size = sum(tensor.numel() for tensor in tensors_in(args, *kwargs.values()))
    if size > _ELEMENTS_TO_EXPLAIN_AN_ERROR or not _takes_stand_ins(plan):
        return
    outs = {a.name for a in plan.schema.arguments if a.is_out}
    empty = {name: torch.empty(0, dtype=kwargs[name].dtype, device="meta") for name in outs}
    try:
        _on_cpu(plan, args, kwargs | empty)
    except Exception as error:
        if _ABOUT_DTYPES.search(str(error)) and not _CUDA_ACCEPTS.search(str(error)):
            raise


def _takes_stand_ins(plan: Plan) -> bool:
    return not any(name in plan.name for name in _NEED_REAL_VALUES)


def _meta_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _on_cpu(
    plan: Plan, args: Args, kwargs: Kwargs, largest: int | None = None
) -> tuple[Any, tuple[Layout, ...]]:
    def run(fill: int) -> tuple[Any, tuple[Layout, ...]]:
        def like(tensor: torch.Tensor) -> torch.Tensor:
            layout = Layout.of(tensor)
            if largest is not None:
                shape = [min(size, largest) for size in tensor.shape]
                steps = zip(strides_in_order(shape, layout.order), layout.strides, strict=True)
                layout = Layout.get(shape, [new if old else 0 for new, old in steps], layout.dtype)
            memory = torch.full((layout.extent,), fill, dtype=layout.dtype, device="cpu")
            return memory.as_strided(layout.shape, layout.strides)

        return _run(plan, args, kwargs, "cpu", like)

    draws = torch.Tag.nondeterministic_seeded in plan.func.tags
    with torch.random.fork_rng(devices=[], enabled=draws), cpu_dispatch():
        # Zeros are good indices and ones are good divisors. An error with both is not about values.
        with contextlib.suppress(Exception):
            return run(1)
        return run(0)


def _run(
    plan: Plan, args: Args, kwargs: Kwargs, device: str, like: Callable[[Any], torch.Tensor]
) -> tuple[Any, tuple[Layout, ...]]:
    args, kwargs = map_tensors(like, args, kwargs)
    operands = tensors_in(args, *kwargs.values())
    args = tuple(None if isinstance(arg, torch.Generator) else arg for arg in args)
    replaced = {"device": torch.device(device), "pin_memory": None, "generator": None}
    passed = by_name(plan, args, kwargs)
    kwargs |= {name: value for name, value in replaced.items() if name in kwargs}
    if "device" in plan.numeric_by_name and "device" not in passed:
        kwargs["device"] = replaced["device"]
    layouts: list[Layout] = []

    def abstract(result: Any) -> Any:
        if not isinstance(result, torch.Tensor):
            return result
        if plan.schema.is_mutable:
            for index, operand in enumerate(operands):
                if result is operand:
                    return OperandRef(index)
        layouts.append(Layout.of(result).packed())
        return ResultRef(len(layouts) - 1)

    return substitute(plan.func(*args, **kwargs), abstract), tuple(layouts)
