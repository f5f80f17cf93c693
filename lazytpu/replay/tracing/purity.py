"""The functions written in C that a replay may leave out. A call of any other is never replayed."""

import collections
import functools
import math
import operator
import re
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lazytpu.replay import origins
from lazytpu.replay.guards import kinds
from lazytpu.replay.refusal import MOVE_OUT, NotReplayableError

Args = list[Any]
Kwargs = dict[str, Any]

_NATIVE_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
SEQUENCES = (list, tuple, collections.deque, set, frozenset, collections.Counter)
_OF_NUMBERS = re.compile(
    r"__(i?(add|and|floordiv|truediv|[lr]shift|mod|mul|x?or|pow|sub)"
    r"|[gl][et]|eq|ne|neg|pos|invert|contains)__"
)
#: Given numbers and strings, a replay calls these again.
ARITHMETIC = {
    *(abs, bool, divmod, float, format, int, max, min, pow, repr, round, str, sum),
    *(function for function in vars(math).values() if type(function) is type(len)),
    *(function for name, function in vars(operator).items() if _OF_NUMBERS.fullmatch(name)),
}

#: They move references about, and look into nothing but their own arguments.
_MOVING_BY_OWNER = {
    "builtins": "dict enumerate iter list mappingproxy next reversed super tuple zip",
    "builtins.dict": "__init__ __iter__ clear copy items keys popitem update values",
    "builtins.list": "__init__ __iter__ __reversed__ clear copy extend insert pop reverse",
    "builtins.tuple": "__iter__ __new__",
    "builtins.object": "__init__ __init_subclass__ __new__",
    "builtins.generator": "__next__ close send throw",
    "builtins.mappingproxy": "copy items keys values",
    "collections": "OrderedDict deque",
    "collections.OrderedDict": "__init__ __iter__ clear copy items keys popitem update values",
    "collections.deque": "__iter__ appendleft clear copy extend pop popleft rotate",
    "functools": "partial",
    "itertools": "chain islice repeat zip_longest",
    "itertools.chain": "from_iterable",
    "types": "SimpleNamespace",
    "weakref": "ReferenceType proxy",
}
#: They compute their result from their arguments, which they may look into and change.
_INSPECTING_BY_OWNER = {
    "builtins": (
        "abs all any ascii bin bool bytearray bytes chr classmethod complex dir divmod filter "
        "float format frozenset hash hex int issubclass len map max memoryview method min object "
        "oct ord pow property range repr round set slice sorted staticmethod str sum"
    ),
    "sys": "exc_info exception getrecursionlimit intern",
    "thread": "get_ident allocate_lock RLock lock",
    "thread.lock": "__enter__ __exit__",
    "thread.RLock": "__enter__ __exit__",
    "contextvars": "ContextVar",
    "posix": "fspath getpid",
}
MOVING, _INSPECTING = (
    {f"{owner}.{name}" for owner, names in table.items() for name in names.split()}
    for table in (_MOVING_BY_OWNER, _INSPECTING_BY_OWNER)
)
#: The same goes for all the functions and classes of these modules, and for the classes' methods.
_PURE_MODULES = {
    *("abc", "bisect", "cmath", "collections", "functools", "heapq", "itertools"),
    *("json", "math", "numpy", "operator", "optree", "re", "sre", "string", "struct", "types"),
    *("typing", "weakref"),
}
_IMPURE = re.compile(
    r"numpy\.(random\..*|.*(file|dump|load|seterr).*)|builtins\.(type\.__subclasses__|frame\..*)"
    r"|functools\._lru_cache_wrapper\..*"
)
_OPS = tuple(f"torch._C.{x}." for x in ("TensorBase", "_nn", "_fft", "_linalg", "_special"))
_FIELD_WITH_ATTRIBUTE = re.compile(r"\{[^{}:!]*\.")
#: Parts of the names of PyTorch's functions for modes, which `modes.current` covers, and autograd.
_OF_MODES = (
    *("grad_enabled", "inference_mode", "inferencemode", "autocast", "multithreading", "sdp"),
    *("torch_function", "torchfunction", "_function_stack", "dispatch_stack", "dispatch_mode"),
    *("_dispatch_tls", "dispatchkeyguard", "_dynamo", "functorch", "_view_replay", "_obj_in_tls"),
    *("_obj_from_tls", "_is_key_in_tls", "_get_tracing_state", "_log_api", "_check_sparse"),
    *("saved_tensor", "savedtensor", "_autograd.unpack", "_current_graph_task", "_get_sequence_nr"),
    *("_functionbase.save", "_functionbase.mark", "_functionbase.set_mat"),
    *("is_checkpoint_valid", "_increment_version", "_is_any_"),
)
_PURE_IN_TORCH = re.compile(
    r"torch\.(_C\.)?(Size|device|dtype|[fi]info|Generator|_nn\._parse_to|_infer_size|_SDPBackend"
    r"|_group_tensors|_from_functional|_is_functional|_is_alias_of|_dispatch_key|DispatchKey).*"
)
_GETTER = re.compile(r"torch\.(\w+\.)*_*(\w+_)?(get|is|has|are)(_\w+|[A-Z]\w+)")
#: The ops that give a number to the device as it is, and take no shape from it.
_PASSING = re.compile(
    r"_*(foreach_|fused_)?[ir]?(add|sub|mul|div|truediv|pow|lerp|addcmul|addcdiv|addmm|baddbmm"
    r"|clamp(_m..)?|clip|maximum|minimum|fill|masked_fill|where|[lg][te]|eq|ne|adamw?|sgd|adagrad"
    r"|dropout|leaky_relu|elu|softplus|hardtanh|threshold|uniform|bernoulli|(?P<sizes>full(_like)?"
    r"|normal|(cross_entropy|smooth_l1|huber)_loss|(layer|batch|group|rms)_norm|setitem"
    r"|scaled_dot_product_attention))_*"
)
is_pure_in_torch, is_getter = _PURE_IN_TORCH.fullmatch, _GETTER.fullmatch


def unbound(method: Any) -> Any:
    cls = getattr(method, "__objclass__", None)
    members = (
        vars(x).get(method.__name__) for x in ([cls] if cls else type(method.__self__).__mro__)
    )
    return next((x for x in members if isinstance(x, _NATIVE_METHODS)), method)


def name_of(function: Any, args: Sequence[Any] = ()) -> str:
    """Such as `collections.deque.append`, without the underscore of a module behind another."""
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    name = getattr(function, "__name__", "__call__")
    if type(function) is types.BuiltinMethodType and isinstance(owner, type) and name in vars(type):
        return f"builtins.type.{name}" if name != "__new__" else _in_class(owner, name)
    if isinstance(owner, type):
        return _in_class(owner, name)
    if args and kinds.is_pybind(type(args[0])) and hasattr(type(args[0]), name):
        return _in_class(kinds.native_base(type(args[0])), name)  # its methods name no class
    is_named = isinstance(function, type | types.BuiltinFunctionType) or is_numpys(function)
    module = (is_named or hasattr(function, "__code__")) and getattr(function, "__module__", None)
    return f"{(module or type(function).__module__).lstrip('_')}.{name}"


def _in_class(cls: type, name: str) -> str:
    natives = (x for x in cls.__mro__ if name in vars(x) and not hasattr(vars(x)[name], "__func__"))
    owner = next(natives, cls)
    return f"{owner.__module__.lstrip('_')}.{owner.__name__}.{name}"


def is_op(function: Any, name: str) -> bool:
    """One of PyTorch's."""
    found = getattr(torch._C._VariableFunctions, name.rpartition(".")[2], None)
    return found is function or name.startswith(_OPS) or isinstance(function, OPERATORS)


def is_numpys(function: Any) -> bool:
    return isinstance(function, np.ufunc | type(np.sum))


def _is_pure(name: str) -> bool:
    module, *rest = name.split(".")
    is_whole = module in _PURE_MODULES or (module == "builtins" and len(rest) > 1)
    is_known = is_whole or name in MOVING or name in _INSPECTING
    return is_known and not _IMPURE.fullmatch(name)


def require(function: Any, name: str) -> None:
    """Raises unless a call of the function can be left out."""
    is_exception = isinstance(function, type) and issubclass(function, BaseException)
    is_traced_by_jax = name.startswith("jax") and origins.is_in_call_jax()
    if not (_is_pure(name) or is_exception or is_traced_by_jax):
        raise impure(name)


def impure(name: str) -> NotReplayableError:
    return NotReplayableError(f"it calls `{name}`, which may do something else each time", MOVE_OUT)


def is_reflecting(name: str, args: list[Any]) -> bool:
    """Whether it reads attributes that no instruction names."""
    if name in ("builtins.str.format", "builtins.str.format_map"):
        return bool(_FIELD_WITH_ATTRIBUTE.search(str(getattr(args[0], "value", args[0]))))
    return name.endswith(("__getstate__", "__reduce__", "__reduce_ex__", ".dir", "er.__call__"))


@functools.lru_cache(maxsize=4096)
def is_about_modes(name: str) -> bool:
    return any(part in name.lower() for part in _OF_MODES)


def passed_by(op: str) -> tuple[type, ...]:
    """The kinds of number that an op may be given anew in a replay."""
    match = _PASSING.fullmatch(op)
    return () if match is None else (float,) if match["sizes"] else (int, float)
