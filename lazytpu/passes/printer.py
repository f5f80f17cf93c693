"""Writes a module as MLIR. No other code knows that syntax, and none reads it back."""

import functools
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from lazytpu.ir import collectives, dtypes
from lazytpu.ir.instructions import (
    CONSTANT,
    FENCE,
    FOREIGN,
    PER_DEVICE,
    Block,
    Id,
    Instruction,
    Module,
)
from lazytpu.ir.sharding import Sharding, device_count
from lazytpu.ir.types import DTYPE_NAMES, TensorType

_ELEMENT_TYPES = DTYPE_NAMES | {
    torch.bool: "i1",
    **{dtype: f"ui{8 * size}" for size, dtype in dtypes.UNSIGNED.items()},
    torch.float8_e4m3fn: "f8E4M3FN",
    torch.float8_e5m2: "f8E5M2",
    torch.float8_e4m3fnuz: "f8E4M3FNUZ",
    torch.float8_e5m2fnuz: "f8E5M2FNUZ",
    **dict.fromkeys(dtypes.HELD_AS_BYTES, "ui8"),
    torch.complex64: "complex<f32>",
    torch.complex128: "complex<f64>",
}


def to_text(module: Module) -> str:
    printer = _Printer(module)
    main = printer.main()
    return f"{_opening(module)}\n{main}{''.join(printer.foreign.values())}}}\n"


def _opening(module: Module) -> str:
    if not module.mesh:
        return "module @lazytpu {"
    counts = f"mhlo.num_partitions = {device_count(module.mesh)} : i32, mhlo.num_replicas = 1 : i32"
    axes = ", ".join(f"{_string(name)}={size}" for name, size in module.mesh)
    return f"module @lazytpu attributes {{{counts}}} {{\nsdy.mesh @mesh = <[{axes}]>"


class _Printer:
    def __init__(self, module: Module) -> None:
        self.module, self.types = module, module.types
        self.names = [f"%{id_}" for id_ in range(len(module.types))]
        for id_, label in module.labels.items():
            self.names[id_] = f"%{label}{id_}"
        self.type_texts = list(map(_type, module.types))
        #: The text of each function from JAX that has been called so far.
        self.foreign: dict[str, str] = {}

    def names_of(self, ids: Iterable[Id]) -> str:
        return ", ".join(map(self.names.__getitem__, ids))

    def types_of(self, ids: Iterable[Id]) -> str:
        return ", ".join(map(self.type_texts.__getitem__, ids))

    def typed(self, id_: Id) -> str:
        return f"{self.names[id_]}: {self.type_texts[id_]}"

    def main(self) -> str:
        module, main = self.module, self.module.main
        results = [self.type_texts[result] for result in main.results]
        for position, sharding in enumerate(module.result_shardings):
            if sharding:
                results[position] += f" {{{self._placed(main.results[position], sharding)}}}"
        arguments = ", ".join(map(self._argument, main.arguments))
        lines = "\n  ".join(self._lines(main, "return"))
        return f"func.func @main({arguments}) -> ({', '.join(results)}) {{\n  {lines}\n}}\n"

    def _argument(self, id_: Id) -> str:
        module, attributes = self.module, []
        if module.mesh:
            attributes.append(self._placed(id_, module.argument_shardings.get(id_)))
        if id_ in module.donations:
            attributes.append(f"tf.aliasing_output = {module.donations[id_]} : i32")
        return self.typed(id_) + (f" {{{', '.join(attributes)}}}" if attributes else "")

    def _placed(self, id_: Id, sharding: Sharding | None) -> str:
        return f"sdy.sharding = #sdy.sharding{_sharding(sharding, len(self.types[id_].shape))}"

    def _lines(self, block: Block, terminator: str) -> list[str]:
        lines = []
        for x in block.instructions:
            text = _FORMS.get(x.name, _plain)(self, x, **x.attributes)
            location = f" loc({_string(x.location)})" if x.location else ""
            lines.append(f"{self.names_of(x.results)} = {text}{location}" if x.results else text)
        lines.append(
            f"{terminator} {self.names_of(block.results)} : {self.types_of(block.results)}"
        )
        return lines

    def short(self, x: Instruction, tail: str = "", head: str = "") -> str:
        """An op in its own syntax, with `tail` after its operands."""
        head = head or f"{x.name} {self.names_of(x.operands)}"
        return f"{head}{tail} : ({self.types_of(x.operands)}) -> {self.type_texts[x.results[0]]}"

    def generic(self, x: Instruction, **attributes: str) -> str:
        """Any op, in MLIR's generic syntax."""
        text = f'"{x.name}"({self.names_of(x.operands)})'
        if x.regions:
            text += f" ({', '.join(map(self._region, x.regions))})"
        if attributes:
            text += f" {{{', '.join(f'{key} = {value}' for key, value in attributes.items())}}}"
        return f"{text} : ({self.types_of(x.operands)}) -> ({self.types_of(x.results)})"

    def _region(self, block: Block) -> str:
        lines = "".join(f"    {line}\n" for line in self._lines(block, "stablehlo.return"))
        return f"{{\n  ^bb0({', '.join(map(self.typed, block.arguments))}):\n{lines}  }}"

    def shape(self, id_: Id) -> tuple[int, ...]:
        return self.types[id_].shape


@functools.lru_cache(maxsize=4096)
def _type(type_: TensorType) -> str:
    return f"tensor<{''.join(f'{size}x' for size in type_.shape)}{_ELEMENT_TYPES[type_.dtype]}>"


@functools.lru_cache(maxsize=256)
def _string(text: str) -> str:
    """A string literal. It may hold a user's name for an op."""
    if text.isascii() and text.isprintable() and '"' not in text and "\\" not in text:
        return f'"{text}"'
    return '"' + "".join(f"\\{byte:02X}" for byte in text.encode(errors="replace")) + '"'


def _list(values: Iterable[Any]) -> str:
    return f"[{', '.join(map(str, values))}]"


def _array(values: Iterable[int]) -> str:
    text = ", ".join(map(str, values))
    return f"array<i64: {text}>" if text else "array<i64>"


def _padding(pairs: Sequence[tuple[int, int]]) -> str:
    return f"dense<{_list(map(_list, pairs))}> : {_type(TensorType((len(pairs), 2), torch.int64))}"


def _fields(**fields: Sequence[int] | int | None) -> str:
    return ", ".join(
        f"{name} = {value if isinstance(value, int) else _list(value)}"
        for name, value in fields.items()
        if value is not None
    )


def _sharding(sharding: Sharding | None, rank: int) -> str:
    dims = ["{}"] * rank
    if sharding is not None:
        for dim, axes in enumerate(sharding.spec):
            if axes:
                dims[dim] = "{" + ", ".join(map(_string, axes)) + "}" + "p1" * sharding.yields
    return f"<@mesh, {_list(dims)}>"


def _scalar(elements: bytes, dtype: torch.dtype) -> str:
    if dtype.is_complex:
        half, part = len(elements) // 2, dtype.to_real()
        return f"({_scalar(elements[:half], part)}, {_scalar(elements[half:], part)})"
    dtype = torch.uint8 if dtype in dtypes.HELD_AS_BYTES else dtype
    value = dtypes.scalar_of(elements, dtype)
    if not dtype.is_floating_point:
        return str(value).lower()
    if not math.isfinite(value):
        return f"0x{int.from_bytes(elements, sys.byteorder):0{2 * dtype.itemsize}X}"
    mantissa, _, exponent = f"{value:.{17 if dtype.itemsize == 8 else 9}g}".partition("e")
    return mantissa + ("" if "." in mantissa else ".0") + (f"e{exponent}" if exponent else "")


def _constant(p: _Printer, x: Instruction, elements: bytes) -> str:
    shape, dtype = p.types[x.results[0]]
    if not shape:
        text = _scalar(elements, dtype)
    elif elements and dtype == torch.bool:
        text = str(np.frombuffer(elements, bool).reshape(shape).tolist()).lower()
    else:
        text = f'"0x{elements.hex()}"' if elements else ""
    return f"{x.name} dense<{text}> : {p.type_texts[x.results[0]]}"


def _plain(p: _Printer, x: Instruction) -> str:
    is_short = len(x.results) == 1 and not x.regions and x.name.startswith("stablehlo.")
    return p.short(x) if is_short else p.generic(x)


def _with_dims(p: _Printer, x: Instruction, dims: Sequence[int]) -> str:
    return p.short(x, f", dims = {_list(dims)}")


def _slice(p: _Printer, x: Instruction, starts: Any, limits: Any, steps: Any) -> str:
    ranges = zip(starts, limits, steps, strict=True)
    return p.short(x, " " + _list(f"{a}:{z}" + f":{step}" * (step != 1) for a, z, step in ranges))


def _dot(p: _Printer, x: Instruction, batch: Any, contract: Any, precision: str) -> str:
    batching, contracting = (" x ".join(map(_list, dims)) for dims in (batch, contract))
    dims = f", batching_dims = {batching}, contracting_dims = {contracting}"
    return p.short(x, f"{dims}, precision = [{precision}, {precision}]")


def _ragged_dot(p: _Printer, x: Instruction, contract: Any, precision: str) -> str:
    numbers = _fields(
        lhs_contracting_dimensions=contract[0],
        rhs_contracting_dimensions=contract[1],
        lhs_ragged_dimensions=[0],
        rhs_group_dimensions=[0] if len(p.shape(x.operands[1])) == 3 else None,
    )
    return p.generic(
        x,
        ragged_dot_dimension_numbers=f"#chlo.ragged_dot<{numbers}>",
        precision_config=_list([f"#chlo<precision {precision}>"] * 2),
    )


def _convolution(p: _Printer, x: Instruction, precision: str, **given: Any) -> str:
    axes = ", ".join(map(str, range(len(given["strides"]))))
    return p.generic(
        x,
        dimension_numbers=f"#stablehlo.conv<[b, {axes}, f]x[{axes}, i, o]->[b, {axes}, f]>",
        window_strides=_array(given["strides"]),
        padding=_padding(given["padding"]),
        lhs_dilation=_array(given["input_dilation"]),
        rhs_dilation=_array(given["kernel_dilation"]),
        feature_group_count=f"{given['feature_groups']} : i64",
        batch_group_count=f"{given['batch_groups']} : i64",
        precision_config=_list([f"#stablehlo<precision {precision}>"] * 2),
    )


def _reduce(p: _Printer, x: Instruction, dims: Sequence[int], applies: str = "") -> str:
    if not applies:
        return p.generic(x, dimensions=_array(dims))
    operand, start = (p.names[id_] for id_ in x.operands)
    head = f"{x.name}({operand} init: {start}) applies {applies}"
    return p.short(x, f" across dimensions = {_list(dims)}", head)


def _reduce_window(p: _Printer, x: Instruction, **given: Any) -> str:
    return p.generic(
        x,
        window_dimensions=_array(given["window"]),
        window_strides=_array(given["strides"]),
        window_dilations=_array(given["dilations"]),
        padding=_padding(given["padding"]),
    )


def _gather(
    p: _Printer, x: Instruction, dims: Any, window_dims: Any = None, batch_dims: Any = None
) -> str:
    numbers = _fields(
        offset_dims=window_dims,
        collapsed_slice_dims=dims,
        operand_batching_dims=batch_dims,
        start_indices_batching_dims=batch_dims,
        start_index_map=dims,
        index_vector_dim=len(p.shape(x.operands[1])) - 1,
    )
    single = (*dims, *(batch_dims or ()))
    sizes = (1 if dim in single else size for dim, size in enumerate(p.shape(x.operands[0])))
    return p.generic(
        x, dimension_numbers=f"#stablehlo.gather<{numbers}>", slice_sizes=_array(sizes)
    )


def _scatter(
    p: _Printer, x: Instruction, dims: Any, window_dims: Any = None, batch_dims: Any = None
) -> str:
    numbers = _fields(
        update_window_dims=window_dims,
        inserted_window_dims=dims,
        input_batching_dims=batch_dims,
        scatter_indices_batching_dims=batch_dims,
        scatter_dims_to_operand_dims=dims,
        index_vector_dim=len(p.shape(x.operands[1])) - 1,
    )
    return p.generic(x, scatter_dimension_numbers=f"#stablehlo.scatter<{numbers}>")


def _constraint(p: _Printer, x: Instruction, sharding: Sharding) -> str:
    (id_,) = x.operands
    return f"{x.name} {p.names[id_]} {_sharding(sharding, len(p.shape(id_)))} : {p.type_texts[id_]}"


def _collective(p: _Printer, x: Instruction, groups: Sequence[Sequence[int]]) -> str:
    table = _type(TensorType((len(groups), len(groups[0])), torch.int64))
    listed, zero = f"dense<{_list(map(_list, groups))}> : {table}", "0 : i64"
    if x.name == "stablehlo.collective_permute":
        return p.generic(x, source_target_pairs=listed)
    split = {"split_dimension": zero, "concat_dimension": zero}
    further = {
        "stablehlo.all_gather": {"all_gather_dim": zero},
        "stablehlo.all_to_all": {**split, "split_count": f"{len(groups[0])} : i64"},
        "stablehlo.reduce_scatter": {"scatter_dimension": zero},
    }
    return p.generic(x, replica_groups=listed, **further.get(x.name, {}))


def _custom_call(p: _Printer, x: Instruction, target: str, lapack_flags: Any = None) -> str:
    """A LAPACK routine takes its flags as letters, and a batch of matrices by columns."""

    def layouts(ids: Sequence[Id]) -> str:
        orders = [([0], [1, 0], [1, 2, 0])[len(p.shape(id_)) - 1] for id_ in ids]
        return _list(f"dense<{order}> : tensor<{len(order)}xindex>" for order in orders)

    given = {"call_target_name": _string(target), "has_side_effect": str(x.has_effect).lower()}
    if lapack_flags is not None:
        flags = ", ".join(f"{name} = {ord(letter)} : ui8" for name, letter in lapack_flags)
        given |= {"api_version": "4 : i32", "backend_config": f"{{{flags}}}"}
        given |= {"operand_layouts": layouts(x.operands), "result_layouts": layouts(x.results)}
    return p.generic(x, **given)


def _foreign(p: _Printer, x: Instruction, callee: str, text: str) -> str:
    p.foreign[callee] = text
    return p.generic(x._replace(name="func.call"), callee=f"@{_string(callee)}")


def _per_device(p: _Printer, x: Instruction, taken: Any, given: Any) -> str:
    ins, outs = (_list(_sharding(how, len(how.spec)) for how in side) for side in (taken, given))
    axes, (body,) = ", ".join(_string(name) for name, _ in p.module.mesh), x.regions
    lines = "".join(f"    {line}\n" for line in p._lines(body, "sdy.return"))
    return (
        f"{x.name}({p.names_of(x.operands)}) in_shardings={ins} out_shardings={outs} "
        f"manual_axes={{{axes}}} ({', '.join(map(p.typed, body.arguments))}) {{\n{lines}  }} : "
        f"({p.types_of(x.operands)}) -> ({p.types_of(x.results)})"
    )


#: Each gets the printer, the instruction, and its attributes as keywords.
_FORMS: dict[str, Callable[..., str]] = {
    CONSTANT: _constant,
    **{f"stablehlo.{kind}": _collective for kind in collectives.KINDS},
    FENCE: _Printer.generic,
    FOREIGN: _foreign,
    PER_DEVICE: _per_device,
    "chlo.ragged_dot": _ragged_dot,
    "chlo.top_k": lambda p, x, k: p.generic(x, k=f"{k} : i64"),
    "sdy.sharding_constraint": _constraint,
    "stablehlo.broadcast_in_dim": _with_dims,
    "stablehlo.cholesky": lambda p, x: p.generic(x, lower="true"),
    "stablehlo.compare": lambda p, x, direction: p.short(
        x, head=f"{x.name} {direction}, {p.names_of(x.operands)}"
    ),
    "stablehlo.concatenate": lambda p, x, dim: p.short(x, f", dim = {dim}"),
    "stablehlo.convolution": _convolution,
    "stablehlo.custom_call": _custom_call,
    "stablehlo.dot_general": _dot,
    "stablehlo.dynamic_slice": lambda p, x: p.short(x, f", sizes = {_list(p.shape(x.results[0]))}"),
    "stablehlo.fft": lambda p, x, kind, length: p.generic(
        x, fft_type=f"#stablehlo<fft_type {kind}>", fft_length=_array([length])
    ),
    "stablehlo.gather": _gather,
    "stablehlo.iota": lambda p, x, dim: f"{x.name} dim = {dim} : {p.type_texts[x.results[0]]}",
    "stablehlo.pad": lambda p, x, low, high, between: p.short(
        x, ", " + _fields(low=low, high=high, interior=between)
    ),
    "stablehlo.reduce": _reduce,
    "stablehlo.reduce_precision": lambda p, x, exponent_bits, mantissa_bits: p.short(
        x, f", format = e{exponent_bits}m{mantissa_bits}"
    ),
    "stablehlo.reduce_window": _reduce_window,
    "stablehlo.reverse": _with_dims,
    "stablehlo.scatter": _scatter,
    "stablehlo.slice": _slice,
    "stablehlo.sort": lambda p, x, dim: p.generic(x, dimension=f"{dim} : i64", is_stable="true"),
    "stablehlo.transpose": _with_dims,
    "stablehlo.triangular_solve": lambda p, x, lower, unit: p.generic(
        x,
        left_side="true",
        lower=str(lower).lower(),
        unit_diagonal=str(unit).lower(),
        transpose_a="#stablehlo<transpose NO_TRANSPOSE>",
    ),
}
