"""Takes a state apart, into named leaves and an outline that says how they were held.

Leaves are named as `torch.distributed.checkpoint` names them, so that it can load them. Those names
alone would lose empty containers, and the types of keys and containers.
"""

import collections
import io
import pickle
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypedDict

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lazytpu.errors import LazyTPUError
from lazytpu.record.tensor import LazyTPUTensor

KeyPath = tuple[Any, ...]
_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)


class Node(TypedDict, total=False):
    """It is stored, so it is made of Python's own types."""

    name: str
    """A leaf's."""
    device: str
    requires_grad: bool
    is_parameter: bool
    children: dict[Any, "Node"] | list["Node"]
    empty: Any
    """A container of the same type, or a tuple's class. It is absent if that is not known."""
    owner: str
    """The class of the object whose state dict this is."""
    has_text_keys: bool
    """Whether it was made from names alone. Such a node is never stored."""


class Leaf(NamedTuple):
    path: KeyPath
    node: Node
    value: torch.Tensor | bytes


class Outline:
    def __init__(self, state: Mapping[str, Any]) -> None:
        self._names = parameter_names(state)
        self.leaves: dict[str, Leaf] = {}
        self.entries = {key: self._node(value, (key,)) for key, value in state.items()}

    def _node(self, value: Any, path: KeyPath) -> Node:
        if is_stateful(value):
            is_optimizer = isinstance(value, Optimizer)
            held = self._by_name(value) if is_optimizer else value.state_dict()
            return self._node(held, path) | {"owner": type(value).__name__}
        if _is_dense(value):
            node = self._leaf(value, path)
            node["device"], node["requires_grad"] = str(value.device), value.requires_grad
            node["is_parameter"] = isinstance(value, nn.Parameter)
            return node
        if type(value) not in _MAPPINGS and not _is_branching_sequence(value):
            try:
                return self._leaf(_pickled(value), path)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                if not isinstance(value, Mapping):
                    raise LazyTPUError(f"cannot save {dotted(path)!r}: {error}") from error
        if isinstance(value, Mapping):
            node = {"children": {k: self._node(x, (*path, str(k))) for k, x in value.items()}}
        else:
            node = {"children": [self._node(x, (*path, i)) for i, x in enumerate(value)]}
        if (empty := _empty(value)) is not None:
            node["empty"] = empty
        return node

    def _leaf(self, value: torch.Tensor | bytes, path: KeyPath) -> Node:
        name = dotted(path)
        while name in self.leaves:  # as for the keys 1 and "1", or a key with a dot
            name = f"{name}#{len(self.leaves)}"
            path = (name,)
        self.leaves[name] = leaf = Leaf(path, {"name": name}, value)
        return leaf.node

    def _by_name(self, optimizer: Optimizer) -> dict[str, Any]:
        """As in PyTorch's `get_state_dict`, or by position where no module has a parameter."""
        parameters = [x for group in optimizer.param_groups for x in group["params"]]
        keys = {i: self._names.get(x, [f"#{i}"])[0] for i, x in enumerate(parameters)}
        packed = optimizer.state_dict()
        return packed | {
            "state": {keys.get(index, index): entry for index, entry in packed["state"].items()},
            "param_groups": [
                group | {"params": [keys[index] for index in group["params"]]}
                for group in packed["param_groups"]
            ],
        }


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def is_stateful(value: Any) -> bool:
    holder = type(value) if isinstance(value, Mapping) else value  # some make up any attribute
    return not isinstance(value, type) and callable(getattr(holder, "state_dict", None))


def parameter_names(state: Mapping[str, Any]) -> dict[torch.Tensor, list[str]]:
    """Each one's name, with and without its module's key. The first is the one to save."""
    modules = dict(_modules(state, ()))
    names: dict[torch.Tensor, list[str]] = {}
    for key, module in modules.items():
        for part in module.modules():
            if isinstance(part, FSDPModule):  # after a forward pass it may hold other parameters
                part.reshard()
        for name, parameter in module.named_parameters():
            both = [name, f"{key}.{name}"]
            names[parameter] = both[::-1] if len(modules) > 1 else both
    return names


def _modules(value: Any, path: KeyPath) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(value, nn.Module):
        yield dotted(path), value
    elif isinstance(value, Mapping) or _is_branching_sequence(value):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _modules(child, (*path, key))


def children_of(node: Node) -> dict[Any, Node]:
    children = node.get("children", {})
    return children if isinstance(children, dict) else dict(enumerate(children))


def leaves_of(node: Node) -> list[Node]:
    below = [leaf for child in children_of(node).values() for leaf in leaves_of(child)]
    return [node] if "name" in node else below


def _is_dense(value: Any) -> bool:
    is_known = isinstance(value, nn.Parameter | DTensor | LazyTPUTensor)
    if not (is_known or type(value) is torch.Tensor) or nn.parameter.is_lazy(value):
        return False
    is_special = value.is_quantized or value.is_nested or value.is_meta
    return value.layout == torch.strided and not is_special


def _is_branching_sequence(value: Any) -> bool:
    """A list of plain values is one leaf."""
    is_named_tuple = isinstance(value, tuple) and hasattr(value, "_make")
    if type(value) not in (list, tuple, collections.deque) and not is_named_tuple:
        return False
    return any(
        isinstance(x, torch.Tensor | Mapping) or is_stateful(x) or _is_branching_sequence(x)
        for x in value
    )


def _empty(container: Any) -> Any:
    """None for one that cannot be pickled, such as a `defaultdict` of a lambda."""
    kind: Any = type(container)
    if isinstance(container, tuple):
        empty = kind
    elif kind is collections.defaultdict:
        empty = kind(container.default_factory)
    elif kind is collections.deque:
        empty = kind((), container.maxlen)
    elif kind is list or kind in _MAPPINGS:
        empty = kind()
        getattr(empty, "__dict__", {}).update(getattr(container, "__dict__", {}))
    else:
        return None
    try:
        pickle.dumps(empty)
    except (pickle.PicklingError, TypeError, AttributeError):
        return None
    return empty


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, DTensor):
            raise TypeError("only a dict, list, tuple or state dict can hold a DTensor")
        return NotImplemented


def _pickled(value: Any) -> bytes:
    stream, module = io.BytesIO(), types.SimpleNamespace(__name__="pickle", Pickler=_Pickler)
    torch.save(value, stream, pickle_module=module)
    return stream.getvalue()
