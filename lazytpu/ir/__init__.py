"""The aten-level IR: types, op signatures, functions and source lines. It has no mutation."""

from lazytpu.ir.function import Function, Node
from lazytpu.ir.op import Literal, NumberRef, Op, OperandRef, ResultRef
from lazytpu.ir.recording import Recording
from lazytpu.ir.source import Source
from lazytpu.ir.types import Layout, TensorType

__all__ = [
    "Function",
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
