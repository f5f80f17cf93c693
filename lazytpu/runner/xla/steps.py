"""Barriers, and the closures that run after them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import lazytpu
from lazytpu.execute import barrier

_closures: list[Callable[[], Any]] = []
_is_eager = False


def sync(wait: bool = False, reset_scope: bool = True) -> None:
    barrier.mark_step(wait)
    _run_closures()


def _run_closures() -> None:
    """Those that they add wait for the next barrier."""
    due, _closures[:] = [*_closures], []
    for closure in due:
        closure()


def add_step_closure(
    closure: Callable[..., Any], args: Sequence[Any] = (), run_async: bool = False
) -> None:
    _closures.append(functools.partial(closure, *args))


def wait_device_ops(devices: Sequence[str] = ()) -> None:
    barrier.mark_step(wait=True)


def unlazy(tensors: Sequence[Any]) -> None:
    barrier.mark_step(wait=True)


def optimization_barrier_(tensors: Sequence[Any]) -> None:
    """It changes no value. Its use is to keep a recomputation apart, as `checkpoint` does here."""


class _Step:
    """A block or a function with a barrier on each side. The function is replayed if it can be."""

    def __enter__(self) -> None:
        sync()

    def __exit__(self, *error: object) -> None:
        sync()

    def __call__(self, f: Callable[..., Any]) -> Callable[..., Any]:
        replayed = lazytpu.jit(f)

        @functools.wraps(f, updated=())
        def compiled(*args: Any, **kwargs: Any) -> Any:
            with self:
                return replayed(*args, **kwargs)

        return compiled


def compile(
    f: Callable[..., Any] | None = None,
    full_graph: bool = False,
    name: str | None = None,
    max_different_graphs: int | None = None,
) -> Any:
    return _Step() if f is None else _Step()(f)


def step() -> _Step:
    return _Step()


def eager_mode(enable: bool) -> None:
    """Ops are still recorded. A script that has no barriers gets them from the runner."""
    global _is_eager
    _is_eager = enable


def is_eager_mode() -> bool:
    return _is_eager


@contextlib.contextmanager
def eager_mode_context(enable: bool) -> Iterator[bool]:
    outer = _is_eager
    eager_mode(enable)
    try:
        yield outer
    finally:
        eager_mode(outer)
