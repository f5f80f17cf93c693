"""Writes the calls of attention kernels. On a mesh, each device calls one on its own part."""

from typing import Any

from lazytpu import hlo
from lazytpu.ir import TensorType, attention
from lazytpu.ir.attention import ATTENTION, Kernel
from lazytpu.ir.instructions import FOREIGN, PER_DEVICE, Block, Id, Instruction, Module
from lazytpu.ir.sharding import Sharding
from lazytpu.passes.rewriting import Rewriter, rewrite
from lazytpu.passes.splitting import Splits


class KernelError(Exception):
    """A kernel cannot be used, as when the installed JAX fails to write it."""

    def __init__(self, kernel: Kernel, cause: Exception) -> None:
        super().__init__(f"{type(cause).__name__}: {cause}")
        self.kernel = kernel


def kernels_in(module: Module) -> tuple[Kernel, ...]:
    return (*dict.fromkeys(x.attributes["kernel"] for x in module.walk() if x.name == ATTENTION),)


def call_kernels(module: Module) -> Module:
    splits = Splits(module) if module.mesh else None

    def call(rewriter: Rewriter, x: Instruction) -> Instruction:
        if splits is None:
            return _foreign(rewriter, x)
        axes, names = _mesh_axes(module, splits, x), x.attributes["names"]

        def parts(values: tuple[Id, ...], names: tuple[str, ...]) -> tuple[tuple[Id, ...], Any]:
            """For each value, a new one for a device's part of it, and how it is split."""
            first, shardings = len(rewriter.types), []
            for (shape, dtype), name in zip(
                map(module.types.__getitem__, values), names, strict=True
            ):
                dims = zip(shape, attention.AXES[name], strict=True)
                spec = tuple(axes.get(letter, ()) if size > 1 else () for size, letter in dims)
                shardings.append(sharding := Sharding(module.mesh, spec))
                rewriter.types.append(TensorType(sharding.part_shape(shape), dtype))
            return tuple(range(first, len(rewriter.types))), tuple(shardings)

        operands, taken = parts(x.operands, names)
        results, given = parts(x.results, attention.results_of(names))
        inner = _foreign(rewriter, x._replace(operands=operands, results=results))
        regions = (Block(operands, [inner], results),)
        attributes = {"taken": taken, "given": given}
        return x._replace(name=PER_DEVICE, attributes=attributes, regions=regions)

    return rewrite(module, {ATTENTION: call})


def _mesh_axes(module: Module, splits: Splits, x: Instruction) -> dict[str, tuple[str, ...]]:
    """The axes that split the batch and the heads. Those that split a sequence go to either."""
    q, k = x.operands[:2]
    sizes, (batch, groups, *_) = dict(module.mesh), module.types[k].shape
    left, chosen = {"b": batch, "h": groups}, dict[str, tuple[str, ...]](b=(), h=())
    for dim, letters in enumerate(("b", "h", "hb")):
        for axis in splits.axes_of(q, dim):
            for letter in letters:
                if axis in sizes and left[letter] % sizes[axis] == 0:
                    left[letter] //= sizes.pop(axis)
                    chosen[letter] += (axis,)
    return chosen | {"g": chosen["h"]}


def _foreign(rewriter: Rewriter, x: Instruction) -> Instruction:
    from lazytpu.runtime.attention import calls  # it imports JAX's kernels

    options = dict(x.attributes)
    kernel, names = options.pop("kernel"), options.pop("names")
    types = (rewriter.types[operand] for operand in x.operands)
    specs = tuple((shape, str(dtype).removeprefix("torch.")) for shape, dtype in types)
    call = calls.Call(kernel.platform, kernel.chip, **options, threefry=hlo.threefry)
    try:
        lowered = calls.lowered(kernel.name.split()[0], call, names, specs)
    except Exception as error:
        raise KernelError(kernel, error) from error
    return x._replace(name=FOREIGN, attributes={"callee": lowered.name, "text": lowered.text})
