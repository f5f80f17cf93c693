"""Records a whole FX graph as one node. It is traced once for each signature of its inputs."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

from lazytpu.ir import Op
from lazytpu.ir.source import capture
from lazytpu.lowering.nodes import lower_on_trial
from lazytpu.lowering.registry import rules
from lazytpu.lru import LRU
from lazytpu.record import barrier_policy, dispatch, recording, rng
from lazytpu.record.regions import bundles
from lazytpu.record.regions.bundles import Contents, SavedView
from lazytpu.record.regions.strides import in_order
from lazytpu.record.tensor import DEVICE_TYPE, LazyTPUTensor, whole
from lazytpu.record.tracing import trace
from lazytpu.tape import precision
from lazytpu.tape.storage import Ref, Storage
from lazytpu.tape.tape import UntraceableError, covers, state

_PURE_NAMESPACES = {"aten", "prims", "profiler", "torch_nn", "_c10d_functional", "_dtensor"}
_ARITHMETIC_ON_SIZES = {"_operator", "builtins", "math", "torch"}
_PURE_HIGHER_ORDER = {
    *("cond", "while_loop", "while_loop_stack_output", "map_impl", "scan", "associative_scan"),
    *("flex_attention", "flex_attention_backward", "invoke_subgraph", "invoke_quant"),
    *("invoke_quant_packed", "foreach_map", "hints_wrapper", "out_dtype", "flex_gemm"),
}


@dataclass(frozen=True)
class _Traced:
    op: Op | None
    """None if the graph has to run op by op, as when it reads values, falls back or has effects."""
    outputs: tuple[Any, ...] = ()
    """Each tensor is a window on an operand or, counting on from them, on a result."""
    saved: Contents | None = None
    draws: int = 0
    """How many random ops it has, with those whose results nothing uses."""


class _Call:
    """A region's arguments. Its operands are the bases in their bundle, and then their tensors."""

    def __init__(self, args: list[Any]) -> None:
        bundle, self.start, self.args = bundles.take_out(args)
        self.contents: Contents | None = bundle.contents if bundle else None
        self.bundled: list[Ref] = bundle.bases if bundle else []
        self.tensors = [arg for arg in self.args if isinstance(arg, LazyTPUTensor)]
        self.refs = self.bundled + [tensor._ref for tensor in self.tensors]

    def with_operands(self, bundled: Sequence[Ref], tensors: Sequence[Any]) -> list[Any]:
        remaining = iter(tensors)
        args = [next(remaining) if isinstance(arg, LazyTPUTensor) else arg for arg in self.args]
        if self.contents:
            args[self.start : self.start] = [window.on(bundled) for window in self.contents.windows]
        return args


class Region:
    def __init__(
        self,
        name: str,
        module: torch.fx.GraphModule,
        run: Callable[..., Any],
        saved_from: int | None,
    ) -> None:
        """`run` calls the module. The outputs from `saved_from` on go only to the backward pass."""
        self.name, self.module, self.run, self.saved_from = name, module, run, saved_from
        self.signatures: LRU[_Traced] = LRU(capacity=64)
        #: Such ops see past a tensor into its storage, which a placeholder does not have.
        self.addresses_storage = any("as_strided" in str(n.target) for n in _calls(module))
        self.is_traceable = all(map(_is_traceable, _calls(module)))
        self.epoch: object = None

    def __call__(self, args: list[Any]) -> Any:
        call = _Call(args)
        with state.lock:
            state.source = capture(sys._getframe())
            self._watch_for_missing_barrier()
            traced = self._signature(call)
            if traced.op is None:
                return self.run(*call.with_operands(call.bundled, call.tensors))
            value = recording.append(traced.op, call.refs, [], (), {})
            if not state.tape.tracing:
                rng.stream.draws += traced.draws - traced.op.random  # the op takes the first key
            new_storage, results = state.tape.new_storage, enumerate(traced.op.results, value)
            bases = call.refs + [(new_storage(layout, v), layout, 0) for v, layout in results]
        if traced.saved is None or _saved_tensors_are_looked_at():
            return _made(traced.outputs, bases)
        outputs = _made(traced.outputs[: self.saved_from], bases)
        outputs += traced.saved.pack(bases, call.tensors + outputs)
        return outputs + _made(traced.outputs[len(outputs) :], bases)

    def _watch_for_missing_barrier(self) -> None:
        tape = state.tape
        if self.epoch is tape.epoch:
            tape.count_folded(len(self.module.graph.nodes))
        if len(tape.entries) >= tape.review_at:
            barrier_policy.review_op((self.name,), lambda: self.saved_from is not None)
        self.epoch = state.tape.epoch

    def _signature(self, call: _Call) -> _Traced:
        others = [arg for arg in call.args if not isinstance(arg, LazyTPUTensor)]
        if (
            dispatch.interceptor
            or not self.is_traceable
            or forward_ad._current_level >= 0  # a gradient may have a tangent
            or not all(isinstance(arg, int | float | None) for arg in others)
            or (self.addresses_storage and any(ref[1] is not ref[0].layout for ref in call.refs))
        ):
            return _Traced(None)
        settings = (precision.settings(), repr(others))
        key = (settings, call.contents, *[ref[1] for ref in call.refs])
        traced = self.signatures.get(key)
        if traced is None:
            try:
                traced = self._trace(call)
            except UntraceableError:
                traced = _Traced(None)
            self.signatures.put(key, traced)
        return traced

    def _trace(self, call: _Call) -> _Traced:
        refs, outputs, drawing = call.refs, list[Any](), list[int]()

        def body(placeholders: list[LazyTPUTensor]) -> list[LazyTPUTensor]:
            bundled = [x._ref for x in placeholders[: len(call.bundled)]]
            returned = self.run(*call.with_operands(bundled, placeholders[len(bundled) :]))
            drawing.extend(node.value for node in state.tape.nodes() if node.op.random)
            # A placeholder is packed, so only where the operand is too do their views agree.
            bases = {x._ref[0]: i for i, x in enumerate(placeholders) if x._ref[1] is refs[i][1]}
            results: list[LazyTPUTensor] = []
            for output in returned:
                if isinstance(output, LazyTPUTensor):
                    storage, layout, offset = output._ref
                    if storage not in bases:
                        bases[storage] = len(refs) + len(results)
                        results.append(_as_result(storage, output))
                    output = SavedView(bases[storage], layout, offset)
                elif isinstance(output, torch.Tensor):
                    raise UntraceableError("it returns a tensor on another device")
                outputs.append(output)
            return results

        with torch.no_grad():
            op = trace(self.name, body, [ref[1] for ref in refs])
        assert op.body is not None
        for node in op.body.nodes:
            if node.op.random:  # it gets the key that it would get op by op
                node.numbers = (*node.numbers[:-2], 0, 1 + drawing.index(node.value))
        lower_on_trial(op, [])
        return _Traced(op, tuple(outputs), self._saved(outputs, len(refs)), len(drawing))

    def _saved(self, outputs: list[Any], operands: int) -> Contents | None:
        if self.saved_from is None:
            return None
        saved = itertools.takewhile(lambda x: type(x) is SavedView, outputs[self.saved_from :])
        return Contents.of(list(saved), operands, outputs[: self.saved_from])


def _as_result(storage: Storage, output: LazyTPUTensor) -> LazyTPUTensor:
    """In the output's own shape where that is all of it, so that reading it records no view."""
    same_elements = output.dtype == storage.layout.dtype and covers(output._ref)
    return output if same_elements else whole(storage)


def _made(outputs: Sequence[Any], bases: list[Ref]) -> list[Any]:
    return [output.on(bases) if type(output) is SavedView else output for output in outputs]


def _saved_tensors_are_looked_at() -> bool:
    """Hooks, such as `save_on_cpu`, and compiled autograd need the tensors themselves."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None or torch._dynamo.config.compiled_autograd


def _calls(module: torch.fx.GraphModule) -> Iterator[torch.fx.Node]:
    """With those in the functions that it gives to higher-order operators."""
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            yield from (node for node in part.graph.nodes if node.op.startswith("call_"))


def _is_traceable(node: torch.fx.Node) -> bool:
    """A trace runs a call's Python once. So the call must only record ops, the same each time."""
    target = node.target
    if isinstance(target, torch._ops.HigherOrderOperator):
        return target.name() in _PURE_HIGHER_ORDER
    if not isinstance(target, torch._ops.OpOverload):
        return target is in_order or getattr(target, "__module__", None) in _ARITHMETIC_ON_SIZES
    if torch.Tag.nondeterministic_seeded in target.tags:
        results = pytree.tree_leaves(node.meta.get("val"))
        if any(isinstance(x, torch.Tensor) and x.device.type != DEVICE_TYPE for x in results):
            return False
    return target.namespace in _PURE_NAMESPACES or target in rules()
