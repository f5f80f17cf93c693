"""Registers the back end. The rest of it is imported when the first group is made."""

from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

from lazytpu.patching import changes
from lazytpu.patching.table import When, patch
from lazytpu.record.tensor import DEVICE_TYPE


def _make_group(options: Any, _: Any = None) -> Any:
    return import_module("lazytpu.distributed.group").make(options)


def _register(backends: Any) -> None:
    backends.register_backend(DEVICE_TYPE, _make_group, True, [DEVICE_TYPE, "cpu"])


def _configure(init: Any, config: Any, backend: str) -> None:
    """A script makes its group before its first tensor, when PyTorch would still choose Gloo."""
    is_open = backend == dist.Backend.UNDEFINED and torch._C._get_accelerator().type == "cpu"
    init(config, DEVICE_TYPE if is_open else backend)


patch(
    When.IMPORT,
    "The back end `lazytpu` of `torch.distributed`",
    changes.call("torch.distributed:Backend", _register),
    changes.wrap("torch.distributed:BackendConfig.__init__", _configure),
    why="It is this device's default, and serves a group that names none unless there is a GPU",
    test="distributed/test_ranks.py::test_two_ranks",
    only_if=dist.is_available,
)
