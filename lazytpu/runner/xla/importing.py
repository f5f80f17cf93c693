"""Makes the modules of `torch_xla` when a script imports them, and hides them from libraries."""

import dis
import importlib.metadata
import importlib.util
import itertools
import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType, ModuleType
from typing import Any

import torch

from lazytpu.ir import source
from lazytpu.patching import When, changes, patch
from lazytpu.record.tensor import DEVICE_TYPE
from lazytpu.runner.xla import names

_ROOT = "torch_xla"
_MACHINERY = ("importlib", "_frozen_importlib", "_frozen_importlib_external", "runpy", "lazytpu")
#: PyTorch/XLA's variables for its CPU back end, and ours.
_CPU_VARIABLES = {"PJRT_DEVICE": "LAZYTPU_PLATFORM", "CPU_NUM_DEVICES": "JAX_NUM_CPU_DEVICES"}


def is_needed() -> bool:
    """Whether the script asks for the package, or a library that would fail without it.

    Other libraries only look for it, and would take their paths for PyTorch/XLA in a CUDA script.
    """
    stack = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    callers = (frame for frame in stack if _package_of(frame) not in _MACHINERY)
    libraries = [*itertools.takewhile(lambda frame: not source.is_users(frame.f_code), callers)]
    is_lookup = any(frame.f_code is importlib.util.find_spec.__code__ for frame in stack)
    return not libraries or not (is_lookup or any(map(_handles_errors, libraries)))


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _handles_errors(frame: FrameType) -> bool:
    handlers = dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
    return any(handler.start <= frame.f_lasti < handler.end for handler in handlers)


class _Module(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if (path := f"{self.__name__}.{name}") in names.MODULES:
            return importlib.import_module(path)
        raise AttributeError(names.refusal(path))


class _Distribution(importlib.metadata.Distribution):
    """A library that finds the package goes on to ask for its version."""

    def read_text(self, filename: str) -> str | None:
        return f"Name: {_ROOT}\nVersion: {names.VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        raise FileNotFoundError(f"lazytpu's {_ROOT} has no files")


class _Importer:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != _ROOT:
            return None
        if name not in names.MODULES:
            # It has no `name`, or `from package import x` would swap it for Python's own message.
            raise ModuleNotFoundError(names.refusal(name))
        # An installed PyTorch/XLA must not load for anyone, since it would take the chips.
        if name == _ROOT and not is_needed() and PathFinder.find_spec(name) is None:
            return None
        return ModuleSpec(name, self, origin="lazytpu", is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        members = names.members(module.__name__)
        vars(module).update({name: pkgutil.resolve_name(home) for name, home in members.items()})
        vars(module)["__all__"] = [name for name in members if not name.startswith("_")]
        if module.__name__ == _ROOT:
            _follow_variables()

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        asked = (getattr(context, "name", None) or "").replace("-", "_")
        if asked == _ROOT and isinstance(sys.modules.get(_ROOT), _Module):
            yield _Distribution()


def _follow_variables() -> None:
    for theirs, ours in _CPU_VARIABLES.items():
        if (value := os.environ.get(theirs, "")) == "CPU" or value.isdecimal():
            os.environ.setdefault(ours, value.lower())


def _compile(original: Any, *args: Any, **options: Any) -> Any:
    if options.get("backend") in ("openxla", "openxla_eval"):
        options["backend"] = DEVICE_TYPE
    return original(*args, **options)


def _rendezvous(url: str, **options: Any) -> Any:
    return importlib.import_module("lazytpu.runner.xla.launching").rendezvous()


def _for_spmd(name: str) -> changes.Change:
    """An attribute of tensors, which they have only once the script has imported that part."""

    def get(tensor: torch.Tensor) -> Any:
        if (spmd := sys.modules.get("lazytpu.runner.xla.spmd")) is None:
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        return getattr(spmd, name)(tensor)

    return changes.add(f"torch:Tensor.{name}", property(get))


_importer = _Importer()
patch(
    When.RUN,
    "An importer of `torch_xla`",
    changes.call(
        "sys:meta_path",
        lambda finders: finders.insert(0, _importer),
        lambda finders: finders.remove(_importer),
    ),
    why="A script for PyTorch/XLA gets lazytpu under that name",
    test="runner/test_xla_scripts.py::test_xla_means_this_device",
)
patch(
    When.RUN,
    '`torch.compile(backend="openxla")`',
    changes.wrap("torch:compile", _compile),
    why="It is the `lazytpu` back end",
    test="runner/test_xla_scripts.py::test_xla_means_this_device",
)
patch(
    When.RUN,
    *map(_for_spmd, ("global_tensor", "sharding_spec", "local_shards")),
    why="What PyTorch/XLA's `mark_sharding` returns has them. Here it returns the tensor itself",
    test="runner/test_xla_scripts.py::test_xla_means_this_device",
)
patch(
    When.RUN,
    'The `init_method` `"xla://"`',
    changes.put("torch.distributed.rendezvous:_rendezvous_handlers", "xla", _rendezvous),
    why="It finds the processes that `torch_xla.launch` or `torchrun` started",
    test="runner/test_xla_scripts.py::test_launched_processes",
    only_if=torch.distributed.is_available,
)
