"""A copy of the Python state that some objects lead to, which can be compared and put back."""

import collections
import contextlib
import functools
import pickle
import random
import sys
import types
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from lazytpu.ir import installed, source
from lazytpu.record import rng
from lazytpu.record.tensor import LazyTPUTensor, ref_of, wrap
from lazytpu.replay import kinds

CPU_STREAM = "PyTorch's generator for the CPU"
_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic)
_SEQUENCES = (list, collections.deque)
#: A larger array is taken for a data set, and is not copied.
_MOST_BYTES = 2**28
_CELL_CONTENTS = vars(types.CellType)["cell_contents"]


class Part(NamedTuple):
    """The state of one object, without that of the objects that it holds."""

    path: str
    read: Callable[[], Any]
    write: Callable[[Any], Any]
    is_stream: bool = False


class Snapshot:
    def __init__(self, roots: Mapping[str, Any], unwritten: Container[int] = ()) -> None:
        """`unwritten` has the ids of CPU tensors whose values need no copy."""
        self._parts = [(part, part.read()) for part in _parts(roots, unwritten)]

    def changed(self, is_same: Callable[[Any, Any], bool] | None = None) -> list[Part]:
        return [part for part, old in self._parts if not (is_same or same)(old, part.read())]

    def restore(self, streams: bool = True) -> None:
        for part, old in self._parts:
            if (streams or not part.is_stream) and not same(old, part.read()):
                part.write(old)


def random_streams() -> dict[str, Any]:
    """The global generators, by their names in errors. The device's draws show on the tape."""
    return {
        CPU_STREAM: torch.default_generator,
        "Python's random": random._inst,  # type: ignore[attr-defined]
        "NumPy's random": np.random.mtrand._rand,
        "": rng.stream,
    }


def same(old: Any, new: Any, objects: Callable[[Any, Any], bool] = lambda a, b: a is b) -> bool:
    """Compares two reads of a part."""
    if isinstance(old, bytes):
        return old == new
    if isinstance(old, torch.Tensor | np.ndarray):
        is_alike = (old.shape, old.dtype) == (new.shape, new.dtype)
        return is_alike and kinds.packed(old) == kinds.packed(new)
    return len(old) == len(new) and all(
        a is b or (type(a) is type(b) and repr(a) == repr(b) if _is_plain(a) else objects(a, b))
        for a, b in zip(old, new, strict=True)
    )


def same_values(old: Any, new: Any) -> bool:
    """Like `same`, but an object may be replaced if no number or length has changed."""
    return same(old, new, lambda a, b: not _is_plain(b))


def _is_plain(x: Any) -> bool:
    return issubclass(type(x), _PLAIN)


def _parts(roots: Mapping[str, Any], unwritten: Container[int]) -> Iterator[Part]:
    waiting, seen = collections.deque(roots.items()), dict[int, Any]()
    while waiting:
        path, x = waiting.popleft()
        if type(x) in weakref.ProxyTypes or _is_plain(x) or id(x) in seen:
            continue
        seen[id(x)] = x
        if id(x) not in unwritten:
            yield from _own_parts(path, x)
        waiting.extend(_held(path, x))
        for name, place, holder, keys in _variables(path, x):
            yield _part_of_variables(name, place, holder, keys)
            for key in list(keys):
                value = place.read(holder, key)
                waiting.append((f"{name}.{getattr(key, '__name__', key)}".lstrip("."), value))


def _own_parts(path: str, x: Any) -> Iterator[Part]:
    if isinstance(x, torch._C.Generator | rng.Stream):
        yield Part(path, x.get_state, x.set_state, is_stream=True)
    elif isinstance(x, random.Random) and not isinstance(x, random.SystemRandom):
        yield _stream(path, x.getstate, x.setstate)
    elif isinstance(x, np.random.RandomState):
        yield _stream(path, functools.partial(x.get_state, legacy=False), x.set_state)
    elif isinstance(x, np.random.BitGenerator):
        yield _stream(path, lambda: x.state, functools.partial(setattr, x, "state"))
    elif isinstance(x, LazyTPUTensor):
        yield Part(path, lambda: ref_of(x), lambda ref: setattr(x, "data", wrap(ref)))
    elif type(x) in (torch.Tensor, torch.nn.Parameter):
        if x.is_cpu and x.layout == torch.strided and x.nbytes <= _MOST_BYTES:
            yield Part(path, lambda: x.detach().clone(), functools.partial(_fill, x))
    elif type(x) is np.ndarray and x.nbytes <= _MOST_BYTES and not x.dtype.hasobject:
        yield Part(path, x.copy, functools.partial(np.copyto, x))
    elif isinstance(x, (dict, set, *_SEQUENCES)):
        yield Part(path, lambda: kinds.contents_of(x), functools.partial(kinds.fill, x, None))


def _stream(path: str, get: Callable[[], Any], set_: Callable[[Any], None]) -> Part:
    """The state is kept pickled, since NumPy's holds arrays, which `==` cannot compare."""
    return Part(path, lambda: pickle.dumps(get()), lambda old: set_(pickle.loads(old)), True)


def _fill(tensor: torch.Tensor, values: torch.Tensor) -> None:
    if (tensor.shape, tensor.dtype) == (values.shape, values.dtype):
        tensor.data.copy_(values)
    else:
        tensor.data = values.clone()


def _held(path: str, x: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(x, dict):
        parent, _, last = path.rpartition(".")
        is_registry = last in ("_modules", "_parameters", "_buffers")
        for key, value in dict.items(x):
            yield f"{parent}.{key}".lstrip(".") if is_registry else f"{path}[{key!r}]", value
    elif isinstance(x, (*_SEQUENCES, tuple, set)):
        yield from ((f"{path}[{i}]", item) for i, item in enumerate(x) if not _is_plain(item))
    elif isinstance(x, types.MethodType | types.BuiltinMethodType):
        yield from ((path, getattr(x, name, None)) for name in ("__self__", "__func__"))
    elif isinstance(x, functools.partial):
        yield path, (x.func, x.args, x.keywords)
    elif isinstance(x, property | staticmethod | classmethod):
        yield path, x.fget if isinstance(x, property) else x.__func__
    elif isinstance(x, np.random.Generator):
        yield path, x.bit_generator
    elif isinstance(x, types.FunctionType):
        yield path, (x.__defaults__, x.__kwdefaults__)
        yield from zip(x.__code__.co_freevars, x.__closure__ or (), strict=True)
    yield from ((base.__name__, base) for base in _classes(x) if _is_users(base.__module__))


def _classes(x: Any) -> tuple[type, ...]:
    return x.__mro__ if isinstance(x, type) else type(x).__mro__


def _variables(path: str, x: Any) -> Iterator[tuple[str, kinds.Place, Any, Iterable[Any]]]:
    """Each group has a path, a kind of place, a holder, and its keys, which may be a live view."""
    kind = type(x)
    if kind is types.CellType:
        yield path, kinds.FIELD, x, [_CELL_CONTENTS]
    elif kind is types.FunctionType:
        if source.is_users(x.__code__):
            yield path, kinds.ITEM, vars(x), vars(x)
            names = [name for name in _names(x.__code__) if not name.startswith("__")]
            yield "", kinds.ITEM, x.__globals__, names
    elif isinstance(x, type):
        if _is_users(x.__module__):
            yield path, kinds.IN_CLASS, x, vars(x)
    elif isinstance(x, types.ModuleType):
        if _is_users(x.__name__):
            yield path, kinds.ITEM, vars(x), vars(x)
    elif kind is types.SimpleNamespace or not _is_process_wide(kind.__module__):
        if kind.__dictoffset__ and not isinstance(x, torch.Tensor):
            yield path, kinds.ITEM, vars(x), vars(x)
        yield path, kinds.FIELD, x, kinds.fields_of(kind)


def _names(code: types.CodeType) -> set[str]:
    inner = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*map(_names, inner))


def _is_users(module: str) -> bool:
    if _is_process_wide(module):
        return False
    file = getattr(sys.modules.get(module), "__file__", None)
    return module == "__main__" or (file is not None and installed.library_path(file) is None)


def _is_process_wide(module: Any) -> bool:
    """Loggers, queues and the runtime belong to the whole process, and other threads use them."""
    return str(module).partition(".")[0] in (*sys.stdlib_module_names, "lazytpu", "jax", "jaxlib")


def _part_of_variables(path: str, place: kinds.Place, holder: Any, keys: Iterable[Any]) -> Part:
    def write(items: list[Any]) -> None:
        old = dict(zip(items[::2], items[1::2], strict=True))
        for key in [*keys, *old]:
            if (value := old.get(key, kinds.MISSING)) is not place.read(holder, key):
                place.write(holder, key, value)

    return Part(path, lambda: [x for key in keys for x in (key, place.read(holder, key))], write)


def line_that_changes(parts: Iterable[Part], run: Callable[[], Any]) -> source.RawSource | None:
    """The first line that changes one of the parts, found by running under Python's trace hook."""
    before = [(part, part.read()) for part in parts]
    lines: list[source.RawSource | None] = [None]
    found: list[source.RawSource | None] = []

    def on_event(frame: Any, event: str, arg: Any) -> Any:
        module = str(frame.f_globals.get("__name__"))
        if found or _is_process_wide(module) or module.partition(".")[0] in ("torch", "numpy"):
            return None
        if not all(same_values(old, part.read()) for part, old in before):
            found.append(lines[0])
        lines[0] = source.capture(frame.f_back if event == "return" else frame)
        return on_event

    with contextlib.ExitStack() as stack:
        stack.callback(sys.settrace, sys.gettrace())
        sys.settrace(on_event)
        run()
    return found[0] if found else None
