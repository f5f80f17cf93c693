"""The functions in C that a replay may leave out, and guards on all that they could read."""

import _thread
import collections
import contextvars
import functools
import gc
import json.scanner
import math
import operator
import re
import types
import weakref
from collections.abc import Sequence
from operator import attrgetter, itemgetter, methodcaller
from typing import Any, NoReturn

import numpy as np
import torch

from lazytpu.replay import MOVE_OUT, frames, kinds, refuse
from lazytpu.replay.observing.registers import Part, Tracked, raw

Args = list[Any]
Kwargs = dict[str, Any]

_NATIVE_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
NUMPYS = (np.ufunc, type(np.sum))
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
    "pybind11_builtins.pybind11_object": "__init__",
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
_OPS = tuple(
    f"torch._C.{x}." for x in ("TensorBase", "_nn", "_fft", "_linalg", "_special", "_sparse")
)
_REFLECTING = ("__getstate__", "__reduce__", "__reduce_ex__", ".dir", "er.__call__")
#: Parts of the names of PyTorch's functions for modes, which `modes.current` covers, and autograd.
_OF_MODES = re.compile(
    r"(?i)grad_enabled|inference_?mode|autocast|multithreading|sdp|torch_?function|_function_stack"
    r"|dispatch_(stack|mode)|_dispatch_tls|dispatchkeyguard|_dynamo|functorch|_view_replay|_log_api"
    r"|_obj_(in|from)_tls|_is_key_in_tls|_get_(tracing_state|sequence_nr)|_check_sparse|_is_any_"
    r"|saved_?tensor|_autograd.unpack|_current_graph_task|_functionbase.(save|mark|set_mat)"
    r"|is_checkpoint_valid|_increment_version|_fp32_precision_[gs]etter"
    r"|[gs]et_cudnn_(enabled|benchmark|deterministic|allow_tf32|depthwise_kernel)"
)
_PURE_IN_TORCH = re.compile(
    r"torch\.(_C\.)?(Size|device|dtype|[fi]info|Generator|_nn\._parse_to|_infer_size|_SDPBackend"
    r"|_group_tensors|_from_functional|_is_functional|_is_alias_of|_dispatch_key|DispatchKey"
    r"|.*distributed_c10d\.(\w+Options|ReduceOp|Work$|ProcessGroup\.(rank|size)$|_make_nccl_premul)"
    r"|_distributed\.|.*placement_types\.|_DTensor_compute_global|_EngineBase\.queue_callback).*"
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
is_about_modes = functools.lru_cache(maxsize=4096)(_OF_MODES.search)
#: How to get the objects that a built-in object holds.
_PARTS: dict[type, tuple[str, ...]] = {
    functools.partial: ("{0}.func", "{0}.args", "{0}.keywords"),
    slice: ("{0}.start", "{0}.stop", "{0}.step"),
    staticmethod: ("{0}.__func__",),
    weakref.ref: ("dereference({0})",),
    types.MappingProxyType: ("referents({0})[0]",),
    types.SimpleNamespace: ("{0}.__dict__",),
    **dict.fromkeys(map(type, ({}.keys(), {}.values(), {}.items())), ("referents({0})[0]",)),
    **dict.fromkeys((attrgetter, itemgetter, methodcaller), ("{0}.__reduce__()[1]",)),
}
#: C code finds nothing in these that is not guarded already, or that a result could depend on.
_INERT = (
    *(object, types.FunctionType, types.MethodType, types.CellType, property, classmethod),
    *(_thread._local, _thread.LockType, _thread.RLock, torch._C.Generator),  # type: ignore[attr-defined]
    *(contextvars.ContextVar, torch._C._ImperativeEngine, json.scanner.make_scanner),
)
_NATIVE_FUNCTIONS = (types.BuiltinFunctionType, types.MethodDescriptorType, types.MethodWrapperType)


def unbound(method: Any) -> Any:
    owner = getattr(method, "__objclass__", None) or type(method.__self__)
    members = (vars(cls).get(method.__name__) for cls in owner.__mro__)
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
    is_named = isinstance(function, (type, types.BuiltinFunctionType, *NUMPYS))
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


def require(function: Any, name: str) -> None:
    """Refuses a call of the function, unless a replay can leave it out."""
    module, *rest = name.split(".")
    is_whole = module in _PURE_MODULES or (module == "builtins" and len(rest) > 1)
    is_pure = (is_whole or name in MOVING or name in _INSPECTING) and not _IMPURE.fullmatch(name)
    is_exception = isinstance(function, type) and issubclass(function, BaseException)
    if not (is_pure or is_exception or (name.startswith("jax") and frames.is_in_call_jax())):
        impure(name)


def impure(name: str) -> NoReturn:
    refuse(f"it calls `{name}`, which may do something else each time", MOVE_OUT)


def is_reflecting(name: str, args: list[Any]) -> bool:
    """Whether it reads attributes that no instruction names."""
    is_format = name in ("builtins.str.format", "builtins.str.format_map")
    has_field = is_format and re.search(r"\{[^{}:!]*\.", str(raw(args[0]))) is not None
    return has_field or name.endswith(_REFLECTING)


def passed_by(op: str) -> tuple[type, ...]:
    """The kinds of number that an op may be given anew in a replay."""
    match = _PASSING.fullmatch(op)
    return () if match is None else (float,) if match["sizes"] else (int, float)


class Natives(Part):
    def __init__(self) -> None:
        #: The code of the functions and generators whose results C code takes.
        self.consumed: set[types.CodeType] = set()
        #: Each array that has been read, and its contents then.
        self.arrays: dict[int, tuple[Any, str, bytes]] = {}

    def resolve(self, value: Any) -> Any:
        """The object that an instruction works on."""
        return self.behind_proxy(self.variables.pin(value))

    def behind_proxy(self, value: Any) -> Any:
        if type(value) in weakref.ProxyTypes and (node := self.guards.node(value)):
            self.guards.follow(node, "{0}.__repr__.__self__")
        return value.__repr__.__self__ if type(value) in weakref.ProxyTypes else value

    def move(self, value: Any) -> Any:
        """For code that takes items out of `value`, or keeps it, and looks no further."""
        value = self.behind_proxy(self.variables.release(value))
        if type(value) not in kinds.PLAIN:
            parts = self._parts(value)
            for part in parts if not kinds.base_of(value) and hasattr(value, "__len__") else ():
                self.move(part)  # the dictionary behind a view
        return value

    def inspect(self, value: Any, reads_tensors: bool = True, reflects: bool = False) -> None:
        """For code that looks into all that `value` holds, and if it `reflects`, at attributes."""
        waiting, seen = [value], {}
        while waiting:
            value = self.behind_proxy(waiting.pop())
            if type(value) is Tracked or type(value) in kinds.PLAIN:
                waiting += [self.variables.pin(value)] * bool(getattr(value, "parts", None))
            elif id(value) not in seen:
                seen[id(value)] = value
                if reads_tensors and kinds.is_host_tensor(value):
                    self.host.pin_contents(value)
                waiting += self._parts(value) or self._parts_of_new(value)
                if reflects and not kinds.is_constant(value):
                    waiting += self._attributes(value)

    def inspect_call(self, args: list[Any], reflects: bool = False) -> None:
        """`inspect`, of the arguments and of what Python functions return to the C code."""
        self.recorder.frame.inspects = True
        self.inspect(args, reflects=reflects)

    def _parts(self, value: Any) -> list[Any]:
        """Guards what `value` holds, if it was there before the call."""
        node, base = self.guards.node(value), kinds.base_of(value)
        if base is not None:
            self.state.guard_whole(value)
            return kinds.contents_of(value)
        is_fixed = kinds.is_constant(value) or kinds.is_value(value)
        if not node or is_fixed or id(value) in self.arrays:
            return []
        native = kinds.native_base(type(value))
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self.guards.check(node, "form_of({0}) != {1}", kinds.form_of(value))
            self.state.guard_bytes(node, "packed({0}) != {1}", value)
            self.keep_as_it_is(value, str(node))
        elif native in _PARTS:
            return [self.guards.follow(node, source) for source in _PARTS[native]]
        elif not (native in _INERT or isinstance(value, (torch.Tensor, *_NATIVE_FUNCTIONS))):
            if hasattr(type(value), "__next__") and not hasattr(value, "write"):
                refuse(f"it takes from the iterator {node}", MOVE_OUT)
            refuse(f"it uses {node}, a `{name_of(native)}`, which hides its state", MOVE_OUT)
        return []

    def _parts_of_new(self, value: Any) -> list[Any]:
        """Those of an iterator, a view or a function, which C code may go on to use."""
        kind: Any = type(value)
        if kind in (types.FunctionType, types.GeneratorType):
            self.consumed.add(getattr(value, "__code__", None) or value.gi_code)
        elif kind is types.MethodType:
            return [value.__func__]
        elif (callable(value) and kinds.is_constant(value)) or kind in _NATIVE_FUNCTIONS:
            return self._callback(value)
        elif kind is attrgetter or kind is methodcaller:
            refuse(f"it gives an `{kind.__name__}` to a function written in C")
        elif kinds.native_base(kind) is not object and not kinds.is_constant(value):
            if kind is np.ndarray:
                return [*value.flat] if value.dtype.hasobject else []
            return [] if isinstance(value, torch.Tensor) else gc.get_referents(value)
        return []

    def _callback(self, function: Any) -> list[Any]:
        """C code would call it unseen."""
        if isinstance(function, type):
            self.guards.guard_class(function)
            function = kinds.native_base(function)
        name = name_of(function if kinds.is_constant(function) else unbound(function))
        is_data = isinstance(function, type) and name.startswith(("builtins.", "torch."))
        if not (is_data or is_op(function, name)):
            require(function, name)
        return [] if kinds.is_constant(function) else [function.__self__]

    def _attributes(self, value: Any) -> list[Any]:
        if frames.is_runtime_class(type(value)) or isinstance(value, torch.Tensor):
            return []
        namespace = self.access.namespace(value)
        fields = [self.state.read(kinds.FIELD, value, x) for x in kinds.fields_of(type(value))]
        return fields if namespace is None else [namespace, *fields]

    def keep_as_it_is(self, array: np.ndarray, label: str) -> None:
        self.arrays.setdefault(id(array), (array, label, array.tobytes()))
