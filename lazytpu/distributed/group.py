"""The process group. Device tensors take XLA's collectives, and CPU tensors take Gloo's."""

import functools
import threading
import time
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import _pytree as pytree

from lazytpu import counters, settings
from lazytpu.device.api import torch_module
from lazytpu.diagnostics import journal
from lazytpu.distributed import gloo, joining, replaying, sparse, wrappers  # noqa: F401
from lazytpu.distributed.exchanges import Exchanges
from lazytpu.errors import FallbackError, FallbackWarning
from lazytpu.execute import in_flight, preemption
from lazytpu.execute.ranks import offers
from lazytpu.ir.collectives import Call
from lazytpu.patching import table
from lazytpu.record import collective, reducers
from lazytpu.record.sparse import entries
from lazytpu.record.tensor import DEVICE, DEVICE_TYPE, LazyTPUTensor
from lazytpu.tape.tape import state
from lazytpu.untraced import untraced

Tensors = list[torch.Tensor]

_NOT_JOINED = "the device was used before init_process_group, so the ranks' chips are not joined"
#: The names that PyTorch used before 2.13.
_OLDER_NAMES = {
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
}
_world = joining.World()
#: How many default groups there have been. A store can outlive its groups' names.
_defaults = 0


def make(options: Any) -> "Group":
    global _world, _defaults
    torch_module.init()
    table.apply(table.When.DISTRIBUTED)
    if not options.global_ranks_in_group:
        _world = joining.join(options.store, options.group_rank, options.group_size)
        _defaults += 1
    elif not isinstance(dist.group.WORLD, Group):
        _world = joining.World()
    return Group(options, _world)


class Done(dist.Work):
    """Recorded work. Whatever uses its tensors comes after it on the tape."""

    def __init__(self, tensors: Any = ()) -> None:
        super().__init__()
        self._tensors = pytree.tree_leaves(tensors)

    def wait(self, timeout: Any = None) -> bool:
        collective.record_transfers()
        return True

    is_completed = is_success = synchronize = wait  # type: ignore[assignment]

    def result(self) -> Tensors:
        self.wait()
        return self._tensors

    def get_future(self) -> Any:
        future: Any = torch.futures.Future()
        future.set_result(self.result())
        return future


def _collective(name: str) -> Any:
    """The group's method of this name, for tensors on the device or on the CPU."""

    @untraced
    def serve(self: "Group", *args: Any, **kwargs: Any) -> Any:
        args = (*args, *kwargs.values())
        if name == "allreduce" and any(map(entries.is_ours, given := pytree.tree_leaves(args[0]))):
            for x in given:
                sparse.all_reduce(self, x, *args[1:])
            return Done(given)
        args = pytree.tree_map_only(torch.Tensor, collective.plain, args)
        tensors = [x for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor)]
        on_device = [isinstance(x, LazyTPUTensor) for x in tensors]
        if not any(on_device):
            return self._with_gloo(name, args, tensors)
        if not all(on_device):
            raise RuntimeError(f"{name} takes tensors that are all on one device")
        if self._executor is None and self.size() > 1:
            return self._through_host(name, args)
        with state.lock, torch.no_grad():
            reducers.note_collective(tensors)
            getattr(self._exchanges, name)(*args)
        return Done(args[0])

    return serve


class Group(dist.ProcessGroup):
    supports_splitting = supports_coalescing = False

    def __init__(self, options: Any, world: joining.World) -> None:
        rank, size, ranks = options.group_rank, options.group_size, options.global_ranks_in_group
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._store = dist.PrefixStore(str(_defaults), options.store)
        self._is_default, self._ranks = not ranks, tuple(ranks or range(size))
        self._seconds, self._executor = options.timeout.total_seconds(), world.executor
        self._name = self._description = ""
        self._connection = rank, size, options.timeout, world.is_on_one_machine
        self._gloo = gloo.connect(self._store, *self._connection)
        self._exchanges = Exchanges(rank, self._call, self._meet)

    def barrier(self, opts: Any = None) -> Any:
        if threading.current_thread() is not threading.main_thread():
            return self._gloo_of_threads.barrier()
        if self._executor is None:
            return self._gloo.barrier()
        self._meet("barrier")
        return Done()

    def monitored_barrier(self, *args: Any, **kwargs: Any) -> None:
        self.barrier()

    def shutdown(self) -> None:
        """`destroy_process_group` calls it."""
        if self._is_default:
            preemption.release()
        if self._executor is not None and not self._executor.rendezvous.failure:
            joining.launch_collectives()
            in_flight.wait()
            if self._is_default:
                self._executor.rendezvous.fail("it has destroyed its process group")
        self._gloo.shutdown()

    @functools.cached_property
    def _gloo_of_threads(self) -> Any:
        """Their collectives, as those of `async_save`, come in no order with the main thread's."""
        return gloo.connect(dist.PrefixStore("threads", self._store), *self._connection)

    def _call(self, what: str) -> Call:
        is_axis = self._is_default or self._description.startswith("mesh_")
        return Call(what, self._name, self._ranks, is_axis, self._seconds)

    def _meet(self, what: str, note: Any = None) -> list[Any]:
        if self._executor is None or self.size() == 1:
            return [note]
        with state.lock:
            joining.launch_collectives()
            return offers.on_host(self._executor.rendezvous, self._call(what), note)

    def _with_gloo(self, name: str, args: Any, tensors: Tensors) -> Any:
        """The ranks compare their calls first, because Gloo would hang or abort on a mismatch."""
        is_transfer, group = name.startswith(("send", "recv")), self._gloo
        if not is_transfer and threading.current_thread() is not threading.main_thread():
            group = self._gloo_of_threads
        elif not is_transfer:
            own = tensors[0] if name.startswith(("scatter", "reduce")) else tensors[-1]
            size = "" if "to_all" in name or name == "alltoall" else f" of {own.numel()} values"
            self._meet(f"{name}{size} on the CPU")
        return getattr(group, name if hasattr(group, name) else _OLDER_NAMES[name])(*args)

    def _through_host(self, name: str, args: Any) -> Done:
        label, start = f"c10d.{name}", time.perf_counter()
        if settings.strict():
            raise FallbackError(f"{label} would run on the CPU, because {_NOT_JOINED}")
        if not any(known.startswith("c10d.") for known in counters.totals.fallbacks):
            journal.warn(f"collectives run on the CPU, because {_NOT_JOINED}.", FallbackWarning)
        copies = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().cpu().contiguous(), args)
        work = self._with_gloo(name, copies, pytree.tree_leaves(copies[0]) or copies[1])
        counters.totals.fallbacks[label] = counters.totals.fallbacks.get(label, 0) + 1
        journal.fallback(label, _NOT_JOINED, time.perf_counter() - start)
        return _ThroughHost(args[0], work, None if name == "send" else copies[0])

    # What PyTorch asks of a group that has no back end in C++.

    def getBackendName(self) -> str:
        return DEVICE_TYPE

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    def _get_backend(self, device: torch.device) -> Any:
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device(DEVICE.type)]


for _name in [name for name in vars(Exchanges) if not name.startswith("_")]:
    for _alias in {_name, _OLDER_NAMES.get(_name, _name)}:
        setattr(Group, _alias, _collective(_name))


class _ThroughHost(Done):
    def __init__(self, tensors: Any, work: Any, copies: Any) -> None:
        super().__init__(tensors)
        self._work, self._copies = work, copies

    def wait(self, timeout: Any = None) -> bool:
        work, self._work = self._work, None
        if work is not None and work.wait() and self._copies is not None:
            for tensor, copy in zip(self._tensors, pytree.tree_leaves(self._copies), strict=True):
                collective.write(tensor, copy.view(-1))
        return True

    is_completed = is_success = synchronize = wait
