"""Tries a call on the CPU, with stand-ins that hold none of the user's data.

Only the CPU kernel knows all that it refuses, and which strides it gives. A large call is tried in
miniature. A trial that passes is remembered, and serves each call that has the same stand-ins and
numbers in the same ranges. A kernel may overrun its memory on a call that it does not expect, so
`stand_ins.py` and `miniatures.py` give it only what its real caller could.
"""

import contextlib
import enum
import re
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from lazytpu.ir import Layout, OperandRef, ResultRef, sizes
from lazytpu.ir.op import substitute
from lazytpu.record.arguments import by_name, tensors_in
from lazytpu.record.dispatch_table import Args, DispatchEntry, Kwargs
from lazytpu.record.host import cpu_dispatch, silently, unobserved
from lazytpu.record.signatures import miniatures, stand_ins
from lazytpu.record.signatures.ranges import ranges_of
from lazytpu.record.signatures.stand_ins import Shared

#: A call with more elements than this, its results included, is tried in miniature.
SMALL_ELEMENTS = 2**14
#: An error that may come from shrinking is looked for in the call itself, if that is no larger.
_CONFIRMED_ELEMENTS = 2**20
_MOST_RESULT_ELEMENTS = 2**22

#: Refusals that are about the CPU. Libraries pass these arguments to any other device.
_CPU_ONLY = re.compile(
    r"not implemented for '(Half|BFloat16|Float8)|not supported on CPU|Could not run|"
    r"Unsupported dtype (Half|BFloat16)|does not have a deterministic implementation|"
    r"histogram_cpu\" not implemented for '(Byte|Char|Short|Int|Long)|"
    r"(abs_cpu|trace)\" not implemented for 'Bool|nansum.* (support|implemented for) '?[Cc]omplex"
)
_ABOUT_TYPES_OR_OVERLAP = re.compile(
    r"dtype|[Ss]calar.?[Tt]ype|same type|not implemented for|[Bb]ool|[Cc]omplex|[Ff]loating|"
    r"[Ii]ntegral|can't be cast|single memory location"
)
_ABOUT_SIZES = re.compile(
    r"(?i)\d|==|size|shape|dim|length|numel|element|channel|divi|multiple|half|even|odd|"
    r"range|bound|small|large|match|equal"
)

Outcome = tuple[Any, tuple[Layout, ...]]
"""What a call returns, in terms of `ResultRef` and `OperandRef`, and the results' layouts."""


class _Passed(NamedTuple):
    results: tuple[Layout, ...] = ()
    warned: bool = False


class _Spoiled(enum.Enum):
    """Whether shrinking has made a call invalid."""

    SURELY = enum.auto()
    PERHAPS = enum.auto()


def count_elements(args: Args, kwargs: Kwargs) -> int:
    return sum(tensor.numel() for tensor in tensors_in(args, *kwargs.values()))


def check(
    entry: DispatchEntry,
    args: Args,
    kwargs: Kwargs,
    result_elements: int = 0,
    shared: Shared | None = None,
    warns: bool = False,
) -> tuple[Layout, ...]:
    """Raises what the CPU would. It gives the results of the call or a miniature, if it can.

    Trials are silent. With `warns`, a call whose trial warned is then made aloud, at its own size.
    """
    if not stand_ins.exist_for(entry, args, kwargs):
        return ()
    size, shared = count_elements(args, kwargs) + result_elements, shared or {}
    passed = _verdict(entry, args, kwargs, shared, size)
    if warns and passed.warned and size <= _CONFIRMED_ELEMENTS:
        with contextlib.suppress(Exception):  # the verdict stands
            on_cpu(entry, *miniatures.resized(entry, args, kwargs, None), shared)
    return passed.results


def _verdict(
    entry: DispatchEntry, args: Args, kwargs: Kwargs, shared: Shared, size: int
) -> _Passed:
    def try_itself() -> _Passed:
        call = miniatures.resized(entry, args, kwargs, None)
        return _remembered(_try, entry, *call, shared)

    if size <= SMALL_ELEMENTS:
        return try_itself()
    verdicts = _in_miniature(entry, args, kwargs, shared)
    if verdicts and isinstance(verdicts[-1], _Passed):
        return verdicts[-1]
    is_in_doubt = _Spoiled.PERHAPS in verdicts and size <= _CONFIRMED_ELEMENTS
    return try_itself() if is_in_doubt else _Passed()


def _in_miniature(entry: DispatchEntry, args: Args, kwargs: Kwargs, shared: Shared) -> list[Any]:
    """The verdicts on its miniatures, up to the first that passes."""
    verdicts = []
    for call in miniatures.candidates(entry, args, kwargs):
        verdicts.append(_remembered(_try_miniature, entry, *call, shared))
        if isinstance(verdicts[-1], _Passed):
            break
    return verdicts


def depend_on_sizes(entry: DispatchEntry, args: Args, kwargs: Kwargs, elements: int) -> bool:
    """Whether a good call's verdict may not hold for others with its miniatures.

    That is so if the CPU kernel warns, or refuses a miniature that the meta kernel accepts, or if
    users can call it and no miniature can be tried. `elements` may be symbolic.
    """
    if not stand_ins.exist_for(entry, args, kwargs):
        return False
    verdicts = _in_miniature(entry, args, kwargs, {})
    own = _verdict(entry, args, kwargs, {}, sizes.example(elements))
    if any(x is _Spoiled.PERHAPS or getattr(x, "warned", False) for x in (own, *verdicts)):
        return True
    if any(isinstance(x, _Passed) for x in verdicts):
        return False
    # Only a small call has had a trial, and the comparison keeps a large one's spec from others.
    return elements <= SMALL_ELEMENTS and miniatures.takes_any_sizes(entry)


def without_outs(entry: DispatchEntry, kwargs: Kwargs) -> Kwargs:
    return {name: value for name, value in kwargs.items() if name not in entry.outs}


def _try_miniature(entry: DispatchEntry, args: Args, kwargs: Kwargs, shared: Shared) -> Any:
    """A good call must never be refused, so an error counts only if no size can be its cause."""
    if not _is_consistent(entry, args, kwargs):
        return _Spoiled.SURELY
    try:
        return _try(entry, args, kwargs, shared)
    except Exception as error:
        is_pointwise = torch.Tag.pointwise in entry.func.tags
        text = str(error)
        is_about_sizes = _ABOUT_SIZES.search(text) and not _ABOUT_TYPES_OR_OVERLAP.search(text)
        if is_pointwise or not is_about_sizes or _passes_with_ones(entry, args, kwargs):
            raise
        return _Spoiled.PERHAPS


def _passes_with_ones(entry: DispatchEntry, args: Args, kwargs: Kwargs) -> bool:
    """Whether an error goes away when the arguments that are floats become 1."""

    def one(value: Any) -> Any:
        return 1.0 if isinstance(value, float) else value

    args, kwargs = tuple(map(one, args)), {name: one(value) for name, value in kwargs.items()}
    with contextlib.suppress(Exception):
        if _is_consistent(entry, args, kwargs):
            silently(on_cpu, entry, args, kwargs, {})
            return True
    return False


def _remembered(
    attempt: Callable[..., Any], entry: DispatchEntry, args: Args, kwargs: Kwargs, shared: Shared
) -> Any:
    key = (attempt, *_key_of(entry, args, kwargs), *shared.items())
    return (entry.find(key) or entry.remember(key, [attempt(entry, args, kwargs, shared)]))[0]


def _key_of(entry: DispatchEntry, args: Args, kwargs: Kwargs) -> tuple[Hashable, ...]:
    """Of a call with a `Layout` for each tensor. Its numbers count by their kinds and ranges."""
    numbers: list[Any] = []

    def frozen(value: Any, numeric: bool) -> Hashable:
        if isinstance(value, list | tuple):
            return tuple(frozen(item, numeric) for item in value)
        if isinstance(value, float | complex) or (numeric and isinstance(value, int)):
            numbers.append(value)
            return next(kind for kind in (bool, int, float, complex) if isinstance(value, kind))
        return value if isinstance(value, Hashable) else repr(value)

    passed = by_name(entry, args, kwargs).items()
    static = tuple((name, frozen(value, entry.numeric_by_name[name])) for name, value in passed)
    return torch.get_default_dtype(), static, ranges_of(numbers)


def _is_consistent(entry: DispatchEntry, args: Args, kwargs: Kwargs) -> bool:
    """Whether shrinking has left the shapes valid. With bad ones a kernel may even crash."""
    judge = getattr(entry, "functional", entry)
    if torch.Tag.pointwise in judge.func.tags:
        return True
    try:
        _, results = on_meta(judge, args, without_outs(entry, kwargs))
    except Exception:
        return False
    if sum(layout.type.numel for layout in results) > _MOST_RESULT_ELEMENTS:
        return False
    return miniatures.takes_any_sizes(judge) or _is_elementwise(results, args, kwargs)


def _is_elementwise(*nested: Any) -> bool:
    *sequences, kwargs = nested
    leaves: list[Any] = []
    substitute([*sequences, *kwargs.values()], leaves.append)
    return len({leaf.shape for leaf in leaves if isinstance(leaf, Layout)} - {(0,)}) == 1


def _try(entry: DispatchEntry, args: Args, kwargs: Kwargs, shared: Shared) -> _Passed:
    try:
        (_, results), warned = silently(on_cpu, entry, args, kwargs, shared)
        return _Passed(results, warned)
    except Exception as error:
        # What a forward op saves for its backward may have CUDA's dtypes, which the CPU's refuses.
        takes_saved = "backward" in entry.name and not _is_elementwise(args, kwargs)
        if _CPU_ONLY.search(str(error)) or (takes_saved and "scalar type" in str(error)):
            return _Passed()
        raise


def on_meta(entry: DispatchEntry, args: Args, kwargs: Kwargs) -> Outcome:
    """The arguments have a `Layout` for each tensor."""
    operands: list[torch.Tensor] = []

    def add(x: Any) -> None:
        if isinstance(x, Layout):
            operands.append(torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device="meta"))

    def run() -> Outcome:
        substitute([args, *kwargs.values()], add)
        return _run(entry, args, kwargs, "meta", operands)

    with unobserved():
        return silently(run)[0]


def on_cpu(entry: DispatchEntry, args: Args, kwargs: Kwargs, shared: Shared) -> Outcome:
    def run(attempt: int) -> Outcome:
        return _run(
            entry, args, kwargs, "cpu", stand_ins.make(entry, args, kwargs, shared, attempt)
        )

    draws = torch.Tag.nondeterministic_seeded in entry.func.tags
    with unobserved(), torch.random.fork_rng(devices=[], enabled=draws), cpu_dispatch():
        # An error with both sets of values is not about values.
        with contextlib.suppress(Exception):
            return run(0)
        return run(1)


def _run(
    entry: DispatchEntry, args: Args, kwargs: Kwargs, device: str, operands: list[torch.Tensor]
) -> Outcome:
    remaining = iter(operands)
    layouts: list[Layout] = []

    def concrete(leaf: Any) -> Any:
        return next(remaining) if isinstance(leaf, Layout) else leaf

    def abstract(result: Any) -> Any:
        if not isinstance(result, torch.Tensor):
            return result
        if entry.schema.is_mutable:
            for index, operand in enumerate(operands):
                if result is operand:
                    return OperandRef(index)
        layouts.append(Layout.of(result).packed())
        return ResultRef(len(layouts) - 1)

    args = substitute(args, concrete)
    kwargs = {name: substitute(value, concrete) for name, value in kwargs.items()}
    kwargs |= entry.placed(len(args), device)
    return substitute(entry.func(*args, **kwargs), abstract), tuple(layouts)
