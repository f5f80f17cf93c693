"""The aten-level graph: types, op signatures, nodes and source lines. It has no mutation."""

from lazytpu.ir.graph import Graph, Node, Recording
from lazytpu.ir.op import Literal, NumberRef, Op, OperandRef, ResultRef
from lazytpu.ir.source import Source
from lazytpu.ir.types import Layout, TensorType

__all__ = [
    "Graph",
    "Layout",
    "Literal",
    "Node",
    "NumberRef",
    "Op",
    "OperandRef",
    "Recording",
    "ResultRef",
    "Source",
    "TensorType",
]
