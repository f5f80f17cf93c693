"""PyTorch's OpInfo entries, their samples, and copies of those on either device."""

import functools
import random
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.opinfo.core import OpInfo, SampleInput
from torch.utils import _pytree as pytree

MOST_SAMPLES = 20
_CUDA_ONLY = ("jiterator", "torch._scaled_mm")


@functools.cache
def everything() -> dict[str, OpInfo]:
    # The database reseeds around each random op, which would make all its draws the same.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return {entry.full_name: entry for entry in database.op_db}


def why_left_out(entry: OpInfo) -> str | None:
    if "sparse" in entry.full_name:
        return "sparse"
    if entry.full_name.startswith(_CUDA_ONLY) or not entry.supported_dtypes("cpu"):
        return "CUDA only"
    return None


def leaves_memory_unset(entry: OpInfo) -> bool:
    """torch 2.11's database does not say."""
    return getattr(entry, "has_nondeterministic_output", "empty" in entry.name)


def checked() -> dict[str, OpInfo]:
    return {name: entry for name, entry in everything().items() if not why_left_out(entry)}


def fixed_sample() -> list[str]:
    families = tomllib.loads(Path(__file__).with_name("sample.toml").read_text())
    return [name for names in families.values() for name in names]


def samples(entry: OpInfo, dtype: torch.dtype, requires_grad: bool = False) -> list[SampleInput]:
    """All of the entry's dense samples, or a seeded choice where there are many."""
    torch.manual_seed(0)
    dense = [
        sample
        for sample in entry.sample_inputs("cpu", dtype, requires_grad=requires_grad)
        if all(x.layout == torch.strided for x in tensors_in(sample.input, sample.args))
    ]
    chosen = random.Random(0).sample(range(len(dense)), min(len(dense), MOST_SAMPLES))
    return [dense[index] for index in sorted(chosen)]


def tensors_in(*trees: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


@dataclass
class Call:
    """A sample's arguments on one device."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: str
    differentiable_part: Callable[[Any], Any]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return tensors_in(self.args, self.kwargs)


def copy_to(device: str, entry: OpInfo, sample: SampleInput, widen: bool = False) -> Call:
    """The copies keep the sample's strides, offsets and shared storage.

    With `widen`, floating-point tensors and dtypes become their 64-bit kind.
    """
    memories: dict[Any, torch.Tensor] = {}

    def kind(dtype: torch.dtype) -> torch.dtype:
        inexact = dtype.is_floating_point or dtype.is_complex
        return torch.promote_types(dtype, torch.float64) if widen and inexact else dtype

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, torch.dtype):
            return kind(leaf)
        if not isinstance(leaf, torch.Tensor):
            return leaf
        storage = leaf.untyped_storage()
        key = (storage._cdata, leaf.dtype)
        if key not in memories:
            flat = torch.empty(0, dtype=leaf.dtype).set_(storage)
            memories[key] = flat.to(device, kind(leaf.dtype), copy=True)
        view = memories[key].as_strided(leaf.shape, leaf.stride(), leaf.storage_offset())
        view = view.conj() if leaf.is_conj() else view._neg_view() if leaf.is_neg() else view
        return view.detach().requires_grad_(leaf.requires_grad)

    def copy_all(tree: Any) -> Any:
        return pytree.tree_map(copy, tree, is_leaf=lambda x: isinstance(x, torch.Size))

    args, kwargs = copy_all((sample.input, *sample.args)), copy_all(dict(sample.kwargs))
    if entry.name == "tensor_split":  # PyTorch wants the split points on the CPU
        args = (args[0], *sample.args)
    if "device" in kwargs or entry.is_factory_function:
        kwargs["device"] = device
    return Call(args, kwargs, device, sample.output_process_fn_grad)


def describe(sample: SampleInput) -> str:
    def brief(leaf: Any) -> Any:
        return f"<{str(leaf.dtype)[6:]}{list(leaf.shape)}>" if torch.is_tensor(leaf) else leaf

    args, kwargs = pytree.tree_map(brief, ([sample.input, *sample.args], dict(sample.kwargs)))
    parts = [*map(str, args), *(f"{name}={value}" for name, value in kwargs.items())]
    return ", ".join(parts).replace("'", "")[:200]
