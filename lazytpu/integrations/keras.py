"""Importing this before `keras` runs Keras 3 on the device, through its torch back end."""

import copy
import os
import sys
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from lazytpu.device import torch_module
from lazytpu.execute.barrier import mark_step
from lazytpu.integrations import batches, versions
from lazytpu.integrations.patching import around
from lazytpu.record import transfers
from lazytpu.record.tensor import DEVICE_TYPE, LazyTPUTensor, ref_of

__all__: list[str] = []


def _import_keras() -> Any:
    versions.require("keras")
    if "keras" in sys.modules:
        raise ImportError(
            "keras is already imported, and has chosen its back end and device. Put `import "
            "lazytpu.integrations.keras` before `import keras`; in a notebook, restart the kernel."
        )
    # The device's name is taken away again, since a child process may not have lazytpu.
    os.environ.update(KERAS_BACKEND="torch", KERAS_TORCH_DEVICE=DEVICE_TYPE)
    try:
        import keras
    finally:
        del os.environ["KERAS_TORCH_DEVICE"]
    return keras


_keras = _import_keras()
torch_module.init()

from keras.src.backend.common.stateless_scope import in_stateless_scope  # noqa: E402
from keras.src.backend.common.variables import Variable  # noqa: E402
from keras.src.backend.torch import random as _random  # noqa: E402
from keras.src.random import seed_generator  # noqa: E402
from keras.src.utils import python_utils  # noqa: E402
from keras.src.utils.python_utils import is_default  # noqa: E402

from lazytpu.integrations import keras_reads  # noqa: E402

keras_reads.patch()

Function = Callable[..., Any]

#: Each seed generator's copy on the CPU, and the version of the state that it copies.
_twins: weakref.WeakKeyDictionary[Any, tuple[Any, Any]] = weakref.WeakKeyDictionary()


def _is_on_device() -> bool:
    """False inside `keras.device("cpu")`, and while Keras infers shapes."""
    return str(_random.get_device()).startswith(DEVICE_TYPE)


def _flatten_and_let_go(tree: Any, is_leaf: Function | None = None) -> Any:
    """pytree leaves `is_leaf` in a reference cycle, and Keras's holds the tree.

    Each layer's tensors would be outputs of the step, or not, as the garbage collector pleased.
    """
    return pytree.tree_flatten(tree, is_leaf and weakref.proxy(is_leaf))


if _trees := sys.modules.get("keras.src.tree.torchtree_impl"):
    _amended = vars(pytree) | {"tree_flatten": _flatten_and_let_go}
    vars(_trees).update(torch_tree=SimpleNamespace(**_amended))


def _place_barriers(stage: str) -> None:
    attribute = f"{stage}_function"

    @around(_keras.Model, f"make_{attribute}")
    def make(original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        before, jit_compile = getattr(model, attribute), model._jit_compile
        # Each step is one XLA program already.
        model._jit_compile = jit_compile and not _is_on_device()
        try:
            original(model, *args, **kwargs)
        finally:
            model._jit_compile = jit_compile
        run_steps = getattr(model, attribute)

        def run_as_one_program(data: Any) -> Any:
            mark_step()  # what callbacks left, which would make this step a different program
            result = run_steps(data)
            mark_step()
            return result

        if run_steps is not before:
            setattr(model, attribute, run_as_one_program)
        return getattr(model, attribute)


def _read_logs_only_if_used(stage: str) -> None:
    """Keras reads each value of each batch from a thread, which could cut the next step in two."""
    hooks = [f"on_{stage}_batch_end", *["on_batch_end"] * (stage == "train")]

    def uses_logs(callback: Any) -> bool:
        if type(callback) is _keras.callbacks.ProgbarLogger:
            return callback.verbose == 1 and stage != "predict"
        return not all(is_default(getattr(callback, hook)) for hook in hooks)

    @around(_keras.callbacks.CallbackList, hooks[0])
    def on_batch_end(original: Function, callbacks: Any, batch: int, logs: Any = None) -> None:
        is_used = any(map(uses_logs, callbacks.callbacks))
        original(callbacks, batch, _on_host(logs) if is_used else None)


def _on_host(logs: Any) -> Any:
    tensors = batches.device_tensors(logs)
    if not tensors:
        return logs
    values = iter(transfers.download_together([ref_of(tensor) for tensor in tensors]))
    return batches.map_leaves(lambda x: next(values) if isinstance(x, LazyTPUTensor) else x, logs)


for _stage in ("train", "test", "predict"):
    _place_barriers(_stage)
    _read_logs_only_if_used(_stage)


@around(python_utils, "pythonify_logs")
def _pythonify_logs(original: Function, logs: Any) -> Any:
    """One read for all values, and outside the `except` with which Keras hides a late error."""
    return original(_on_host(logs))


@around(Variable, "_initialize_with_initializer")
def _initialize_on_host(original: Function, variable: Any, initializer: Function) -> None:
    """A seed then gives the weights that it gives on the CPU, and nothing is compiled for them."""

    def on_host(*args: Any, **kwargs: Any) -> Any:
        with _keras.device("cpu"):
            return initializer(*args, **kwargs)

    original(variable, on_host if _is_on_device() else initializer)


@around(_random, "torch_seed_generator")
def _seed_from_host(original: Function, seed: Any) -> Any:
    """Keras would read its seed state from the device before each random op."""
    if not _is_on_device() or in_stateless_scope():
        return original(seed)
    source = seed_generator.global_seed_generator() if seed is None else seed
    if not isinstance(source, _keras.random.SeedGenerator):
        with _keras.device("cpu"):
            return original(seed)
    twin = _host_twin(source)
    with _keras.device("cpu"):
        first, second = twin.next(ordered=seed is not None)
    source.state.assign(twin.state.value)
    _twins[source] = (source.state.value._version, twin)
    return torch.Generator().manual_seed(int(first + second) % 2**32)


def _host_twin(source: Any) -> Any:
    """A generator in the same state, on the CPU. It is read again only after another's write."""
    state = source.state.value
    version, twin = _twins.get(source, (None, None))
    if version != state._version:
        twin = copy.copy(source)
        with _keras.device("cpu"):
            twin.state = _keras.Variable(state.cpu(), dtype=source.state.dtype, trainable=False)
    return twin
