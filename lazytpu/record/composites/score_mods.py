"""Traces the functions that change attention's scores, as the bodies of one tile."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from lazytpu.ir import Function, Layout
from lazytpu.ir.op import PyNumber
from lazytpu.lru import LRU
from lazytpu.record import arguments, tracing
from lazytpu.record.control_flow import bodies, loops
from lazytpu.record.tensor import DEVICE, DEVICE_TYPE, LazyTPUTensor
from lazytpu.tape import precision
from lazytpu.tape.tape import UntraceableError


class Mods(NamedTuple):
    """As `flex_attention` takes them. Each gets its further arguments after the indices."""

    score: Callable[..., Tensor]
    score_args: Sequence[Any] = ()
    mask: Callable[..., Tensor] | None = None
    mask_args: Sequence[Any] = ()
    is_pure: bool = True
    """Whether they depend on their arguments alone, so that a trace can be used again."""


class Traced(NamedTuple):
    forward: Function
    """It takes a tile's scores, its rows' and columns' positions, and the captured tensors."""
    backward: Function | None
    """It takes the new scores' gradient too, and gives the old scores' and the `learners`'."""
    numbers: list[PyNumber]
    learners: tuple[int, ...]
    """The captured tensors that get a gradient."""


_traces: LRU[Traced] = LRU(capacity=64)


def trace(mods: Mods, tile: Layout, with_backward: bool) -> tuple[Traced, list[Tensor]]:
    """The bodies, and the tensors that they capture. Call it with the lock held."""
    given = [*mods.score_args, *mods.mask_args]
    captured = list({id(x): x for x in given if isinstance(x, Tensor)}.values())
    places = {id(x): place for place, x in enumerate(captured)}
    described = (
        (places[id(x)], Layout.of(x), x.requires_grad) if isinstance(x, Tensor) else repr(x)
        for x in given
    )
    key = mods.score, mods.mask, tile, with_backward, precision.settings(), *described
    traced = _traces.get(key) if mods.is_pure else None
    if traced is None:
        count, traced = len(captured), _trace(mods, tile, captured, with_backward)
        if len(captured) > count:  # now that its closures are known, they can get gradients
            traced = _trace(mods, tile, captured, with_backward)
        elif mods.is_pure:
            _traces.put(key, traced)
    return traced, captured


class _Capturing(TorchFunctionMode):
    """Gives each op placeholders for the tensors from outside, and adds new ones to `captured`."""

    def __init__(self, tape: tracing.Scratch, captured: list[Tensor], inputs: list[Tensor]) -> None:
        super().__init__()
        self._tape, self._captured = tape, captured
        self.inputs = {id(x): placeholder for x, placeholder in zip(captured, inputs, strict=True)}

    def inside(self, x: Any) -> Any:
        is_outside = isinstance(x, LazyTPUTensor) and x._ref[0].epoch is not self._tape.epoch
        if is_outside and id(x) not in self.inputs:
            self._captured.append(x)
            self.inputs[id(x)] = self._tape.placeholder(Layout.of(x))
        return self.inputs.get(id(x), x)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map(self.inside, (args, kwargs or {}))
        if func is Tensor.__getitem__:
            indices = list(args[1]) if isinstance(args[1], tuple) else [args[1]]
            if any(map(torch.is_tensor, indices)):  # it would read an index that has no dimensions
                return _index(args[0], indices)
        return func(*args, **kwargs)


def _index(x: Tensor, indices: list[Any]) -> Tensor:
    others = tuple(slice(None) if torch.is_tensor(index) else index for index in indices)
    if any(index is None or index is Ellipsis for index in indices):
        return x[tuple(indices)]
    tensors = [y if torch.is_tensor(y) else None for y in indices if not isinstance(y, int)]
    return torch.ops.aten.index(x[others], tensors)


def _for_each_score(fn: Callable[..., Any]) -> Callable[..., Any]:
    for dim in reversed(range(4)):
        fn = torch.vmap(fn, in_dims=(0, *(0 if other == dim else None for other in range(4))))
    return fn


@contextlib.contextmanager
def _with_autograd_and_no_autocast() -> Iterator[None]:
    """A compiled backward pass calls the operator below autograd."""
    keys: Any = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.autocast(DEVICE_TYPE, enabled=False),
    ):
        yield


def _trace(mods: Mods, tile: Layout, captured: list[Tensor], with_backward: bool) -> Traced:
    with bodies.isolated(with_backward) as tape, _with_autograd_and_no_autocast():
        scores = tape.placeholder(tile).requires_grad_(with_backward)
        spans = [tape.placeholder(Layout.contiguous((n,), torch.int32)) for n in tile.shape[2:]]
        leading = [torch.arange(n, dtype=torch.int32, device=DEVICE) for n in tile.shape[:2]]
        inputs: list[Any] = [
            tape.placeholder(layout).requires_grad_(with_backward and x.requires_grad)
            for x, layout in zip(captured, loops.layouts(captured), strict=True)
        ]
        mode = _Capturing(tape, captured, inputs)

        def of_one_score(score: Tensor, *indices: Tensor) -> tuple[Tensor, Tensor]:
            with mode:
                changed = mode.inside(mods.score(score, *indices, *mods.score_args))
                is_seen = mods.mask and mode.inside(mods.mask(*indices, *mods.mask_args))
            if is_seen is None:
                is_seen = torch.ones((), dtype=torch.bool, device=DEVICE)
            return arguments.on_device(changed) if changed.is_cpu else changed, is_seen

        given: list[Any] = [scores, *spans, *inputs]
        with bodies.unwritten(given):
            changed, is_seen = _for_each_score(of_one_score)(scores, *leading, *spans)
        if (changed.shape, is_seen.shape, is_seen.dtype) != (tile.shape, tile.shape, torch.bool):
            raise UntraceableError("it does not give one number or bool for each score")
        changed = torch.where(is_seen, changed.to(tile.dtype), -torch.inf)
        outputs, checks, taken = [tape.value_of(changed)], len(tape.checks), len(tape.placeholders)
        learners: list[int] = []
        if with_backward:
            grad = tape.placeholder(tile)
            if changed.requires_grad:
                changed.backward(grad)
            # A hidden score may be one that the function has no derivative for.
            found = torch.zeros_like(grad) if scores.grad is None else scores.grad.where(is_seen, 0)
            learners = [place for place, x in enumerate(inputs) if x.grad is not None]
            outputs += map(tape.value_of, [found, *(inputs[place].grad for place in learners)])
    whole, numbers = tape.body(outputs).with_numbers_passed()
    if whole.draws:
        raise UntraceableError("it draws random numbers")
    forward = whole.slice(whole.outputs[:1], whole.effects[:checks], whole.inputs[:taken])
    backward = functools.partial(whole.slice, whole.outputs[1:], whole.effects[checks:])
    return Traced(forward, backward(whole.inputs) if with_backward else None, numbers, (*learners,))
