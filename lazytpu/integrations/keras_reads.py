"""Removes the host reads that Keras's losses, metrics and optimizers would make on each step."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import keras
import torch
from keras.src.backend.torch.random import get_device
from torch.utils import _pytree as pytree

from lazytpu.patching import AnyFunc, When, changes, patch
from lazytpu.record.tensor import LazyTPUTensor

_TORCH_BACKEND = "keras.src.backend.torch"
#: Modules whose `cond` branches have no effects and cannot fail, so both can be computed.
_PURE_BRANCHES = {
    "keras.src.layers.normalization.spectral_normalization",
    "keras.src.losses.losses",
    "keras.src.optimizers.schedules.learning_rate_schedule",
}


def _updates_by_variable() -> Iterator[changes.Change]:
    # These optimizers' torch updates read a scalar. From 3.16 only Nadam's does.
    reads_rate = keras.__version__.startswith(("3.14.", "3.15."))
    for name in ("Nadam", *("SGD", "Adadelta") * reads_rate):
        for_torch = f"{_TORCH_BACKEND}.optimizers.torch_{name.lower()}:{name}"
        yield changes.wrap(f"{for_torch}._backend_update_step", functools.partial(_update, name))


def _update(name: str, original: AnyFunc, optimizer: Any, grads: Any, *args: Any) -> None:
    """Takes the optimizer's update for other back ends."""
    general = getattr(keras.optimizers, name)._backend_update_step
    on_device = any(isinstance(grad, LazyTPUTensor) for grad in grads)
    with torch.no_grad():
        (general if on_device else original)(optimizer, grads, *args)


def _in_backend(name: str, wrapper: AnyFunc) -> list[changes.Change]:
    """Keras offers a back end's function under several modules, which differ between versions."""
    paths = [
        path
        for path, module in list(sys.modules.items())
        if path.startswith("keras.src.backend")
        and getattr(vars(module).get(name), "__module__", "").startswith(_TORCH_BACKEND)
    ]
    return [changes.wrap(f"{path}:{name}", wrapper) for path in paths or [_TORCH_BACKEND]]


def _choose_on_device(original: AnyFunc, pred: Any, true_fn: AnyFunc, false_fn: AnyFunc) -> Any:
    homes = {getattr(branch, "__module__", None) for branch in (true_fn, false_fn)}
    if not (isinstance(pred, LazyTPUTensor) and pred.dim() == 0 and homes <= _PURE_BRANCHES):
        return original(pred, true_fn, false_fn)

    def choose(if_true: Any, if_false: Any) -> Any:
        kinds = [(x.shape, x.dtype) for x in (if_true, if_false) if isinstance(x, LazyTPUTensor)]
        if len(kinds) == 2 and kinds[0] == kinds[1]:
            return torch.where(pred, if_true, if_false)
        return if_true if pred else if_false

    return pytree.tree_map(choose, true_fn(), false_fn())


def _segment_sum(
    original: AnyFunc, data: Any, segment_ids: Any, num_segments: Any = None, sorted: bool = False
) -> Any:
    """`AUC` and its kin count with this, and Keras reads the size of a row from the device."""
    data = keras.ops.convert_to_tensor(data)
    is_usual = (
        isinstance(data, LazyTPUTensor)
        and isinstance(segment_ids, LazyTPUTensor)
        and (data.dim() > 0 and segment_ids.shape == data.shape[:1])
        and (type(num_segments) is int and num_segments > 0)
    )
    if not is_usual:
        return original(data, segment_ids, num_segments, sorted)
    ids = segment_ids.long()
    # Ids out of range go to a spare row. Keras adds in float32, whatever the dtype.
    rows = ids.masked_fill((ids < 0) | (ids > num_segments), num_segments)
    sums = data.new_zeros((num_segments + 1, *data.shape[1:]), dtype=torch.float32)
    return sums.index_add(0, rows, data.float())[:num_segments].to(data.dtype)


def _repeat(original: AnyFunc, x: Any, repeats: Any, axis: int | None = None) -> Any:
    """Keras would upload the count, and the result's shape would then have to be read back."""
    if isinstance(x, LazyTPUTensor) and type(repeats) is int and get_device() != "meta":
        return keras.ops.convert_to_tensor(x).repeat_interleave(repeats, dim=axis)
    return original(x, repeats, axis)


patch(
    When.KERAS,
    "`segment_sum`, `repeat`, and `cond` in Keras's own losses, schedules and layers",
    *_in_backend("segment_sum", _segment_sum),
    *_in_backend("repeat", _repeat),
    *_in_backend("cond", _choose_on_device),
    why="Each would read from the device. Such a `cond` now computes both branches",
    test="integrations/test_keras.py::test_keras_own_branches_and_counts_need_no_read",
    dispensable=True,
)
patch(
    When.KERAS,
    "Nadam's update, and before 3.16 SGD's and Adadelta's",
    *_updates_by_variable(),
    why="Each would read from the device",
    test="integrations/test_keras.py::test_optimizers_need_no_read",
    dispensable=True,
)
