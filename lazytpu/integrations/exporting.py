"""`export`: a module's forward pass and weights, as one file that JAX alone can run."""

import os
import sys
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from lazytpu.errors import LazyTPUError
from lazytpu.execute import barrier
from lazytpu.execute.executor import Executor, Peeked
from lazytpu.execute.one_device import OneDevice
from lazytpu.ir import Graph, Layout, TensorType, source
from lazytpu.ir.instructions import FOREIGN
from lazytpu.ir.sharding import Sharding
from lazytpu.lowering import standalone
from lazytpu.lowering.target import Target
from lazytpu.parallel.preflighting import NO_MASK_READS
from lazytpu.passes import pipeline
from lazytpu.record import dispatch
from lazytpu.record.tensor import DEVICE, LazyTPUTensor, ref_of
from lazytpu.runtime import buffers, exports
from lazytpu.runtime.jax_functions import Spec
from lazytpu.settings import PLATFORMS
from lazytpu.tape import sharded
from lazytpu.tape.step import Step
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import Tape, state
from lazytpu.untraced import untraced


@untraced
def export(
    module: Callable[..., Any],
    args: torch.Tensor | Sequence[Any],
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Writes `module(*args, **kwargs)` to one file, for these shapes and with its weights.

    `jax.export.deserialize(bytearray(data)).call(*arrays)` runs it with neither torch nor lazytpu.
    The module may be on the CPU or on the device, and is left as it was.
    """
    if not isinstance(args, torch.Tensor | tuple | list):
        raise TypeError(f"export() takes a tuple of arguments, not {type(args).__name__}")
    if where := barrier.executor.why_no_values():
        raise LazyTPUError(f"export() cannot be called {where}")
    path, args = Path(path), (args,) if isinstance(args, torch.Tensor) else tuple(args)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file, state.lock, torch.no_grad():
            file.write(_serialized(_on_device(module), args, dict(kwargs or {})))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _on_device(module: Any) -> Callable[..., Any]:
    copies: dict[int, torch.Tensor] = {}
    moved = {}
    for prefix, part in module.named_modules() if isinstance(module, nn.Module) else ():
        for name, x in (part._parameters | part._buffers | vars(part)).items():
            if isinstance(x, torch.Tensor) and x.is_cpu:
                if id(x) not in copies:
                    copies[id(x)] = x.to(DEVICE)
                moved[f"{prefix}.{name}".lstrip(".")] = copies[id(x)]
    if not moved:
        return module
    return lambda *args, **kwargs: torch.func.functional_call(
        module, moved, args, kwargs, tie_weights=False
    )


class _Recording(OneDevice):
    """Leaves all work on the tape."""

    def __init__(self, outer: Executor) -> None:
        self._outer = outer
        self.uploads: weakref.WeakSet[Storage] = weakref.WeakSet()

    @property
    def target(self) -> Target:
        return self._outer.target

    def why_no_values(self) -> str:
        return f"inside export(), at {source.describe(source.here())}"

    def upload(
        self, values: Callable[[], np.ndarray], layout: Layout, sharding: Sharding | None
    ) -> Storage:
        self.uploads.add(storage := super().upload(values, layout, None))
        return storage

    def run(self, step: Step, cause: str, reading: Sequence[Storage] = ()) -> Peeked:
        return {}


def _serialized(forward: Callable[..., Any], args: Any, kwargs: Any) -> bytearray:
    recording, debugger = _Recording(barrier.executor), dispatch.interceptor
    # Copies of their own, so that a tensor which is passed twice is two arguments.
    given = pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
    with barrier.using(recording), NO_MASK_READS.applied():
        tape = state.tape
        review_at, tape.review_at, dispatch.interceptor = tape.review_at, sys.maxsize, None
        try:
            args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), given)
            signature = _plain(args), _plain(kwargs)
            inputs = [(tape.read(ref_of(x)), Layout.of(x).type) for x in exports.leaves(signature)]
            returned = _plain(forward(*args, **kwargs))
            outputs = [tape.read(ref_of(x.to(DEVICE))) for x in exports.leaves(returned)]
        finally:
            tape.review_at, dispatch.interceptor = review_at, debugger
            tape.checks.clear()
            writes = _undo_writes(tape, recording)
    graph = tape.graph(outputs)
    _refuse_state(tape, graph, writes)
    module, weights = standalone.lower(graph, inputs)
    has_jax_calls = any(x.name == FOREIGN for x in module.walk())
    return exports.serialized(
        pipeline.to_code(module),
        [_downloaded(tape.inputs[value], tape.type_of(value)) for value in weights],
        exports.mapped(_spec, signature),
        exports.mapped(_spec, returned),
        [recording.target.platform] if has_jax_calls else PLATFORMS,
    )


def _plain(x: Any) -> Any:
    """In tuples, lists and dicts, which any process knows, and with nothing but tensors."""
    if isinstance(x, Mapping):
        items = {key: _plain(value) for key, value in x.items()}
        return {key: value for key, value in items.items() if value is not None}
    if isinstance(x, tuple | list):
        kept = [item for item in map(_plain, x) if item is not None]
        return kept if isinstance(x, list) else tuple(kept)
    return x if isinstance(x, torch.Tensor) else None


def _undo_writes(tape: Tape, recording: _Recording) -> list[int]:
    """To tensors that were there before. It gives the values that they had taken."""
    writes = []
    for storage in tape.pending_storages():
        if storage.buffer is not None and storage not in recording.uploads:
            writes.append(storage.value)
            storage.layout = storage.buffer_layout()
            storage.assign(storage.buffer)
    return writes


def _refuse_state(tape: Tape, graph: Graph, writes: Sequence[int]) -> None:
    if not graph.outputs:
        raise LazyTPUError("export() needs a module that returns tensors")
    for node in tape.nodes():
        if any(value in node.results for value in writes):
            raise _stateful("changes one of its tensors", node.source)
    for node in graph.nodes:
        if node.op.random:
            raise _stateful("draws random numbers", node.source)


def _stateful(what: str, place: source.RawSource | None) -> LazyTPUError:
    return LazyTPUError(
        f"the module {what} at {source.describe(place)}, and an exported file has no state. "
        "Call module.eval() first."
    )


def _numpy_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _spec(x: LazyTPUTensor) -> Spec:
    shape, dtype = standalone.as_passed(Layout.of(x).type)
    return Spec(shape, _numpy_name(dtype))


def _downloaded(buffer: Any, type_: TensorType) -> np.ndarray:
    sharded.download(
        buffer, array := np.empty(type_.shape, buffers.numpy_dtype(_numpy_name(type_.dtype)))
    )
    return array
