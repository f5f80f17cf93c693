"""What a call does besides recording ops: calls that are made again, and writes to Python state."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from lazytpu.ir.source import RawSource
from lazytpu.record.tensor import LazyTPUTensor, ref_of
from lazytpu.replay.guards import opaque, places
from lazytpu.replay.guards.places import Place
from lazytpu.replay.modes import Local, applied
from lazytpu.replay.plans.templates import Register, Registers, Template


def same_value(a: Any, b: Any) -> bool:
    """It tells 1 from 1.0 and 0.0 from -0.0, and takes NaN for itself."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, torch.Tensor):
        return opaque.form_of(a) == opaque.form_of(b) and bytes_of(a) == bytes_of(b)
    return repr(a) == repr(b) if isinstance(a, float | complex) else bool(a == b)


def bytes_of(tensor: torch.Tensor) -> bytes:
    flat = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return flat.view(-1).view(torch.uint8).numpy().tobytes()


def leaves_of(result: Any) -> Iterator[Any]:
    """With the length of each container, ahead of its items."""
    if places.base_of(result):
        contents = places.contents_of(result)
        yield len(contents)
        for item in contents:
            yield from leaves_of(item)
    else:
        yield result


def form_of(value: Any) -> Any:
    """All that the ops recorded on it may depend on."""
    if isinstance(value, LazyTPUTensor):
        storage, layout, offset = ref_of(value)
        return storage.layout, layout, offset
    return opaque.form_of(value) if isinstance(value, torch.Tensor) else type(value)


@dataclass(frozen=True, slots=True)
class Expected:
    """A part of a call's result on which the rest of the function may depend."""

    value: Any

    def accept(self, leaf: Any, registers: Registers) -> bool:
        return same_value(leaf, self.value)


@dataclass(frozen=True, slots=True)
class Bound:
    """A part of a call's result that later events get from a register."""

    form: Any
    register: Register | None
    storage: Register | None = None

    def accept(self, leaf: Any, registers: Registers) -> bool:
        if form_of(leaf) != self.form:
            return False
        if self.register is not None:
            registers[self.register.index] = leaf
        if self.storage is not None:
            registers[self.storage.index] = ref_of(leaf)[0]
        return True


@dataclass(slots=True)
class Call:
    function: Callable[..., Any]
    args: tuple[Template, ...]
    kwargs: tuple[tuple[str, Template], ...] = ()
    modes: Local | None = None
    """Unless they are those of the function's own caller."""
    outcome: tuple[Expected | Bound, ...] = ()
    site: RawSource | None = field(default=None, compare=False)
    may_differ: bool = field(default=False, compare=False)
    """Whether another outcome is to be expected. Nothing that cannot be undone comes before."""
    alive: frozenset[int] | None = field(default=None, compare=False)
    """If it launches the pending work, the registers of the storages that are alive then."""

    def perform(self, registers: Registers) -> bool:
        """Says whether the outcome is the same."""
        args = [arg.build(registers) for arg in self.args]
        kwargs = {name: value.build(registers) for name, value in self.kwargs}
        if self.modes is None:
            result = self.function(*args, **kwargs)
        else:
            with applied(self.modes):
                result = self.function(*args, **kwargs)
        leaves = list(leaves_of(result))
        return len(leaves) == len(self.outcome) and all(
            [part.accept(leaf, registers) for part, leaf in zip(self.outcome, leaves, strict=True)]
        )


@dataclass(slots=True)
class Writes:
    """Changes to Python objects. Each has a place, its holder, a key and the new value."""

    changes: tuple[tuple[Place, Register, Any, Template], ...]
    site: RawSource | None = field(default=None, compare=False)

    def perform(self, registers: Registers) -> bool:
        with torch._C.DisableTorchFunctionSubclass():
            for place, holder, key, value in self.changes:
                place.write(registers[holder.index], key, value.build(registers))
        return True

    def undoing(self, registers: Registers) -> list[Callable[[], None]]:
        held = [(place, registers[holder.index], key) for place, holder, key, _ in self.changes]
        return [place.undoing(holder, key) for place, holder, key in held]
