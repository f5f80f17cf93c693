"""Leaves outputs of a step pending: the nodes that make them go onto the next tape."""

from collections.abc import Container, Sequence

from lazytpu.ir import Function, Node, primitives
from lazytpu.ir.editing import Editor


def defer(
    editor: Editor, positions: Sequence[int], inner: Container[int], donors: Container[int | None]
) -> tuple[Function, list[int]]:
    """Takes these outputs out of the function. Gives the *recipe* that makes them, and its sources.

    The recipe repeats the nodes that make `inner` values. What else it reads must outlive the step,
    and so becomes a further output, unless it is one already or an input that stays as it is.
    """
    function = editor.function
    makers = {value: node for node in function.nodes for value in node.results}
    deferred = [function.outputs[i] for i in positions]
    nodes: dict[int, Node] = {}
    waiting = list(deferred)
    while waiting:
        node = makers[waiting.pop()]
        if node.value not in nodes and node.op.target != primitives.INPUT:
            nodes[node.value] = node
            waiting += [x for x in node.operands if x in inner]
    recipe = Function.of([x for x in function.nodes if x.value in nodes], deferred)
    outputs = [x for i, x in enumerate(function.outputs) if i not in positions]
    there = {*outputs, *(x for x in function.inputs if x not in donors)}
    sources = outputs + [x for x in recipe.inputs if x not in there]
    editor.made = list(function.nodes)
    editor.finish(sources)
    return recipe, sources
