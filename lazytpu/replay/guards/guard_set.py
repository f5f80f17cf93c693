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
from lazytpu.replay.plans.code import Module, Register

#: In a path, what follows this starts from a variable. What precedes it only led to its function.
VARIABLE = "\0"
HELPERS = {
    **{"dereference": weakref.ref.__call__, "referents": gc.get_referents},
    **{"MISSING": places.MISSING, "contents_of": places.contents_of, "field": places.FIELD.read},
    **{"form_of": kinds.form_of, "namespace_of": kinds.namespace_of, "packed": kinds.packed},
}
_LONGEST_INLINED = 200
_IN_MODULE = re.compile(r"(?:\._\w+s|\['_\w+s'\])\['(\w+)'\]")


class Guard(NamedTuple):
    """One line of the function. In `source`, `{0}` is the node's object and `{1}` the operand."""

    source: str
    node: int
    operand: Any
    target: int | None
    """The node that gets the value of `source`. Without one, the guard fails if that is true."""


class GuardSet:
    """Its first three nodes are the call's arguments, its keywords, and the function."""

    def __init__(self, guards: list[Guard], paths: list[str], distinct: Sequence[int]) -> None:
        self._guards, self.paths, self._distinct = guards, paths, distinct
        #: The nodes whose objects `check` returns.
        self.wanted: set[Register] = set()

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
        named = self.wanted | {x.operand for x in self._guards if type(x.operand) is Register}
        tables = self._hook_tables() - named
        guards = [x for x in self._guards if x.node not in tables or x.source == "{0}"]
        distinct = [node for node in self._distinct if node not in tables]
        uses = collections.Counter(x.node for x in guards for _ in range(x.source.count("{0}")))
        uses.update([*named, *distinct] * 2)
        for source, node, operand, target in guards:
            text = source.format(inlined.get(node, f"n{node}"), module.spell(operand))
            if target is not None and uses[target] == 1 and len(text) < _LONGEST_INLINED:
                inlined[target] = text
            else:
                lines.append(f"if {text}: return" if target is None else f"n{target} = {text}")
        ids = f"{{*map(id, ({''.join(f'n{node}, ' for node in distinct)}))}}"
        found = (f"n{i}" if i in self.wanted else "None" for i in range(len(self.paths)))
        lines += [f"if len({ids}) < {len(distinct)}: return", f"return [{', '.join(found)}]"]
        return module.define("n0, n1, n2", *lines)

    def _hook_tables(self) -> set[int]:
        """Half of a model's objects are tables of hooks, and a run only finds them empty."""
        tables = {x.node for x in self._guards if x.operand is collections.OrderedDict}
        others = {x.node for x in self._guards if x.source not in ("{0}", "type({0}) is not {1}")}
        return tables & {x.node for x in self._guards if x.source == "{0}"} - others

    def failure(self, given: Sequence[Any]) -> tuple[int, str]:
        """How many guards hold, in the order of the run's reads, and what the next one finds."""
        found, names = dict(enumerate(given)), functools.cache(lambda x: describe(self.paths[x]))
        for i, (source, node, operand, target) in enumerate(self._guards):
            is_alias = type(operand) is Register
            try:
                value = _evaluator(source)(found.get(node), found[operand] if is_alias else operand)
            except Exception:
                return i, f"{names(node)} changed" if target is None else f"{names(target)} is gone"
            if target is not None:
                found[target] = value
            elif value and is_alias and " is not " in source:
                return i, f"{names(node)} is no longer {names(operand)}"
            elif value and source.startswith("{1}") and type(operand) is str:
                return i, f"{describe(f'{self.paths[node]}.{operand}')} came or went"
            elif value:
                return i, f"{names(node)} changed{_transition(source, operand, found[node])}"
        first: dict[int, int] = {}
        for node in self._distinct:
            if (other := first.setdefault(id(found[node]), node)) != node:
                return len(self._guards), f"{names(node)} is now {names(other)} too"
        return 0, "what it reads changed"


@functools.cache
def _evaluator(source: str) -> Callable[[Any, Any], Any]:
    return Module("", HELPERS).define("a, b", f"return {source.format('a', 'b')}")


def describe(path: str) -> str:
    path = _IN_MODULE.sub(r".\1", path.rpartition(VARIABLE)[2])
    return f"`{locations.clipped(locations.printable(path), 120)}`"


def _transition(source: str, expected: Any, found: Any) -> str:
    """For a guard that compares an object, its type or its layout."""
    if not source.startswith(("{0} is", "{0} !=", "type(", "{0}[1]")):
        return ""
    before, after = _shown(expected), _shown(_evaluator(source.split()[0])(found, None))
    return f" from {before} to {after}" if before and after else ""


def _shown(value: Any) -> str | None:
    if isinstance(value, type | Layout):
        return locations.printable(value.__name__ if isinstance(value, type) else str(value.type))
    is_plain = value is places.MISSING or type(value) in (type(None), bool, int, float, str)
    return locations.clipped(locations.printable(repr(value)), 40) if is_plain else None
