"""Copies between the host and device buffers. Neither side ever shares the other's memory."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from lazytpu import counters
from lazytpu.runtime import client, memory

Buffer = Any
"""A `jax.Array`."""


@functools.cache
def numpy_dtype(name: str) -> np.dtype:
    import ml_dtypes

    if name in ("float8_e8m0fnu", "float4_e2m1fn_x2"):  # programs take these as bytes
        return np.dtype(np.uint8)
    return np.dtype(getattr(ml_dtypes, name, name))


@functools.lru_cache(maxsize=4096)
def _uploader(shape: tuple[int, ...], dtype: np.dtype, device: Any) -> Any:
    import jax
    from jaxlib import xla_client

    device = device or client.get().device
    return functools.partial(
        xla_client.batched_device_put,
        jax.core.ShapedArray(shape, dtype),
        client.sharding_on(device),
        devices=[device],
        host_buffer_semantics=xla_client.HostBufferSemantics.IMMUTABLE_ONLY_DURING_CALL,
        enable_x64=True,
    )


@functools.lru_cache(maxsize=4096)
def wrapper(shape: tuple[int, ...], dtype: str, sharding: Any = None) -> Any:
    """What turns one result of a program into a `Buffer`, with no call into Python."""
    import jax
    from jaxlib import xla_client

    kind = jax.core.ShapedArray(shape, numpy_dtype(dtype))
    where = sharding or client.get().sharding
    try:
        return xla_client.array_result_handler(kind, where, committed=True, _skip_checks=True)
    except TypeError:  # newer releases of jaxlib do not take it
        return xla_client.array_result_handler(kind, where, committed=True)


#: The same, for a program that other processes run too. JAX would place the result on all of them.
own_replica = operator.itemgetter(0)


def put(array: np.ndarray, device: Any = None) -> Buffer:
    """An upload that is not counted, for a program's own small inputs."""
    return _uploader(array.shape, array.dtype, device)([array])


def charged(buffer: Buffer, nbytes: int) -> Buffer:
    """Counts it as this much memory in use, on each of its devices, for as long as it lives."""
    buffer.allocation = memory.gauge.upload(nbytes)
    return buffer


def upload(array: np.ndarray) -> Buffer:
    client.get()
    with counters.timed("upload"):
        counters.count_upload(array.nbytes)
        return charged(put(array), array.nbytes)


class _Staged(np.ndarray):
    allocation: memory.Allocation


def stage(array: np.ndarray) -> np.ndarray:
    """A copy that stays on the host for now, and already counts as uploaded."""
    counters.count_upload(array.nbytes)
    return charged(array.view(_Staged).copy(), array.nbytes).view(np.ndarray)


def are_plain(held: Iterable[Any]) -> bool:
    """Whether each is a `Buffer`, and not what stands for one that is padded, sharded or lost."""
    return all(kind.__module__.startswith("jax") for kind in set(map(type, held)))


def copies(arrays: list[Any]) -> list[Any]:
    """On the same devices. An array that is still on the host is never written, and so stays."""
    import jax

    def copy(array: Buffer) -> Buffer:
        return charged(jax.device_put(array, may_alias=False), memory.bytes_per_device(array))

    with jax.enable_x64(True):
        return [x if type(x) is np.ndarray else copy(x) for x in arrays]


def wait(buffer: Buffer) -> None:
    with counters.timed("waiting"):
        buffer.block_until_ready()


def download(buffer: Buffer, into: np.ndarray) -> None:
    """Of a buffer that is larger than `into`, the elements that come first along each dimension."""
    wait(buffer)
    with counters.timed("download"):
        # An array keeps its host copy for life. A clone is a second handle on the same memory.
        corner: Any = (*map(slice, into.shape), ...)
        np.copyto(into, np.asarray(buffer.clone())[corner])
        counters.totals.bytes["download"] += into.nbytes
