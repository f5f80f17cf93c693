"""Recipes for the objects that a call passes on, stores or returns.

A replay keeps its objects in a list of registers. The first hold what the guards found.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from lazytpu.ir import Layout
from lazytpu.record.tensor import wrap
from lazytpu.replay.guards import opaque, places

Registers = list[Any]


class Template(Protocol):
    def build(self, registers: Registers) -> Any: ...


@dataclass(frozen=True, slots=True)
class Register:
    index: int

    def build(self, registers: Registers) -> Any:
        return registers[self.index]


@dataclass(frozen=True, slots=True)
class Constant:
    value: Any

    def build(self, registers: Registers) -> Any:
        return self.value


@dataclass(frozen=True, slots=True)
class Frozen:
    """A tuple, a frozen set or a slice."""

    cls: type
    items: tuple[Template, ...]

    def build(self, registers: Registers) -> Any:
        items = [item.build(registers) for item in self.items]
        if self.cls is slice:
            return slice(*items)
        return opaque.native_base(self.cls).__new__(self.cls, items)  # type: ignore[call-overload]


@dataclass(frozen=True, slots=True)
class NewTensor:
    register: Register
    storage: Register
    layout: Layout
    offset: int

    def build(self, registers: Registers) -> Any:
        tensor = wrap((registers[self.storage.index], self.layout, self.offset))
        registers[self.register.index] = tensor
        return tensor


@dataclass(frozen=True, slots=True)
class NewLeaf:
    """A new tensor that requires its gradient."""

    tensor: NewTensor
    grad: Template

    def build(self, registers: Registers) -> Any:
        tensor = self.tensor.build(registers).requires_grad_()
        tensor.grad = self.grad.build(registers)
        return tensor


@dataclass(frozen=True, slots=True)
class HostCopy:
    """A CPU tensor that is the same on every call."""

    register: Register
    tensor: torch.Tensor

    def build(self, registers: Registers) -> Any:
        registers[self.register.index] = tensor = self.tensor.clone()
        return tensor


@dataclass(frozen=True, slots=True)
class NewObject:
    """A container, or an instance of a class that is written in Python. No `__init__` runs."""

    register: Register
    cls: type
    contents: tuple[Template, ...]
    attributes: tuple[tuple[str, Template], ...]
    fields: tuple[tuple[Any, Template], ...]
    namespace: Register | None
    """For its `__dict__`."""

    def build(self, registers: Registers) -> Any:
        made = opaque.native_base(self.cls).__new__(self.cls)  # type: ignore[call-overload]
        registers[self.register.index] = made
        for descriptor, value in self.fields:
            places.FIELD.write(made, descriptor, value.build(registers))
        if self.contents:
            places.fill(made, [item.build(registers) for item in self.contents])
        if self.namespace is not None:
            registers[self.namespace.index] = namespace = object.__getattribute__(made, "__dict__")
            namespace.update([(name, value.build(registers)) for name, value in self.attributes])
        return made


def parts_of(item: Any) -> list[Any] | None:
    """Those of a template or an event that count in a comparison. `None` for a plain value."""
    if type(item) is tuple or type(item) is list:
        return list(item)
    if type(item) is Constant or not type(item).__module__.startswith(__package__):
        return None
    return [getattr(item, each.name) for each in dataclasses.fields(item) if each.compare]


def registers_in(item: Any) -> Iterator[int]:
    if type(item) is Register:
        yield item.index
    else:
        for part in parts_of(item) or ():
            yield from registers_in(part)
