"""Shows the barrier policy where the loops of a GPU script come round."""

import weakref
from typing import Any

from lazytpu.ir import locations, source
from lazytpu.patching import When, changes, patch
from lazytpu.record import barrier_policy


def _next_batch(original: Any, batches: Any) -> Any:
    barrier_policy.at_loop_point(weakref.ref(batches))
    return original(batches)


def _backward(original: Any, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    barrier_policy.at_loop_point(locations.key_of(source.here()))


patch(
    When.RUN,
    changes.wrap("torch.utils.data.dataloader:_BaseDataLoaderIter.__next__", _next_batch),
    changes.wrap("torch.autograd:backward", _backward),
    why="A loop that comes round to either with no barrier gets one",
    test="runner/test_scripts.py::test_cuda_means_this_device",
)
