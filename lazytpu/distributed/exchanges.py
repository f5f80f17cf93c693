"""Each of PyTorch's collectives, made of the five that XLA has on every platform."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed import ReduceOp
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from lazytpu.ir import dtypes
from lazytpu.ir.collectives import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, REDUCE_SCATTER, Call
from lazytpu.record import collective
from lazytpu.record.collective import flat, write

Tensor = torch.Tensor
Tensors = Sequence[Tensor]

_IN_XLA = {"SUM": "add", "AVG": "add", "PREMUL_SUM": "add"}
_IN_XLA |= {"PRODUCT": "multiply", "MIN": "minimum", "MAX": "maximum"}
_ON_BOOLS = {"add": "maximum", "multiply": "minimum"}
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}


class Exchanges:
    """Those of one rank in one group. A rank that has no use for a result still takes part.

    The methods take the arguments of `ProcessGroup`'s, and write the first.
    """

    def __init__(
        self, rank: int, call: Callable[[str], Call], meet: Callable[..., list[Any]]
    ) -> None:
        self._rank, self._call, self._meet = rank, call, meet
        self._size = len(call("").ranks)

    def allreduce(self, tensors: Any, options: Any = None) -> None:
        for x in tree_leaves(tensors):
            write(x, self._reduced(ALL_REDUCE, flat(x), options, "all_reduce"))

    def reduce(self, tensors: Tensors, options: Any) -> None:
        what = f"reduce to rank {(root := self._root(options))}"
        total = self._reduced(ALL_REDUCE, flat(tensors[0]), options, what)
        if self._rank == root:
            write(tensors[0], total)

    def reduce_scatter(self, outs: Any, parts: Any, options: Any = None) -> None:
        """`parts` has one tensor for each rank, or one for all."""
        (out,), parts = tree_leaves(outs), tree_leaves(parts)
        joined = _joined(parts, max(self._sizes(parts, out, "reduce_scatter")))
        total = self._reduced(REDUCE_SCATTER, joined, options, "reduce_scatter")
        write(out, _first(total, out.numel()))

    def broadcast(self, tensors: Any, options: Any = None) -> None:
        what = f"broadcast from rank {(root := self._root(options))}"
        for x in tree_leaves(tensors):
            write(x, self._from_root(ALL_REDUCE, flat(x), root, what))

    def scatter(self, outs: Tensors, parts: Any, options: Any) -> None:
        (out,), root = outs, self._root(options)
        parts = tree_leaves(parts) or [torch.zeros_like(out)] * self._size
        self._sizes(parts, out, "scatter", must_be_equal=True)
        what = f"scatter from rank {root}"
        write(out, self._from_root(REDUCE_SCATTER, _joined(parts, out.numel()), root, what))

    def allgather(self, outs: Any, x: Any, options: Any = None, what: str = "all_gather") -> None:
        """`outs` has one tensor for each rank, or one for all, or none."""
        outs, (x,) = tree_leaves(outs), tree_leaves(x)
        sizes = self._sizes(outs, x, what, what != "all_gather") if outs else [x.numel()]
        gathered = self._record(ALL_GATHER, _joined([x], max(sizes)), what)
        if outs:
            _write_parts(outs, gathered)

    def gather(self, outs: Any, tensors: Tensors, options: Any) -> None:
        self.allgather(outs, tensors, options, f"gather to rank {self._root(options)}")

    def allgather_coalesced(self, outs: Any, tensors: Tensors, options: Any = None) -> None:
        self.all_gather_single_coalesced([*zip(*outs, strict=True)], tensors)

    def all_gather_single_coalesced(self, outs: Any, tensors: Tensors, options: Any = None) -> None:
        for out, x in zip(outs, tensors, strict=True):
            self.allgather(out, x)

    def reduce_scatter_single_coalesced(self, outs: Any, tensors: Any, options: Any = None) -> None:
        for out, x in zip(outs, tensors, strict=True):
            self.reduce_scatter(out, x, options)

    allreduce_coalesced = allreduce
    all_gather_single = allgather
    reduce_scatter_single = reduce_scatter

    def all_to_all_single(
        self, out: Any, x: Any, out_rows: list[int], rows: list[int], options: Any = None
    ) -> None:
        if out_rows or rows:
            evenly = [len(out) // self._size] * self._size, [len(x) // self._size] * self._size
            return self.alltoall(out.split(out_rows or evenly[0]), x.split(rows or evenly[1]))
        _check_dtypes([out, x], "all_to_all")
        if out.numel() != x.numel() or not x.dim() or len(x) % self._size:
            raise ValueError(
                f"all_to_all cannot split {list(x.shape)} evenly among {self._size} ranks, and "
                f"gather the parts in {list(out.shape)}"
            )
        write(out, self._record(ALL_TO_ALL, flat(x), "all_to_all"))

    def alltoall(self, outs: Tensors, parts: Tensors, options: Any = None) -> None:
        """No rank knows all the sizes, so they meet first. Parts are padded to the largest."""
        _check_dtypes([*outs, *parts], "all_to_all")
        if not len(outs) == len(parts) == self._size:
            raise ValueError(f"all_to_all takes a part for each of the {self._size} ranks")
        own = [[x.numel() for x in parts], [x.numel() for x in outs]]
        sent, expected = zip(*self._meet("all_to_all of uneven parts", own), strict=True)
        if [*map(list, zip(*sent, strict=True))] != [*expected]:
            raise ValueError(f"in all_to_all, ranks send {sent} elements, and expect {expected}")
        room = max(map(max, sent))
        if min(map(min, sent)) < room:  # a power of two, so that few programs are needed
            room = 1 << (room - 1).bit_length()
        _write_parts(outs, self._record(ALL_TO_ALL, _joined(parts, room), "all_to_all"))

    def send(self, tensors: Tensors, receiver: int, tag: int = 0) -> None:
        self._transfer(tensors[0], self._rank, receiver, tag)

    def recv(self, tensors: Tensors, sender: int, tag: int = 0) -> None:
        self._transfer(tensors[0], sender, self._rank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> None:
        raise NotImplementedError("to receive a tensor on the device, give its `src`, as for NCCL")

    def _transfer(self, x: Tensor, sender: int, receiver: int, tag: int) -> None:
        if self._root(sender) == self._root(receiver):
            raise ValueError("a rank cannot send to itself")
        call = self._call("")
        pair = call.ranks[sender], call.ranks[receiver]
        what = _sized(f"a transfer from rank {pair[0]} to rank {pair[1]} with tag {tag}", x)
        call = call._replace(what=what, ranks=pair, is_axis=False)
        collective.hold_transfer(call, tag, x, receives=self._rank == receiver)

    def _record(self, kind: str, x: Tensor, what: str, reduction: str = "") -> Tensor:
        if self._size == 1:
            return x.clone()
        return collective.record(kind, x, self._call(_sized(what, x)), reduction)

    def _reduced(self, kind: str, x: Tensor, options: Any, what: str) -> Tensor:
        op: Any = ReduceOp.SUM if options is None else getattr(options, "reduceOp", options)
        name = getattr(op, "op", op).name
        what = f"{what} with {name}"
        if name in _BITWISE and not x.is_floating_point():
            moved = ALL_GATHER if kind == ALL_REDUCE else ALL_TO_ALL
            rows = self._record(moved, x, what)
            return functools.reduce(_BITWISE[name], rows.view(self._size, len(rows) // self._size))
        if name not in _IN_XLA or (name == "AVG" and x.dtype == torch.bool):
            raise ValueError(f"cannot use ReduceOp.{name} on {x.dtype} tensors")
        if x.dtype == torch.bool:
            reduction = _ON_BOOLS.get(_IN_XLA[name], _IN_XLA[name])
            return self._record(kind, x.to(torch.uint8), what, reduction).bool()
        if name == "PREMUL_SUM":
            x = (x * op.__getstate__()[1]).to(x.dtype)
        total = self._record(kind, x, what, _IN_XLA[name])
        if name != "AVG":
            return total
        return total.div(self._size, rounding_mode=None if x.is_floating_point() else "trunc")

    def _from_root(self, kind: str, x: Tensor, root: int, what: str) -> Tensor:
        """A sum of bits to which only the root adds any. Every rank's program is then the same."""
        bits = x.to(torch.uint8) if x.dtype == torch.bool else x.view(dtypes.SIGNED[x.itemsize])
        total = self._record(kind, bits * int(self._rank == root), f"{what} ({x.dtype})", "add")
        return total.bool() if x.dtype == torch.bool else total.view(x.dtype)

    def _root(self, options: Any) -> int:
        """`options` may be the rank itself."""
        if not 0 <= (rank := getattr(options, "rootRank", options or 0)) < self._size:
            raise ValueError(f"there is no rank {rank} in a group of {self._size}")
        return rank

    def _sizes(
        self, parts: Tensors, own: Tensor, what: str, must_be_equal: bool = False
    ) -> list[int]:
        """The elements in each rank's part."""
        _check_dtypes([own, *parts], what)
        sizes = [part.numel() for part in parts]
        if sizes == [own.numel() * self._size]:
            return [own.numel()] * self._size
        is_uneven = must_be_equal and len(set(sizes)) > 1
        if len(sizes) != self._size or sizes[self._rank] != own.numel() or is_uneven:
            raise ValueError(
                f"{what} among {self._size} ranks has {own.numel()} elements for this one, which "
                f"does not fit tensors with {sizes} elements for all"
            )
        return sizes


def _sized(what: str, x: Tensor) -> str:
    return f"{what} of {x.numel()} {str(x.dtype).removeprefix('torch.')} values"


def _check_dtypes(tensors: Tensors, what: str) -> None:
    if len(found := {x.dtype for x in tensors}) > 1:
        raise TypeError(f"{what} takes tensors of one dtype, not {sorted(map(str, found))}")


def _first(x: Tensor, count: int) -> Tensor:
    return x if len(x) == count else x[:count]


def _joined(parts: Tensors, room: int) -> Tensor:
    """Flat, with each part padded to at least `room` elements."""
    rows = [F.pad(x, (0, room - len(x))) if len(x) < room else x for x in map(flat, parts)]
    return torch.cat(rows) if len(rows) > 1 else rows[0]


def _write_parts(outs: Tensors, joined: Tensor) -> None:
    for out, row in zip(outs, joined.view(len(outs), len(joined) // len(outs)), strict=True):
        write(out, _first(row, out.numel()))
