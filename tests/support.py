"""What many tests share."""

import gc
import os
import subprocess
import sys
import textwrap
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils import _pytree as pytree

import lazytpu
from lazytpu.runtime import executables, gpu_compiler, options, tpu_compiler

DEVICE = "lazytpu"
ROOT = Path(__file__).parent.parent

needs_libtpu = pytest.mark.skipif(
    not tpu_compiler.installed(), reason="libtpu, the TPU compiler, is not installed"
)
needs_gpu_compiler = pytest.mark.skipif(
    not gpu_compiler.installed(), reason="the cuda extra, with XLA's GPU compiler, is not installed"
)

#: XLA's passes over the program all run, but its machine code is made in a fifth of the time.
_QUICK = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}
if f"jaxlib=={metadata.version('jaxlib')}" not in (ROOT / "constraints.txt").read_text().split():
    _QUICK = {}  # XLA stops at an option that it does not know


def compiling_quickly():
    return mock.patch.dict(options._BY_PLATFORM["cpu"], _QUICK)


def child_environment(**changes):
    """For a process that compiles as the running test does. A variable set to None is removed."""
    in_force = [name for name in _QUICK if name in options._BY_PLATFORM["cpu"]]
    flags = " ".join(f"--{name}={str(_QUICK[name]).lower()}" for name in in_force)
    merged = {"XLA_FLAGS": flags or None, **os.environ, **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def to_device(tree):
    def move(tensor):
        return tensor.detach().to(DEVICE).requires_grad_(tensor.requires_grad)

    return pytree.tree_map_only(torch.Tensor, move, tree)


def assert_same(actual, expected, **tolerances):
    """Compares nested tensors, numbers and strings, whatever their devices."""
    (got, got_shape), (want, want_shape) = map(pytree.tree_flatten, (actual, expected))
    assert got_shape == want_shape
    for a, b in zip(got, want, strict=True):
        if isinstance(b, torch.Tensor):
            torch.testing.assert_close(
                a.detach().cpu(), b.detach().cpu(), equal_nan=True, **tolerances
            )
        elif isinstance(b, float):
            torch.testing.assert_close(a, b, equal_nan=True, **tolerances)
        else:
            assert a == b


def assert_matches_cpu(fn, *args, **tolerances):
    """`fn` gives eager CPU's answer with no fallback, and so do its inputs' gradients."""

    def run(inputs):
        result = fn(*inputs)
        leaves = [x for x in pytree.tree_leaves(inputs) if getattr(x, "requires_grad", False)]
        outputs = [x for x in pytree.tree_leaves(result) if getattr(x, "requires_grad", False)]
        if not (leaves and outputs):
            return result
        generator = torch.Generator().manual_seed(0)
        seeds = [torch.randn(x.shape, dtype=x.dtype, generator=generator) for x in outputs]
        seeds = [seed.to(x.device) for seed, x in zip(seeds, outputs, strict=True)]
        return result, torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)

    before = lazytpu.metrics().fallbacks
    assert_same(run(to_device(args)), run(args), **tolerances)
    assert lazytpu.metrics().fallbacks == before


def temporary_bytes(*tensors):
    """What XLA sets aside for the pending work behind these tensors, or for all of it."""
    executable = executables.compile_code(lazytpu.graph(*tensors)._code)
    return executable.get_compiled_memory_stats().temp_size_in_bytes


def run_script(code, *args, **environment):
    """Runs Python source in a new process."""
    merged = child_environment(**environment)
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    return subprocess.run(command, env=merged, capture_output=True, text=True, timeout=600)


def output_of(code, *args, **environment):
    result = run_script(code, *args, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def public_functions(module):
    return {
        name: value
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__ and not name.startswith("_")
    }


def leave_room(monkeypatch, nbytes):
    """Sets the device's limit to this many bytes more than are in use."""
    lazytpu.mark_step(wait=True)
    gc.collect()  # or the tensors of earlier tests would make room later
    limit = torch.lazytpu.memory_allocated() + nbytes
    monkeypatch.setenv("LAZYTPU_MEMORY_MB", repr(limit / 2**20))


class Hungry(torch.nn.Module):
    """Gives a loss. Its memory grows with the square of the batch, whatever is recomputed."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4, affine=False)
        self.table = None

    def forward(self, x):
        if self.table is None:  # a cache that the first step fills
            self.table = torch.arange(4.0, device=x.device).cos()
        x = self.norm(self.linear(x).tanh() * self.table)
        largest = (x.detach() @ x.detach().T).sort(0).values[-1:].T  # no tile of rows serves
        return (x * largest).mean()

    @staticmethod
    def batch(rows):
        return torch.randn(rows, 4, generator=torch.Generator().manual_seed(rows))
