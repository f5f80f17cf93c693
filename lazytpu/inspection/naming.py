"""Works out what the user calls a graph's tensors and modules, at the moment of asking."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from lazytpu.diagnostics import callers
from lazytpu.diagnostics.printing import BUFFER, GRADIENT, PARAMETER, STATE, Labels, Name, Scope
from lazytpu.ir import Function, Node, locations
from lazytpu.record.tensor import LazyTPUTensor, ref_of
from lazytpu.tape.storage import Storage


def label(graph: Function, holders: Mapping[int, Storage]) -> Labels:
    """`holders` has the storage that holds, or once held, each of some values."""
    variables = callers.variables(callers.nearest_frame())
    called = {
        node.value: module
        for node in graph.nodes
        if node.source and node.source[4] and (module := node.source[4]()) is not None
    }
    names, scopes = _of_models([*called.values()], variables)
    for name, value in variables.items():
        if (storage := _whole_storage(value)) is not None:
            names.setdefault(storage, Name(name))
    by_value = {
        value: scopes[id(module)] for value, module in called.items() if id(module) in scopes
    }
    _adopt_strays(graph, called, by_value, {scope.path: scope for scope in scopes.values()})
    return Labels({value: names[s] for value, s in holders.items() if s in names}, by_value)


def scopes_of(called: list[nn.Module]) -> dict[int, Scope]:
    """By id, for the models that hold these modules."""
    return _of_models(called, callers.variables(callers.nearest_frame("torch")))[1]


def _of_models(
    called: list[nn.Module], variables: dict[str, Any]
) -> tuple[dict[Storage, Name], dict[int, Scope]]:
    names: dict[Storage, Name] = {}
    scopes: dict[int, Scope] = {}
    if called:
        everything = [*called, *callers.in_reach(nn.Module, torch.optim.Optimizer)]
        everything = list({id(x): x for x in everything}.values())
        models = _models({*map(id, called)}, everything)
        for name, model in _named(models, variables):
            # One model's parts go by their state_dict names, unless those start with a number.
            bare = len(models) == 1 and not any(key.isdigit() for key in model._modules)
            _label_model(model, name, bare, names, scopes)
        _label_states(everything, names)
    return names, scopes


def _adopt_strays(
    graph: Function,
    called: dict[int, nn.Module],
    by_value: dict[int, Scope],
    by_path: dict[tuple[str, ...], Scope],
) -> None:
    """Gives the ops of a module that no model holds the scope of the ops around them."""
    before: Node | None = None
    strays: list[int] = []
    for node in graph.nodes:
        if node.value in by_value:
            if strays and before and node.source and before.source:
                paths = zip(by_value[before.value].path, by_value[node.value].path, strict=False)
                shared = tuple(a for a, _ in itertools.takewhile(lambda p: p[0] == p[1], paths))
                if shared in by_path and before.source[:2] == node.source[:2]:
                    by_value.update(dict.fromkeys(strays, by_path[shared]))
            before, strays = node, []
        elif node.value in called:
            strays.append(node.value)


def _models(called: set[int], everything: list[Any]) -> list[nn.Module]:
    """The outermost modules that hold the called ones, the largest first."""
    modules = [m for m in everything if isinstance(m, nn.Module) and "_modules" in vars(m)]
    children = {id(x) for module in modules for x in module.modules() if x is not module}
    reach = [
        (called.intersection(map(id, module.modules())), module)
        for module in modules
        if id(module) not in children
    ]
    models, covered = [], set[int]()
    for held, module in sorted(reach, key=lambda item: -len(item[0])):
        if not held <= covered:
            models.append(module)
            covered |= held
    # A loss has no parts to name, and would only make the model's names longer.
    return [model for model in models if model._modules or model._parameters or model._buffers]


def _named(models: list[nn.Module], variables: dict[str, Any]) -> Iterator[tuple[str, nn.Module]]:
    taken: set[str] = set()
    for model in models:
        own = (name for name, value in variables.items() if value is model and name != "self")
        name = next(own, type(model).__name__.lower())
        while name in taken:
            name += "_"
        taken.add(name)
        yield locations.printable(name), model


def _label_model(
    model: nn.Module, name: str, bare: bool, names: dict[Storage, Name], scopes: dict[int, Scope]
) -> None:
    for path, module in model.named_modules():
        steps = tuple(locations.printable(path).split(".")) if path else ()
        shown = steps if bare else (name, *steps)
        scopes.setdefault(id(module), Scope((name, *steps), ".".join(shown) or name))
        for role, tensors in ((PARAMETER, module._parameters), (BUFFER, module._buffers)):
            for key, tensor in tensors.items():
                if (storage := _whole_storage(tensor)) is None:
                    continue
                text = ".".join((*shown, locations.printable(key)))
                names.setdefault(storage, Name(text, role))
                if tensor.is_leaf and (grad := _whole_storage(tensor.grad)) is not None:
                    names.setdefault(grad, Name(f"{text}.grad", GRADIENT))


def _label_states(everything: list[Any], names: dict[Storage, Name]) -> None:
    for optimizer in everything:
        if isinstance(optimizer, torch.optim.Optimizer):
            for parameter, state in vars(optimizer).get("state", {}).items():
                owner = names.get(_whole_storage(parameter))  # type: ignore[arg-type]
                for key, tensor in state.items() if owner and isinstance(state, dict) else ():
                    if owner and (storage := _whole_storage(tensor)) is not None:
                        text = locations.printable(f"{owner.text}.{key}")
                        names.setdefault(storage, Name(text, STATE))


def _whole_storage(tensor: Any) -> Storage | None:
    if not issubclass(type(tensor), LazyTPUTensor):
        return None
    storage, layout, _ = ref_of(tensor)
    return storage if layout.type.nbytes == storage.nbytes else None
