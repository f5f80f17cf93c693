"""Describes all that a JAX function can read, so that its trace is used again only if it holds."""

import dis
import functools
import sys
import types
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

_VALUES = (type(None), type(...), bool, int, str, bytes, range)
_JITTED = type(jax.jit(len))
#: These packages' functions give the same trace for the same arguments.
_PURE_PACKAGES = ("cmath", "functools", "jax", "jaxlib", "math", "ml_dtypes", "numpy")
#: NumPy's functions that do not: they read a clock, a file or a random stream.
_IMPURE_NAMES = {"datetime64", "fromfile", "genfromtxt", "load", "loadtxt", "memmap", "random"}
_PURE_BUILTINS = {
    *("abs", "all", "any", "bool", "complex", "dict", "divmod", "enumerate", "filter", "float"),
    *("int", "isinstance", "len", "list", "map", "max", "min", "pow", "range", "reversed", "round"),
    *("slice", "sorted", "str", "sum", "tuple", "zip", "AssertionError", "TypeError", "ValueError"),
}
#: More than this would take longer to compare than to trace.
_MOST_OBJECTS, _MOST_BYTES = 2000, 2**20


class _UnknownStateError(Exception):
    pass


def _by_identity(value: Any) -> Hashable:
    """A bound method compares and hashes its object by identity, and keeps it alive."""
    return types.MethodType(id, value)


def fingerprint(value: Any) -> Hashable | None:
    """Equal for functions, and values, that trace alike. `None` where that cannot be told.

    A function under `jax.jit` stands for itself, since JAX too traces it only once.
    """
    describer = _Describer()
    try:
        description = describer.describe(value), describer.members_of_modules()
    except (_UnknownStateError, RecursionError):
        return None
    return None if describer.has_numpy and describer.names & _IMPURE_NAMES else description


class _Describer:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, Any]] = {}
        self.names: set[str] = set()
        self.has_numpy = False
        self._modules: list[types.ModuleType] = []

    def members_of_modules(self) -> Hashable:
        """The members that the code refers to by name. They may add more names and modules."""
        found: dict[tuple[int, str], Hashable] = {}
        while members := {
            (index, name): vars(module)[name]
            for index, module in enumerate(self._modules)
            for name in sorted(self.names & vars(module).keys())
            if (index, name) not in found
        }:
            found |= {key: self.describe(member) for key, member in members.items()}
        return tuple(found.items())

    def describe(self, x: Any) -> Any:
        if type(x) in _VALUES or isinstance(x, np.dtype):
            return type(x), x
        if type(x) in (float, complex):
            return type(x), repr(x)
        if id(x) in self._seen:
            return self._seen[id(x)][0]
        if len(self._seen) > _MOST_OBJECTS:
            raise _UnknownStateError
        self._seen[id(x)] = len(self._seen), x
        return type(x), self._contents(x)

    def _contents(self, x: Any) -> Hashable:
        kind = type(x)
        if kind in (tuple, list, dict) and len(x) <= _MOST_OBJECTS:
            return tuple(map(self.describe, x.items() if kind is dict else x))
        if kind is np.ndarray or isinstance(x, np.generic):
            if x.nbytes > _MOST_BYTES or x.dtype.hasobject:
                raise _UnknownStateError
            return x.dtype, x.shape, x.tobytes()
        if kind is functools.partial:
            return self.describe((x.func, x.args, x.keywords))
        if kind is _JITTED or isinstance(x, jax.Array) or self._is_exported(x):
            return _by_identity(x)
        if kind is types.ModuleType and "__getattr__" not in vars(x):
            self._modules.append(x)
            return _by_identity(x)
        if kind in (jax.custom_vjp, jax.custom_jvp):
            return self.describe({k: v for k, v in vars(x).items() if not k.startswith("__")})
        if kind is types.FunctionType:
            return x.__code__, self.describe(self._read_by(x))
        raise _UnknownStateError

    def _is_exported(self, x: Any) -> bool:
        """Whether it is a pure package's module, or has its own name in one."""
        if isinstance(x, types.ModuleType):
            self.has_numpy |= x is np
            return _is_pure(x.__name__)
        if not callable(x):
            return False
        module, name = str(getattr(x, "__module__", "")), str(getattr(x, "__name__", ""))
        if module == "builtins":
            return name in _PURE_BUILTINS
        is_own = getattr(sys.modules.get(module), name, None) is x
        return is_own and _is_pure(module) and name not in _IMPURE_NAMES

    def _read_by(self, fn: types.FunctionType) -> tuple[Any, ...]:
        try:
            cells = [cell.cell_contents for cell in fn.__closure__ or ()]
        except ValueError:  # one is empty
            raise _UnknownStateError from None
        held = fn.__defaults__, fn.__kwdefaults__, vars(fn), cells
        if _is_pure(str(fn.__globals__.get("__name__"))):  # such as the result of `jax.vmap`
            return held
        variables, names = _names(fn.__code__)
        self.names |= names
        if any(name not in fn.__globals__ and name not in _PURE_BUILTINS for name in variables):
            raise _UnknownStateError
        return *held, [fn.__globals__.get(name) for name in variables]


def _is_pure(module: str) -> bool:
    return module.partition(".")[0] in _PURE_PACKAGES and not module.startswith("numpy.random")


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """Its global variables and all of its names, with those of the functions that it defines."""
    variables, names = [], set(code.co_names)
    for each in dis.get_instructions(code):
        if each.opname.endswith(("_GLOBAL", "_GLOBALS")) or each.opname == "LOAD_NAME":
            variables.append(each.argval)
        elif each.opname == "IMPORT_NAME" and each.argval.partition(".")[0] != "jax":
            raise _UnknownStateError
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            variables += _names(inner)[0]
            names |= _names(inner)[1]
    return tuple(dict.fromkeys(variables)), frozenset(names)
