"""Counts what a GPU would launch, from the optimized HLO text of XLA's compiler."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|(?:bf|[fsuc])(\d+)\w*)\[([\d,]*)\]")
_CALLED = re.compile(
    r"(?:calls|to_apply|body|condition|_computations?)=(\{[^}]*\}|%[\w.-]+)",
)
_NAME = re.compile(r"%([\w.-]+)")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_TARGET = re.compile(r'custom_call_target="([^"]*)"')
_LOCATION = re.compile(r'op_name="([^"]*)"')

#: These only name memory or order the work, and launch nothing.
_FREE = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast"),
    *("opt-barrier", "after-all", "add-dependency"),
}
_CALLS = {"while", "conditional", "call", "async-start"}
#: These read as many elements of their first operand as they return.
_SELECTING = {"slice", "dynamic-slice", "gather"}
#: A part of the result of these may need all of an operand.
_SPREADING = {"broadcast", "dot", "convolution", "reduce-window"}
#: These write one operand, which is at this position, into the first.
_UPDATES = {"dynamic-update-slice": 1, "scatter": 2}
#: The type of each of these is a tuple of its operands and its results.
_RETURNING_OPERANDS = {"all-gather-start", "collective-permute-start", "reduce-scatter-start"}
#: A library call's last result, which it may not touch at all.
_WORKSPACE = re.compile(r", [su]8\[\d+\]\S*\)$")


class _Instruction(NamedTuple):
    name: str
    type: str
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def nbytes(self) -> int:
        return nbytes(self.type)

    @property
    def called(self) -> list[str]:
        return [name for x in _CALLED.findall(self.attributes) for name in _NAME.findall(x)]


_Computation = dict[str, _Instruction]


class Kernel(NamedTuple):
    name: str
    kind: str
    """XLA's opcode, or the library function that it calls."""
    type: str
    """Of its results, as XLA writes it."""
    nbytes: int
    """What one launch reads and writes."""
    launches: int
    """A loop whose length is not known counts as one turn."""


class Launches(NamedTuple):
    kernels: list[Kernel]
    loops: int

    @property
    def total(self) -> int:
        return sum(kernel.launches for kernel in self.kernels)

    @property
    def nbytes(self) -> int:
        return sum(kernel.nbytes * kernel.launches for kernel in self.kernels)


def launches(hlo: str) -> Launches:
    computations, entry = _parse(hlo)
    found = list(_walk(computations, entry, 1))
    loops = sum(x.opcode == "while" for body in computations.values() for x in body.values())
    return Launches(found, loops)


def nbytes(type_: str) -> int:
    """Of an array or a tuple, as XLA writes its type."""
    return sum(
        math.prod(map(int, filter(None, dims.split(",")))) * int(bits or 8) // 8
        for bits, dims in _ARRAY.findall(type_)
    )


def _parse(hlo: str) -> tuple[dict[str, _Computation], str]:
    computations: dict[str, _Computation] = {}
    body: _Computation = {}
    entry = ""
    for line in hlo.splitlines():
        if header := _COMPUTATION.match(line):
            body = computations[header[2]] = {}
            entry = header[2] if header[1] else entry
        elif parts := _INSTRUCTION.match(line):
            name, type_, opcode, operands, rest = parts.groups()
            body[name] = _Instruction(name, type_, opcode, _NAME.findall(operands), rest)
    return computations, entry


def _walk(computations: dict[str, _Computation], name: str, times: int) -> Iterator[Kernel]:
    body = computations.get(name, {})
    for x in body.values():
        if x.opcode in _CALLS or (x.opcode.endswith("-start") and "calls=" in x.attributes):
            trips = _TRIPS.search(x.attributes)
            for callee in x.called:
                yield from _walk(computations, callee, times * int(trips[1] if trips else 1))
        elif x.opcode not in _FREE and not x.opcode.endswith("-done"):
            target = _TARGET.search(x.attributes)
            fused = computations[x.called[0]] if x.opcode == "fusion" else _alone(x, body)
            nbytes = _bytes_moved(fused)
            yield Kernel(x.name, target[1] if target else x.opcode, x.type, nbytes, times)


class Makeup(NamedTuple):
    """What an instruction that can be launched was made of."""

    kind: str
    locations: list[str]
    """Those of our instructions, with that of a product first."""
    inner: set[str]
    """The instructions that it launches, if it is a loop, a branch or a call."""


def makeups(hlo: str) -> dict[str, Makeup]:
    """By name. What XLA has added to a loop takes the loop's location."""
    computations, entry = _parse(hlo)
    found: dict[str, Makeup] = {}

    def parts(x: _Instruction) -> Iterator[_Instruction]:
        yield x
        for name in x.called:
            for inner in computations.get(name, {}).values():
                yield from parts(inner)

    def visit(name: str, outer: list[str]) -> set[str]:
        launched = set[str]()
        for x in computations.get(name, {}).values():
            chief_first = sorted(parts(x), key=lambda x: x.opcode not in ("dot", "convolution"))
            located = (_LOCATION.findall(part.attributes) for part in chief_first)
            locations = [*dict.fromkeys(place for places in located for place in places)] or outer
            callees = x.called if x.opcode in _CALLS else ()
            own = _LOCATION.findall(x.attributes) or outer
            inner = set[str]().union(*(visit(callee, own) for callee in callees))
            found[x.name] = Makeup(x.opcode, locations, inner)
            launched |= {x.name, *inner}
        return launched

    visit(entry, [])
    return found


def _alone(x: _Instruction, body: _Computation) -> _Computation:
    """An instruction as a fusion of its own."""
    if x.opcode == "custom-call":
        x = x._replace(type=_WORKSPACE.sub(")", x.type))
    elif x.opcode in _RETURNING_OPERANDS:
        x = x._replace(operands=[])
    return {name: body[name]._replace(opcode="parameter") for name in x.operands} | {x.name: x}


def _bytes_moved(body: _Computation) -> int:
    """A slice reads only what it returns, and an update in place writes only its own part."""

    def source(name: str) -> _Instruction:
        x = body[name]
        return source(x.operands[0]) if x.opcode == "bitcast" else x

    root = source(next(reversed(body)))
    results = [*map(source, root.operands)] if root.opcode == "tuple" else [root]
    written = {x.name: x.nbytes for x in results}
    #: The share of each value that is read.
    shares = defaultdict(float, dict.fromkeys(written, 1.0))
    for x in reversed(body.values()):
        share = min(shares[x.name], 1.0)
        for position, name in enumerate(() if x.opcode == "parameter" else x.operands):
            whole = max(body[name].nbytes, 1)
            is_in_place = position == 0 and x in results and source(name).opcode == "parameter"
            if is_in_place and x.opcode in _UPDATES:
                written[x.name] = min(body[x.operands[_UPDATES[x.opcode]]].nbytes, whole)
                shares[name] += written[x.name] / whole * (x.opcode == "scatter")
            elif position == 0 and x.opcode in _SELECTING:
                shares[name] += share * x.nbytes / whole
            else:
                shares[name] += math.ceil(share) if x.opcode in _SPREADING else share
    parameters = (x for x in body.values() if x.opcode == "parameter")
    return sum(written.values()) + sum(round(min(shares[x.name], 1) * x.nbytes) for x in parameters)
