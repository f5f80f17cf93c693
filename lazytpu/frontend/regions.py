"""Records a whole FX graph as one node. It is traced once for each signature of its inputs."""

import sys
from dataclasses import dataclass
from typing import Any

import torch

from lazytpu.frontend import precision, recording
from lazytpu.frontend.storage import Ref, Storage
from lazytpu.frontend.tape import UntraceableError, state
from lazytpu.frontend.tensor import LazyTPUTensor, whole, wrap
from lazytpu.frontend.tracing import trace
from lazytpu.ir import Layout, Op, OperandRef
from lazytpu.ir.source import capture
from lazytpu.lowering.nodes import rehearse
from lazytpu.lru import LRU


@dataclass(frozen=True, slots=True)
class _Window:
    """An output, as a view of one of the operands or, counting on from them, the results."""

    base: int
    layout: Layout
    offset: int


@dataclass(frozen=True)
class _Traced:
    op: Op | None
    """None if the graph has to run op by op, because it reads values or falls back."""
    outputs: tuple[Any, ...] = ()


class Region:
    def __init__(self, name: str, module: torch.fx.GraphModule) -> None:
        self.name, self.module = name, module
        self.signatures: LRU[_Traced] = LRU(capacity=64)
        #: Such ops see past a tensor into its storage, which a placeholder does not have.
        self.addresses_storage = any("as_strided" in str(n.target) for n in module.graph.nodes)

    def __call__(self, args: list[Any]) -> Any:
        with state.lock:
            state.source = capture(sys._getframe())
            refs = [arg._ref for arg in args if isinstance(arg, LazyTPUTensor)]
            traced = self._signature(args, refs)
            if traced.op is None:
                return self.module(*args)
            value = recording.append(traced.op, refs, [], (), {})
            new_storage = state.tape.new_storage
            bases = [(ref[0], ref[2]) for ref in refs]
            bases += [(new_storage(x, v), 0) for v, x in enumerate(traced.op.results, value)]
        outputs = list(traced.outputs)
        for position, output in enumerate(outputs):
            if type(output) is _Window:
                storage, start = bases[output.base]
                outputs[position] = wrap((storage, output.layout, start + output.offset))
        return outputs

    def _signature(self, args: list[Any], refs: list[Ref]) -> _Traced:
        others = [arg for arg in args if not isinstance(arg, LazyTPUTensor)]
        if (
            state.interceptor
            or any(isinstance(arg, torch.Tensor) for arg in others)
            or (self.addresses_storage and any(ref[1] is not ref[0].layout for ref in refs))
        ):
            return _Traced(None)
        settings = (precision.current("matmul"), precision.current("conv"), repr(others))
        key = (settings, *[ref[1] for ref in refs])
        traced = self.signatures.get(key)
        if traced is None:
            try:
                traced = self._trace(args, refs)
            except UntraceableError:
                traced = _Traced(None)
            self.signatures.put(key, traced)
        return traced

    def _trace(self, args: list[Any], refs: list[Ref]) -> _Traced:
        outputs: list[Any] = []

        def body(placeholders: list[LazyTPUTensor]) -> list[LazyTPUTensor]:
            # A placeholder is packed, so only where the operand is too do their views agree.
            bases = {x._ref[0]: i for i, x in enumerate(placeholders) if x._ref[1] is refs[i][1]}
            remaining = iter(placeholders)
            given = [next(remaining) if isinstance(arg, LazyTPUTensor) else arg for arg in args]
            fresh: list[Storage] = []
            for output in self.module(*given):
                if isinstance(output, LazyTPUTensor):
                    storage, layout, offset = output._ref
                    if storage not in bases:
                        bases[storage] = len(refs) + len(fresh)
                        fresh.append(storage)
                    output = _Window(bases[storage], layout, offset)
                elif isinstance(output, torch.Tensor):
                    raise UntraceableError("it returns a tensor on another device")
                outputs.append(output)
            return [whole(storage) for storage in fresh]

        if any(_works_on_the_host(node) for node in self.module.graph.nodes):
            raise UntraceableError("it computes on another device too")
        with torch.no_grad():
            traced = trace(body, [ref[1] for ref in refs])
        operands = tuple(ref[1].type for ref in refs)
        placeholders = tuple(OperandRef(index) for index in range(len(refs)))
        op = Op(self.name, self.name, operands, args=placeholders, **vars(traced))
        rehearse(op, [])
        return _Traced(op, tuple(outputs))


def _works_on_the_host(node: torch.fx.Node) -> bool:
    """A trace would run such a node once, and keep its result for good."""
    value = node.meta.get("val")
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_random and isinstance(value, torch.Tensor) and value.device.type != "lazytpu"
