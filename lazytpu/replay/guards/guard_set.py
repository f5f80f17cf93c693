"""A run's guards as one flat function, which follows the run's reads again from a new call."""

import collections
import functools
import gc
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from lazytpu.ir import Layout, locations
from lazytpu.replay.guards import kinds, places
from lazytpu.replay.guards.places import MISSING
from lazytpu.replay.plans.code import Module, Register

#: In a path, what follows this starts from a variable. What precedes it only led to its function.
VARIABLE = "\0"

HELPERS = {
    "dereference": weakref.ref.__call__,
    "referents": gc.get_referents,
    "MISSING": MISSING,
    "contents_of": places.contents_of,
    "field": places.FIELD.read,
    "form_of": kinds.form_of,
    "namespace_of": kinds.namespace_of,
    "packed": kinds.packed,
}


class Guard(NamedTuple):
    """One line of the function. In `source`, `{0}` is the node's object and `{1}` the operand."""

    source: str
    node: int
    operand: Any
    target: int | None
    """The node that gets the value of `source`. Without one, the guard fails if that is true."""


class Failure(NamedTuple):
    guard: int
    found: Any


class GuardSet:
    """Its first three nodes are the call's arguments, its keywords, and the function."""

    def __init__(
        self, guards: Sequence[Guard], paths: Sequence[str], distinct: Sequence[int]
    ) -> None:
        self._guards, self.paths, self._distinct = guards, paths, distinct
        #: The nodes whose objects `check` returns.
        self.wanted: set[int] = set()

    def check(self, given: Sequence[Any]) -> list[Any] | None:
        """The wanted objects, each at its node's index, if all guards hold."""
        try:
            with torch._C.DisableTorchFunctionSubclass():  # or each getter would look for it
                return self._function(*given)
        except Exception:  # an object of another kind is on a path
            return None

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        """A read that only one guard uses is written into that guard."""
        module, lines, inlined = Module("n{}", HELPERS), [], dict[int, str]()
        tables = self._hook_tables()
        guards = [x for x in self._guards if x.node not in tables or x.source == "{0}"]
        distinct = [node for node in self._distinct if node not in tables]
        uses = collections.Counter(x.node for x in guards for _ in range(x.source.count("{0}")))
        named = {*self.wanted, *distinct, *self._operands()}
        for source, node, operand, target in guards:
            text = source.format(inlined.get(node, f"n{node}"), module.spell(operand))
            if target is None:
                lines.append(f"if {text}: return")
            elif uses[target] == 1 and target not in named and len(text) < _LONGEST_INLINED:
                inlined[target] = text
            else:
                lines.append(f"n{target} = {text}")
        ids = f"{{*map(id, ({''.join(f'n{node}, ' for node in distinct)}))}}"
        found = (f"n{i}" if i in self.wanted else "None" for i in range(len(self.paths)))
        lines += [f"if len({ids}) < {len(distinct)}: return", f"return [{', '.join(found)}]"]
        return module.define("n0, n1, n2", lines)

    def _operands(self) -> set[int]:
        return {x.operand.index for x in self._guards if type(x.operand) is Register}

    def _hook_tables(self) -> set[int]:
        """Half of a model's objects are tables of hooks, and a run only finds them empty."""
        tables = {x.node for x in self._guards if x.operand is collections.OrderedDict}
        tables &= {x.node for x in self._guards if x.source == "{0}"}
        others = {x.node for x in self._guards if x.source not in ("{0}", "type({0}) is not {1}")}
        return tables - others - self.wanted - self._operands()

    def first_failure(self, given: Sequence[Any]) -> Failure:
        """By the guards one at a time, in the order of the run's reads."""
        found = dict(enumerate(given))
        for i, (source, node, operand, target) in enumerate(self._guards):
            try:
                other = found[operand.index] if type(operand) is Register else operand
                value = _evaluator(source)(found.get(node), other)
                if target is not None:
                    found[target] = value
                elif value:
                    return Failure(i, found[node])
            except Exception:
                return Failure(i, _UNREACHED)
        return Failure(len(self._guards), [found[node] for node in self._distinct])

    def explain(self, failure: Failure) -> str:
        if failure.guard == len(self._guards):
            first: dict[int, int] = {}
            for node, found in zip(self._distinct, failure.found, strict=True):
                if (other := first.setdefault(id(found), node)) != node:
                    return f"{self.describe(node)} is now {self.describe(other)} too"
        source, node, expected, target = self._guards[failure.guard]
        if target is not None:
            return f"{self.describe(target)} is gone"
        if type(expected) is Register and " is not " in source:
            return f"{self.describe(node)} is no longer {self.describe(expected.index)}"
        if source.startswith("{1}") and type(expected) is str:
            return f"{describe(f'{self.paths[node]}.{expected}')} came or went"
        if source.startswith("{0}[1]") and failure.found is not _UNREACHED:
            return f"{self.describe(node)} {transition(expected, failure.found[1])}"
        found = type(failure.found) if source.startswith("type(") else failure.found
        is_direct = source.startswith(("{0} is", "{0} !=", "type(")) and found is not _UNREACHED
        return f"{self.describe(node)} {transition(expected, found) if is_direct else 'changed'}"

    def describe(self, node: int) -> str:
        return describe(self.paths[node])


_UNREACHED: Any = object()
_LONGEST_INLINED = 200
_IN_MODULE = re.compile(r"(?:\._\w+s|\['_\w+s'\])\['(\w+)'\]")


@functools.cache
def _evaluator(source: str) -> Callable[[Any, Any], Any]:
    return Module("", HELPERS).define("a, b", [f"return {source.format('a', 'b')}"])


def describe(path: str) -> str:
    path = _IN_MODULE.sub(r".\1", path.rpartition(VARIABLE)[2])
    return f"`{locations.clipped(locations.printable(path), 120)}`"


def transition(old: Any, new: Any) -> str:
    before, after = map(_shown, (old, new))
    return f"changed from {before} to {after}" if before and after else "changed"


def _shown(value: Any) -> str | None:
    if isinstance(value, type):
        return locations.printable(value.__name__)
    if type(value) is Layout:
        return str(value.type)
    is_plain = value is MISSING or type(value) in (type(None), bool, int, float, str)
    return locations.clipped(locations.printable(repr(value)), 40) if is_plain else None
