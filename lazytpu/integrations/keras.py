"""Importing this before `keras` runs Keras 3 on the device, through its torch back end."""

import copy
import functools
import os
import sys
import weakref
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from lazytpu.device.api import torch_module
from lazytpu.execute.barrier import mark_step
from lazytpu.integrations import batches
from lazytpu.patching import AnyFunc, When, changes, patch, table, versions
from lazytpu.record import transfers
from lazytpu.record.tensor import DEVICE_TYPE, LazyTPUTensor, ref_of
from lazytpu.replay.function import jit
from lazytpu.tape import listener

__all__: list[str] = []


def _import_keras() -> Any:
    versions.require("keras")
    if "keras" in sys.modules:
        if os.environ.get("KERAS_TORCH_DEVICE") == DEVICE_TYPE:  # under `python -m lazytpu run`
            return sys.modules["keras"]
        raise ImportError(
            "keras is already imported, and has chosen its back end and device. Put `import "
            "lazytpu.integrations.keras` before `import keras`; in a notebook, restart the kernel."
        )
    patch(
        When.KERAS,
        "`KERAS_BACKEND=torch`",
        changes.put("os:environ", "KERAS_BACKEND", "torch"),
        why="It selects the back end",
        test="integrations/test_keras.py::test_fit_evaluate_predict_match_cpu",
    ).apply()
    # The device's name is taken away again, since a child process may not have lazytpu.
    os.environ["KERAS_TORCH_DEVICE"] = DEVICE_TYPE
    try:
        import keras
    finally:
        del os.environ["KERAS_TORCH_DEVICE"]
    return keras


_keras = _import_keras()
torch_module.init()

from keras.src.backend.common.stateless_scope import in_stateless_scope  # noqa: E402
from keras.src.backend.torch import random as _random  # noqa: E402
from keras.src.random import seed_generator  # noqa: E402
from keras.src.utils.python_utils import is_default  # noqa: E402

from lazytpu.integrations import keras_reads  # noqa: E402, F401  it declares its patches

#: Each seed generator's copy on the CPU, and the version of the state that it copies.
_twins: weakref.WeakKeyDictionary[Any, tuple[Any, Any]] = weakref.WeakKeyDictionary()


def _is_on_device() -> bool:
    """False inside `keras.device("cpu")`, and while Keras infers shapes."""
    return str(_random.get_device()).startswith(DEVICE_TYPE)


def _flatten_and_let_go(tree: Any, is_leaf: AnyFunc | None = None) -> Any:
    """pytree leaves `is_leaf` in a reference cycle, and Keras's holds the tree.

    Each layer's tensors would be outputs of the step, or not, as the garbage collector pleased.
    """
    return pytree.tree_flatten(tree, is_leaf and weakref.proxy(is_leaf))


def _make_with_barriers(
    stage: str, original: AnyFunc, model: Any, *args: Any, **kwargs: Any
) -> Any:
    attribute = f"{stage}_function"
    before, jit_compile = getattr(model, attribute), model._jit_compile
    # Keras would call `torch.compile`, and replay takes its place.
    model._jit_compile = jit_compile and not _is_on_device()
    try:
        original(model, *args, **kwargs)
    finally:
        model._jit_compile = jit_compile
    run_steps = getattr(model, attribute)
    replays = jit_compile and not model.run_eagerly and _is_on_device()
    run = jit(run_steps) if replays else run_steps

    def run_as_one_program(data: Any) -> Any:
        mark_step()  # work that callbacks left pending would change this step's program
        result = run(data)
        mark_step()
        return result

    if run_steps is not before:
        setattr(model, attribute, run_as_one_program)
    return getattr(model, attribute)


def _split_among_chips(original: AnyFunc, epochs: Any) -> Any:
    mesh = batches.all_chips() if _is_on_device() else None
    return _split(iter(original(epochs)), mesh) if mesh else original(epochs)


def _split(source: Iterator[Any], mesh: Any) -> Iterator[Any]:
    while True:
        with _keras.device("cpu"):  # so that each part is uploaded straight to its chip
            batch = next(source, source)
        if batch is source:
            return
        yield batches.to_device(batch, mesh)


def _read_logs_only_if_used(
    stage: str, original: AnyFunc, callbacks: Any, batch: int, logs: Any = None
) -> None:
    """Keras reads each value of each batch from a thread, which could cut the next step in two."""
    hooks = [f"on_{stage}_batch_end", *["on_batch_end"] * (stage == "train")]

    def uses_logs(callback: Any) -> bool:
        if type(callback) is _keras.callbacks.ProgbarLogger:
            return callback.verbose == 1 and stage != "predict"
        return not all(is_default(getattr(callback, hook)) for hook in hooks)

    is_used = any(map(uses_logs, callbacks.callbacks))
    original(callbacks, batch, _on_host(logs) if is_used else None)


def _on_host(logs: Any) -> Any:
    tensors = batches.device_tensors(logs)
    if not tensors:
        return logs
    values = iter(transfers.download_together([ref_of(tensor) for tensor in tensors]))
    return batches.map_leaves(lambda x: next(values) if isinstance(x, LazyTPUTensor) else x, logs)


def _pythonify_logs(original: AnyFunc, logs: Any) -> Any:
    """One read for all values, and outside the `except` with which Keras hides a late error."""
    return original(_on_host(logs))


def _initialize_on_host(original: AnyFunc, variable: Any, initializer: AnyFunc) -> None:
    """A seed then gives the weights that it gives on the CPU, and nothing is compiled for them."""

    def on_host(*args: Any, **kwargs: Any) -> Any:
        with _keras.device("cpu"):
            return initializer(*args, **kwargs)

    original(variable, on_host if _is_on_device() else initializer)


@listener.live(listener.Role.UPDATE)
def _seed_from_host(original: AnyFunc, seed: Any) -> Any:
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
    """A CPU copy of the generator. Its state is read again only if other code has written it."""
    state = source.state.value
    version, twin = _twins.get(source, (None, None))
    if version != state._version:
        twin = copy.copy(source)
        with _keras.device("cpu"):
            twin.state = _keras.Variable(state.cpu(), dtype=source.state.dtype, trainable=False)
    return twin


def _in_each_stage(target: str, wrapper: AnyFunc) -> list[changes.Change]:
    stages = ("train", "test", "predict")
    return [changes.wrap(target.format(each), functools.partial(wrapper, each)) for each in stages]


patch(
    When.KERAS,
    *_in_each_stage("keras:Model.make_{}_function", _make_with_barriers),
    why="Barriers, and replay for `jit_compile=True`",
    test="integrations/test_keras.py::test_fit_evaluate_predict_match_cpu",
)
patch(
    When.KERAS,
    changes.wrap(
        "keras.src.backend.torch.trainer:TorchEpochIterator._get_iterator", _split_among_chips
    ),
    why="Each batch is split among all the chips",
    test="integrations/test_several_chips.py::test_keras_splits_batches",
)
patch(
    When.KERAS,
    *_in_each_stage("keras:callbacks.CallbackList.on_{}_batch_end", _read_logs_only_if_used),
    changes.wrap("keras.src.utils.python_utils:pythonify_logs", _pythonify_logs),
    why="Logs are read once, on the caller's thread, and only if used. Keras would also "
    "swallow a late error",
    test="integrations/test_keras.py::test_bad_index_in_the_last_step_is_raised",
)
patch(
    When.KERAS,
    changes.wrap("keras.src.backend.torch.random:torch_seed_generator", _seed_from_host),
    why="Each seeded random op would read from the device",
    test="integrations/test_keras.py::test_random_layers_need_no_read_and_the_progress_bar_one",
)
patch(
    When.KERAS,
    changes.replace(
        "keras.src.tree.torchtree_impl:torch_tree",
        SimpleNamespace(**vars(pytree) | {"tree_flatten": _flatten_and_let_go}),
    ),
    why="A reference cycle would keep each layer's tensors until a garbage collection, and "
    "change the step's outputs",
    test="integrations/test_keras.py::test_a_layers_tensors_do_not_wait_for_the_garbage_collector",
    waits_for_import=True,
    dispensable=True,
)
patch(
    When.KERAS,
    changes.wrap(
        "keras.src.backend.common.variables:Variable._initialize_with_initializer",
        _initialize_on_host,
    ),
    why="It runs on the CPU, so a seed gives the weights that it gives there",
    test="integrations/test_keras.py::test_fit_evaluate_predict_match_cpu",
)
table.apply(When.KERAS)
