"""`xla_model`'s collectives. They have groups of their own, and need no `init_process_group`."""

import functools
import pickle
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from lazytpu.distributed import joining
from lazytpu.integrations import batches
from lazytpu.record.tensor import LazyTPUTensor
from lazytpu.runner.xla import runtime, steps
from lazytpu.runtime import job

Tensor = torch.Tensor
Groups = Sequence[Sequence[int]] | None

REDUCE_SUM, REDUCE_MUL, REDUCE_MIN, REDUCE_MAX = "sum", "mul", "min", "max"
REDUCE_AND, REDUCE_OR = "and", "or"
_REDUCTIONS = {"sum": "SUM", "mul": "PRODUCT", "min": "MIN", "max": "MAX"}
_REDUCTIONS |= {"and": "BAND", "or": "BOR"}


def _group(groups: Groups = None) -> Any:
    """The one of `groups` that has this process, or that of all."""
    rank, size = (runtime.global_ordinal(), runtime.world_size()) if joining.launched else (0, 1)
    if groups and sorted(each for group in groups for each in group) != [*range(size)]:
        raise ValueError(f"groups must have each of the {size} processes once, not {groups}")
    ranks = next(group for group in groups or [range(size)] if rank in group)
    return _group_of(tuple(ranks), rank, size)


@functools.cache
def _group_of(ranks: tuple[int, ...], rank: int, size: int) -> Any:
    from lazytpu.distributed.group import Group

    store, world = joining.launched or (dist.HashStore(), joining.World(None, True))
    name = f"torch_xla {list(ranks)}"
    options = SimpleNamespace(
        group_rank=ranks.index(rank),
        group_size=len(ranks),
        global_ranks_in_group=[] if ranks == tuple(range(size)) else list(ranks),
        store=dist.PrefixStore(name, store),
        timeout=dist.constants.default_pg_timeout,
    )
    group = Group(options, world)
    group.setGroupName(name)
    return group


def _options(reduce_type: str) -> Any:
    if reduce_type not in _REDUCTIONS:
        raise ValueError(f"a reduction is one of {', '.join(_REDUCTIONS)}, not {reduce_type!r}")
    options = dist.AllreduceOptions()
    options.reduceOp = getattr(dist.ReduceOp, _REDUCTIONS[reduce_type])
    return options


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x.copy_(x.detach() * scale)


def _for_each(fn: Callable[[Tensor], Tensor], inputs: Any, outputs: Any) -> Any:
    """For a tensor or a list of them. The results go to `outputs` if there are any."""
    if not isinstance(inputs, Tensor):
        places = outputs or [None] * len(inputs)
        return [_for_each(fn, x, out) for x, out in zip(inputs, places, strict=True)]
    return fn(inputs) if outputs is None else outputs.copy_(fn(inputs))


@torch.no_grad()
def all_reduce(
    reduce_type: str,
    inputs: Any,
    scale: float = 1.0,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Any:
    """A tensor gives a new one. A list is reduced in place."""
    if isinstance(inputs, Tensor):
        return all_reduce(reduce_type, [inputs.clone()], scale, groups)[0]
    group, options = _group(groups), _options(reduce_type)
    for x in inputs:
        group.allreduce([x], options).wait()
        _scaled(x, scale)
    return inputs


@torch.no_grad()
def all_gather(
    value: Any,
    dim: int = 0,
    groups: Groups = None,
    output: Any = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> Any:
    group = _group(groups)

    def gathered(x: Tensor) -> Tensor:
        rows = torch.atleast_1d(x).movedim(dim, 0)
        out = rows.new_empty(len(rows) * group.size(), *rows.shape[1:])
        group.all_gather_single(out, rows.contiguous()).wait()
        return out.movedim(0, dim).contiguous()

    return _for_each(gathered, value, output)


def _rows_for(group: Any, count: int, x: Tensor, dim: int) -> Tensor:
    """`x` with `dim` first, from which each process gets an equal part."""
    if count != group.size() or x.size(dim) % count:
        raise ValueError(
            f"dimension {dim} of {list(x.shape)} cannot be split into {count} equal parts for "
            f"{group.size()} processes"
        )
    return x.movedim(dim, 0).contiguous()


@torch.no_grad()
def reduce_scatter(
    reduce_type: str,
    input: Any,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: Any = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> Any:
    group, options = _group(groups), _options(reduce_type)

    def scattered(x: Tensor) -> Tensor:
        rows = _rows_for(group, shard_count, x, scatter_dim)
        out = rows.new_empty(len(rows) // shard_count, *rows.shape[1:])
        group.reduce_scatter_single(out, rows, options).wait()
        return _scaled(out, scale).movedim(0, scatter_dim).contiguous()

    return _for_each(scattered, input, output)


@torch.no_grad()
def all_to_all(
    value: Tensor,
    split_dimension: int,
    concat_dimension: int,
    split_count: int,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Tensor:
    rows = _rows_for(group := _group(groups), split_count, value, split_dimension)
    group.all_to_all_single(out := torch.empty_like(rows), rows, [], []).wait()
    parts = out.movedim(0, split_dimension).chunk(split_count, split_dimension)
    return torch.cat(parts, concat_dimension)


@torch.no_grad()
def collective_permute(value: Tensor, pairs: Sequence[Sequence[int]]) -> Tensor:
    """A process to which none sends gets zeros."""
    if any(len(set(ends)) < len(pairs) for ends in zip(*pairs, strict=True)):
        raise ValueError(f"a process sends once and receives once at most, unlike in {pairs}")
    group, out, transfers = _group(), torch.zeros_like(value), []
    for sender, receiver in pairs:
        if sender == receiver == group.rank():
            out.copy_(value)
        elif sender == group.rank():
            transfers.append(group.send([value], receiver, 0))
        elif receiver == group.rank():
            transfers.append(group.recv([out], sender, 0))
    for transfer in transfers:
        transfer.wait()
    return out


@torch.no_grad()
def collective_broadcast(
    tensors: Sequence[Tensor], root_ordinal: int = 0, groups: Groups = None, pin_layout: bool = True
) -> None:
    group, options = _group(groups), dist.BroadcastOptions()
    if groups:  # the root is a global ordinal, and groups without it get zeros
        for x in tensors if runtime.global_ordinal() != root_ordinal else ():
            x.zero_()
        all_reduce(REDUCE_SUM, tensors, groups=groups)
        return
    options.rootRank = root_ordinal
    for x in tensors:
        group.broadcast([x], options).wait()


def all_reduce_with_grad(
    reduce_type: str, value: Tensor, scale: float = 1.0, groups: Groups = None
) -> Tensor:
    """As in PyTorch/XLA, the gradient is that of this process's own loss."""
    total, own = all_reduce(reduce_type, value, 1.0, groups), value.detach()
    slope: Any = 1
    if reduce_type == REDUCE_MUL:
        slope = torch.where(own != 0, total / own, 0)
    elif reduce_type != REDUCE_SUM:
        slope = own == total
    return _WithGradient.apply(value, total, lambda grad: grad * slope) * scale


def all_gather_with_grad(value: Tensor, dim: int = 0) -> Tensor:
    length = value.size(dim)
    start = _group().rank() * length
    return _WithGradient.apply(
        value, all_gather(value, dim), lambda x: x.narrow(dim, start, length)
    )


class _WithGradient(torch.autograd.Function):
    """`result`, as a function of `value` whose gradient `backward` gives."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, result: Tensor, backward: Any) -> Tensor:
        ctx.gradient_of = backward
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        return ctx.gradient_of(grad), None, None


def _from_all(item: Any) -> list[Any]:
    """It ends the step, and then waits for the other processes."""
    steps.sync()
    if runtime.is_spmd() and job.current:
        return [
            pickle.loads(bytes.fromhex(x)) for x in job.current.exchange(pickle.dumps(item).hex())
        ]
    group = _group()
    items = [item] * group.size()
    if len(items) > 1:
        dist.all_gather_object(items, item, group)
    return items


def _on_cpu(data: Any) -> Any:
    return batches.map_leaves(lambda x: x.cpu() if isinstance(x, LazyTPUTensor) else x, data)


def rendezvous(tag: str, payload: bytes = b"", replicas: Sequence[int] = ()) -> list[bytes]:
    if replicas and len(replicas) != runtime.process_count():
        raise ValueError("a rendezvous is among all processes")
    if not isinstance(payload, bytes):
        raise TypeError(f"the payload must be bytes, not {type(payload).__name__}")
    return _from_all(payload)


def mesh_reduce(tag: str, data: Any, reduce_fn: Callable[[list[Any]], Any]) -> Any:
    steps.sync()
    with torch.no_grad():
        return reduce_fn(_from_all(_on_cpu(data)))


def do_on_ordinals(
    target: Callable[..., Any], data: Sequence[Any] = (), ordinals: Sequence[int] = (0,)
) -> Any:
    steps.sync()
    result = target(*_on_cpu(data)) if runtime.global_ordinal() in ordinals else None
    _from_all(None)
    return result
