"""Puts a checkpoint into a state. All is checked and read before anything is changed."""

import copy
import enum
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lazytpu.errors import LazyTPUError
from lazytpu.parallel.checkpoints import outlines, staging
from lazytpu.parallel.checkpoints.outlines import KeyPath, Node, children_of, dotted, is_stateful
from lazytpu.parallel.checkpoints.reading import Reader, guessed

Action = Callable[[], Any]
"""Makes the changes for one node, and gives its value."""

#: What `DistributedDataParallel` and `torch.compile` add to names.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")


class _Role(enum.Enum):
    """Says what becomes of a saved tensor that does not fit the one in its place."""

    WEIGHT = "it is cast, and refused if its shape differs"
    NAMED = "it is refused, since the caller may hold the other"
    LOOSE = "it takes the other's place"


class Restoration:
    def __init__(self, state: MutableMapping[str, Any], reader: Reader) -> None:
        self._state, self._reader, self._names = state, reader, outlines.parameter_names(state)
        self._staged: dict[str, staging.StagedTensor] = {}
        self._objects: dict[str, Any] = {}
        #: The containers that are to be filled in place. It keeps them, and so their ids, alive.
        self._claimed: dict[int, Any] = {}
        self._actions: dict[str, Action] = {}
        for key, value in state.items():
            if (node := reader.entry(key)) is not None:
                self._add(key, node, value)
            elif reader.has_outlines or not _has_no_leaves(value):
                raise LazyTPUError(f"it has no entry {key!r}")
        for key in reader.keys() if isinstance(state, MutableMapping) else ():
            if key not in state:
                self._add_missing(key)
        reader.fill({name: staged.parts for name, staged in self._staged.items()})
        staging.unalias(self._staged.values())

    def apply(self) -> None:
        for key, action in self._actions.items():
            value = action()
            if key not in self._state or value is not self._state[key]:
                self._state[key] = value

    def _add(self, key: str, node: Node, fresh: Any) -> None:
        self._objects |= self._reader.objects(node)
        self._actions[key] = self._plan(node, fresh, (key,), _Role.NAMED, in_place=True)

    def _add_missing(self, key: str) -> None:
        """Adds a saved entry that the state lacks, unless it needs a module or the like."""
        try:
            node = self._reader.entry(key)
            if node is not None and not _has_owner(node):
                self._add(key, node, None)
        except (ImportError, AttributeError) as error:
            warnings.warn(f"the checkpoint's {key!r} is left out: {error}", stacklevel=4)

    def _plan(self, node: Node, fresh: Any, path: KeyPath, role: _Role, in_place: bool) -> Action:
        if is_stateful(fresh):
            return self._stateful(node, fresh, path)
        if "owner" in node and not isinstance(fresh, Mapping):
            raise LazyTPUError(
                f"{dotted(path)!r} is the state of a {node['owner']}. Put one there to load it "
                "into, or a dict."
            )
        if self._reader.tensor(node):
            return self._tensor(node, fresh, path, role)
        if "children" in node:
            return self._container(node, fresh, path, role, in_place)
        value = self._objects[node["name"]]
        if in_place and type(value) is type(fresh) is list and self._claim(fresh):
            return lambda: _filled(fresh, value)
        return lambda: value

    def _stateful(self, node: Node, fresh: Any, path: KeyPath) -> Action:
        whole: Any = self._objects.get(node.get("name", ""))
        if is_stateful(whole):
            contents = whole.state_dict  # format 1 pickled the ones that were inside a dict
        elif isinstance(fresh, Optimizer):
            contents = self._optimizer(node, fresh, path)
        elif isinstance(fresh, nn.Module):
            contents = self._module(node, fresh, path)
        else:
            plain, held = node.copy(), fresh.state_dict()
            if not plain.pop("owner", None) and isinstance(held, Mapping):
                _keyed(node, path)
            contents = self._plan(plain, held, path, _Role.LOOSE, in_place=False)
        return lambda: _loaded(fresh, contents())

    def _module(self, node: Node, module: nn.Module, path: KeyPath) -> Action:
        current, saved = module.state_dict(), _keyed(node, path)
        if saved.keys() != current.keys():
            ours = {_unwrapped(key): key for key in current}
            theirs = {ours.get(_unwrapped(key), key): child for key, child in saved.items()}
            saved = theirs if len(theirs) == len(saved) else saved
        if node.get("has_text_keys"):
            saved = _with_text_keys_matched(saved, current)
        if extra := [key for key in saved if key not in current]:
            raise LazyTPUError(f"it has {dotted((*path, extra[0]))!r}, which the module lacks")
        if missing := [key for key in current if key not in saved]:
            raise LazyTPUError(f"it lacks {dotted((*path, missing[0]))!r}, which the module has")
        actions = {}
        for key, child in saved.items():
            role = _Role.LOOSE if key.rpartition(".")[2] == "_extra_state" else _Role.WEIGHT
            actions[key] = self._plan(child, current[key], (*path, key), role, in_place=False)
            if staged := self._staged.get(child.get("name", "")):
                staged.may_be_replaced = False
        # The module's own state dict carries version numbers.
        return lambda: _filled(current, {key: action() for key, action in actions.items()})

    def _optimizer(self, node: Node, optimizer: Optimizer, path: KeyPath) -> Action:
        saved, groups = _keyed(node, path), optimizer.param_groups
        saved_groups: Any = saved.get("param_groups", {}).get("children", ())
        if len(saved_groups) != len(groups):
            raise LazyTPUError(
                f"{dotted((*path, 'param_groups'))!r} has {len(saved_groups)} groups, and the "
                f"optimizer has {len(groups)}"
            )
        owners: dict[str, torch.Tensor] = {}
        orders = []
        for index, (saved_group, group) in enumerate(zip(saved_groups, groups, strict=True)):
            names = [*map(str, self._objects[saved_group["children"]["params"]["name"]])]
            where = dotted((*path, "param_groups", index))
            orders.append(self._in_order(names, group["params"], where))
            owners.update(zip(orders[-1], group["params"], strict=True))
        entries = {
            str(name): self._optimizer_state(entry, owners.get(str(name)), (*path, "state", name))
            for name, entry in _keyed(saved.get("state", {"children": {}}), path).items()
        }
        rest = node | {"children": {key: x for key, x in saved.items() if key != "state"}}
        current = {"param_groups": [group | {"params": None} for group in groups]}
        settings = self._container(rest, current, path, _Role.LOOSE, in_place=False)

        def contents() -> dict[str, Any]:
            packed = settings() | {"state": {name: entry() for name, entry in entries.items()}}
            for group, order in zip(packed["param_groups"], orders, strict=True):
                if group["params"] != order:
                    group["params"] = order
                    group.pop("param_names", None)
            return packed

        return contents

    def _in_order(self, saved: list[str], parameters: list[torch.Tensor], where: str) -> list[str]:
        """The saved name of each parameter. An optimizer matches them by position."""
        if len(saved) != len(parameters):
            raise LazyTPUError(
                f"{where!r} has {len(saved)} parameters, and the optimizer's has {len(parameters)}"
            )
        exact, unwrapped = set(saved), {_unwrapped(name): name for name in saved}
        order = []
        for parameter, positional in zip(parameters, saved, strict=True):
            own = self._names.get(parameter, [])
            found = [x for x in own if x in exact] or [
                unwrapped[x] for x in map(_unwrapped, own) if x in unwrapped
            ]
            is_unnamed = positional.removeprefix("#").isdigit()
            order.append(found[0] if found else positional if is_unnamed else "")
        if lacking := exact - set(order):
            raise LazyTPUError(
                f"{where!r} has {min(lacking)!r}, which is not among this optimizer's parameters. "
                "Pass the model along with it, as when it was saved."
            )
        return order

    def _optimizer_state(self, node: Node, parameter: torch.Tensor | None, path: KeyPath) -> Action:
        """A parameter's state, which a new optimizer has none of, is split as the parameter is."""
        if stored := self._reader.tensor(node):
            like = _if_tensor(parameter) if path[-1] != "step" else None
            staged = self._staged[node["name"]] = staging.StagedTensor(stored, node, like)
            return staged.deliver
        if "name" in node:
            return lambda: self._objects[node["name"]]
        actions = {
            k: self._optimizer_state(x, parameter, (*path, k)) for k, x in children_of(node).items()
        }
        return lambda: _built(node, None, {key: action() for key, action in actions.items()})

    def _container(
        self, node: Node, fresh: Any, path: KeyPath, role: _Role, in_place: bool
    ) -> Action:
        is_mapping, saved = isinstance(node["children"], dict), children_of(node)
        if not isinstance(fresh, Mapping if is_mapping else Sequence) or isinstance(fresh, str):
            fresh = None
        current = dict(fresh if is_mapping else enumerate(fresh)) if fresh is not None else {}
        if node.get("has_text_keys"):
            saved = _with_text_keys_matched(saved, current)
        if role is _Role.NAMED and "_metadata" in getattr(fresh, "__dict__", ()):  # a state dict
            role = _Role.WEIGHT
        elif not is_mapping:
            role = _Role.LOOSE
        # Without an outline, a tensor that is new goes where the others in its container are.
        device = next((x.device for x in current.values() if isinstance(x, torch.Tensor)), "cpu")
        for child in saved.values():
            child.setdefault("device", str(device))
        actions = {
            key: self._plan(child, current.get(key), (*path, key), role, in_place)
            for key, child in saved.items()
        }
        is_alike = type(node.get("empty", fresh)) is type(fresh)
        is_mutable = isinstance(fresh, MutableMapping) or type(fresh) is list
        refills = in_place and is_alike and is_mutable and self._claim(fresh)

        def rebuild() -> Any:
            values = {key: action() for key, action in actions.items()}
            if refills:
                return _filled(fresh, values if is_mapping else values.values())
            return _built(node, fresh, values)

        return rebuild

    def _claim(self, container: Any) -> bool:
        """Whether the container may be filled in place. One that is held twice is filled once."""
        is_free = id(container) not in self._claimed
        self._claimed[id(container)] = container
        return is_free

    def _tensor(self, node: Node, fresh: Any, path: KeyPath, role: _Role) -> Action:
        stored = self._reader.tensor(node)
        assert stored is not None
        like = _if_tensor(fresh)
        role = _Role.WEIGHT if isinstance(like, nn.Parameter) else role
        misfit = like is not None and _misfit(stored, like, dotted(path), role is _Role.WEIGHT)
        if misfit and like is not None:
            is_placeholder = like.numel() == 0 or like.is_meta
            if role is _Role.WEIGHT or (role is _Role.NAMED and not is_placeholder):
                hint = "" if role is _Role.WEIGHT else ". Put None there to get it as it was saved."
                raise LazyTPUError(misfit + hint)
            like = None if like.is_meta else like
        overwrites = like is not None and not misfit and not _is_expanded(like)
        staged = self._staged[node["name"]] = staging.StagedTensor(stored, node, like, overwrites)
        return staged.deliver


def _if_tensor(value: Any) -> torch.Tensor | None:
    """A lazy module's parameter has no shape yet, and does not count. Nor does a sparse tensor."""
    is_shaped = isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)
    return value if is_shaped and value.layout == torch.strided else None


def _is_expanded(tensor: torch.Tensor) -> bool:
    pairs = zip(tensor.shape, tensor.stride(), strict=True) if tensor.numel() else ()
    return any(size > 1 and not stride for size, stride in pairs)


def _misfit(stored: Any, fresh: torch.Tensor, name: str, may_round: bool) -> str | None:
    saved, current = stored.properties.dtype, fresh.dtype
    if fresh.is_meta:
        return f"{name!r} is on the meta device, which holds no values. Call to_empty() first."
    if stored.size != fresh.shape:
        return f"Size mismatch for {name!r}: {list(stored.size)} is saved, not {list(fresh.shape)}"
    if saved == current or (may_round and torch.can_cast(saved, current)):
        return None
    is_wider = saved.itemsize < current.itemsize and saved.is_signed <= current.is_signed
    if is_wider and torch.can_cast(saved, current) and torch.can_cast(current, saved):
        return None
    return f"Type mismatch for {name!r}: {saved} is saved, which {current} cannot hold"


def _keyed(node: Node, path: KeyPath) -> dict[Any, Node]:
    if not isinstance(children := node.get("children"), dict):
        raise LazyTPUError(f"{dotted(path)!r} is not a state dict")
    return children


def _unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _has_owner(node: Node) -> bool:
    return "owner" in node or any(map(_has_owner, children_of(node).values()))


def _has_no_leaves(value: Any) -> bool:
    """Whether it has no leaves, so that format 1 kept no trace of it."""
    value = value.state_dict() if is_stateful(value) else value
    if isinstance(value, list):
        return bool(value) and all(map(_has_no_leaves, value))
    return isinstance(value, Mapping) and all(map(_has_no_leaves, value.values()))


def _with_text_keys_matched(saved: dict[Any, Node], current: Mapping[Any, Any]) -> dict[Any, Node]:
    """For a node without an outline. The fresh container shows what type its keys have."""
    known = {str(key): key for key in current}
    has_numbers = bool(current) and all(type(key) is int for key in current)

    def key_for(text: Any) -> Any:
        is_number = has_numbers and re.fullmatch(r"-?\d+", str(text))
        return known.get(text, int(text) if is_number else text)

    matched = {key_for(text): child for text, child in saved.items()}
    for key, value in current.items():
        if key not in matched and _has_no_leaves(value):
            matched[key] = guessed([] if isinstance(value, list) else {})
    return matched


def _built(node: Node, fresh: Any, values: dict[Any, Any]) -> Any:
    is_mapping = isinstance(node["children"], dict)
    empty = node.get("empty")
    if empty is None and isinstance(fresh, tuple) and len(fresh) == len(values):
        empty = type(fresh)
    if isinstance(empty, type):
        return getattr(empty, "_make", empty)(values.values())
    if empty is None:
        empty = copy.copy(fresh) if isinstance(fresh, dict) else {} if is_mapping else []
    return _filled(empty, values if is_mapping else values.values())


def _filled(container: Any, values: Mapping[Any, Any] | Iterable[Any]) -> Any:
    container.clear()
    if isinstance(values, Mapping):
        for key, value in values.items():  # a `Counter` would add them in `update`
            container[key] = value
    else:
        container.extend(values)
    return container


def _loaded(holder: Any, contents: Any) -> Any:
    holder.load_state_dict(contents)
    return holder
