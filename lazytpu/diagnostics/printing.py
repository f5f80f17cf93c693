"""The text form of a graph, which reads like short Python."""

import itertools
import keyword
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lazytpu.diagnostics.view_text import view_text
from lazytpu.ir import locations, primitives
from lazytpu.ir.function import Function, Node
from lazytpu.ir.op import Literal, NumberRef, Op, OperandRef
from lazytpu.ir.source import BACKWARD, Line, Source

VARIABLE, PARAMETER, BUFFER, GRADIENT, STATE = "", "parameter", "buffer", "gradient", "state"

_LONGEST_LIST, _LONGEST_FOREACH = 6, 2
_COMMENT_COLUMN = 60
#: Arguments that say nothing which the result's type does not.
_UNSHOWN = {"device", "layout", "pin_memory", "memory_format", "generator", "dtype"}
#: PyTorch names these after the kernel that it would run, and none of those runs here.
_PLAIN_NAMES = re.compile(r"^_+(thnn_fused_)?|^native_")


class Name(NamedTuple):
    text: str
    role: str = VARIABLE


class Scope(NamedTuple):
    """A module, by its place in its model."""

    path: tuple[str, ...]
    """The model's own name, then one attribute for each level."""
    text: str


@dataclass
class Labels:
    """What the user would call a graph's parts. All are by value, and any may be missing."""

    names: dict[int, Name] = field(default_factory=dict)
    scopes: dict[int, Scope] = field(default_factory=dict)
    shardings: dict[int, str] = field(default_factory=dict)
    mesh: str = ""


def op_name(op: Op) -> str:
    """`add` for `aten.add.Tensor`."""
    parts = op.name.split(".")
    if len(parts) < 3:
        return op.name
    return (
        _PLAIN_NAMES.sub("", parts[1]) if parts[0] in ("aten", "lazytpu") else ".".join(parts[:2])
    )


class Listing:
    """A graph with a name for each value and a source line for each op."""

    def __init__(self, graph: Function, labels: Labels) -> None:
        self.graph, self.labels, self.types = graph, labels, graph.types
        self._inputs = graph.inputs
        resolve = locations.Resolver()
        self._sources = {node.value: resolve(node.source) for node in graph.nodes if node.source}
        self.ops: list[Node] = []
        #: A view is read anew at each use. Each repeat is shown as the first.
        self._repeats: dict[int, int] = {}
        views: dict[Any, int] = {}
        for node in graph.nodes:
            if node.op.target == primitives.VIEW:
                first = views.setdefault((node.op, node.operands, *node.numbers), node.value)
                if first != node.value:
                    self._repeats[node.value] = first
                    continue
            if node.op.target != primitives.INPUT:
                self.ops.append(node)
        self.used = {*graph.outputs, *(value for node in self.ops for value in node.operands)}
        self.used.update(self._repeats.values())
        #: Where `backward()` is called. Backward ops with no forward line have these places.
        self.backward_calls = {
            locations.key_of(node.source)
            for node, after in itertools.pairwise(self.ops)
            if op_name(node.op) == "ones_like" and after.phase == BACKWARD
        }
        self.names = self._identifiers()

    def phase(self, node: Node) -> str:
        """The seed of a backward pass is made before the pass starts, but belongs to it."""
        in_call = self.backward_calls and locations.key_of(node.source) in self.backward_calls
        return BACKWARD if in_call else node.phase

    def source(self, node: Node) -> Source | None:
        return self._sources.get(node.value)

    def innermost_line(self, node: Node) -> Line | None:
        """The line that best says what the op is for: in a library's model, the library's."""
        source = self.source(node)
        if source is None:
            return None
        return (node.value in self.labels.scopes and source.library_line) or source.line

    def type_text(self, value: int) -> str:
        sharding = self.labels.shardings.get(value)
        return f"{self.types[value]} @ {sharding}" if sharding else str(self.types[value])

    def _identifiers(self) -> dict[int, str]:
        names: dict[int, str] = {}
        taken: set[str] = set()
        counts = {"input": 0, "v": 0}
        inputs = set(self._inputs)
        for value in self.types:
            name = self.labels.names.get(value)
            if value in self._repeats:
                text = names[self._repeats[value]]
            elif name and (value in inputs or name.role in (VARIABLE, GRADIENT)):
                text = re.sub(r"\W+", "_", name.text)
                if not text.isidentifier() or re.fullmatch(r"(v|input)\d+", text):
                    text = f"_{text}"
                while text in taken or keyword.iskeyword(text):
                    text += "_"
                taken.add(text)
            elif value in self.used:
                stem = "input" if value in inputs else "v"
                text = f"{stem}{counts[stem]}"
                counts[stem] += 1
            else:
                text = "_"
            names[value] = text
        return names

    def lines(self, most_listed: int | None = None) -> Iterator[str]:
        """`most_listed` cuts the lists of inputs and outputs short."""
        if self.labels.mesh:
            yield f"# on {self.labels.mesh}"
        if not self._inputs:
            yield "def step():"
        else:
            yield "def step("
            items = [(f"{self.names[v]}: {self.type_text(v)}", v) for v in self._inputs]
            yield from self._list(items, "    ", most_listed)
            yield "):"
        yield from self._body()
        outputs = [(self.names[value], value) for value in self.graph.outputs]
        if any(self._note(value) for _, value in outputs) or len(outputs) > _LONGEST_LIST:
            yield "    return ("
            yield from self._list(outputs, "        ", most_listed)
            yield "    )"
        else:
            yield f"    return {', '.join(text for text, _ in outputs)}".rstrip()

    def _list(self, items: list[tuple[str, int]], indent: str, most: int | None) -> Iterator[str]:
        for text, value in items[:most]:
            yield _commented(f"{indent}{text},", self._note(value))
        if most is not None and len(items) > most:
            yield f"{indent}# and {len(items) - most:,} more"

    def _note(self, value: int) -> str:
        name = self.labels.names.get(value)
        if name is None or name.text == self.names[value]:
            return name.role if name else ""
        return f"{name.role} {name.text}".strip()

    def _body(self) -> Iterator[str]:
        phase, line = None, None
        for node in self.ops:
            source = self.source(node)
            if source is None:
                yield f"    {self.statement(node)}"
                continue
            if self.phase(node) != phase:
                if phase is not None:
                    yield ""
                phase, line = self.phase(node), None
                yield f"    # ---- {phase} ----"
            if line != (line := self.innermost_line(node)) and line and line.text:
                yield f"    # >>> {locations.printable(line.text)}"
            place = locations.short(source.line)
            if source.library_line:
                place += f" > {locations.short(source.library_line)}"
            if scope := self.labels.scopes.get(node.value):
                place += f" in {scope.text}"
            yield _commented(f"    {self.statement(node)}", place)

    def statement(self, node: Node) -> str:
        values = list(node.results)
        if len(values) > _longest_list(node.op):
            targets = (
                f"{self.names[values[0]]}, ..., {self.names[values[-1]]}: {len(values)} tensors"
            )
        else:
            targets = ", ".join(
                f"{self.names[v]}: {self.type_text(v)}" if v in self.used else "_" for v in values
            )
        return f"{targets or '_'} = {self._call(node)}"

    def _call(self, node: Node) -> str:
        op = node.op
        operands = [self.names[value] for value in node.operands]
        if op.target in (primitives.VIEW, primitives.WRITE):
            window = operands[0] + view_text(op.args[-3], op.args[-2], node.numbers[0])
            return window if op.target == primitives.VIEW else f"write({window}, {operands[1]})"
        if op.target in (primitives.CAST, primitives.GROW, primitives.SHARD):
            return f"{op.name}({operands[0]})"

        def show(arg: Any) -> str:
            if isinstance(arg, OperandRef):
                return operands[arg.index]
            if isinstance(arg, NumberRef):
                return constant_text(node.numbers[arg.index])
            if isinstance(arg, list | tuple):
                if len(arg) > _longest_list(op) and not isinstance(arg[0], int):
                    return f"[{show(arg[0])}, ..., {show(arg[-1])}]"
                return f"[{', '.join(map(show, arg))}]"
            return constant_text(arg)

        shown: list[str] = []
        by_name = False
        for index, (name, arg, default) in enumerate(arguments_of(op)):
            text = show(arg)
            if name in _UNSHOWN or (default is not REQUIRED and text == show(default)):
                by_name = True
                continue
            first = arg[0] if isinstance(arg, list | tuple) and arg else arg
            plain = index < 2 and name != "dim" and default is REQUIRED
            by_name = by_name or name in op.kwargs or not (plain or isinstance(first, OperandRef))
            shown.append(f"{name}={text}" if by_name else text)
        return f"{op_name(op)}({', '.join(shown)})"


def _longest_list(op: Op) -> int:
    return _LONGEST_FOREACH if "_foreach_" in op.name or "_fused_" in op.name else _LONGEST_LIST


REQUIRED = object()


def arguments_of(op: Op) -> Iterator[tuple[str, Any, Any]]:
    """Each argument's name, template and default, which is `REQUIRED` if it has none."""
    schema = getattr(op.target, "_schema", None)
    if schema is None:
        yield from ((str(index), arg, REQUIRED) for index, arg in enumerate(op.args))
        yield from ((name, arg, REQUIRED) for name, arg in op.kwargs.items())
        return
    positional = iter(op.args)
    for argument in schema.arguments:
        arg = op.kwargs.get(argument.name) if argument.kwarg_only else next(positional, None)
        default = argument.default_value if argument.has_default_value() else REQUIRED
        yield argument.name, arg, default


def constant_text(value: Any) -> str:
    if isinstance(value, Literal):
        value = value.value
    if isinstance(value, float):
        text = f"{value:.6g}"
        return repr(value) if float(text) == value else text
    if isinstance(value, torch.Tensor):
        return f"tensor({list(value.shape)})"
    return locations.printable(repr(value))


def _commented(code: str, comment: str) -> str:
    return f"{code:<{_COMMENT_COLUMN - 2}}  # {comment}" if comment else code
