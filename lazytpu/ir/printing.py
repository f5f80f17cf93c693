"""The text form of a graph, which reads like short Python."""

import os
from typing import Any

from lazytpu.ir.graph import Graph, Node
from lazytpu.ir.op import Literal, NumberRef, OperandRef
from lazytpu.ir.primitives import INPUT
from lazytpu.ir.source import Source


def format_graph(graph: Graph) -> str:
    names = {value: f"v{index}" for index, value in enumerate(graph.types())}
    inputs = ", ".join(f"{names[n.value]}: {n.op.results[0].type}" for n in graph.inputs)
    lines = [f"def graph({inputs}):"]
    lines += [f"    {_statement(n, names)}" for n in graph.nodes if n.op.target != INPUT]
    lines.append(f"    return {', '.join(names[value] for value in graph.outputs)}".rstrip())
    return "\n".join(lines)


def _statement(node: Node, names: dict[int, str]) -> str:
    def show(arg: Any) -> str:
        if isinstance(arg, OperandRef):
            return names[node.operands[arg.index]]
        if isinstance(arg, NumberRef):
            return repr(node.numbers[arg.index])
        if isinstance(arg, list | tuple):
            return f"[{', '.join(map(show, arg))}]"
        return repr(arg.value if isinstance(arg, Literal) else arg)

    op = node.op
    arguments = [*map(show, op.args), *(f"{key}={show(arg)}" for key, arg in op.kwargs.items())]
    results = zip(node.results, op.results, strict=True)
    targets = ", ".join(f"{names[value]}: {layout.type}" for value, layout in results)
    text = f"{targets or '_'} = {op.name}({', '.join(arguments)})"
    if node.source is None:
        return text
    line = Source.resolve(node.source).line
    return f"{text}  # {os.path.basename(line.file)}:{line.number}"
