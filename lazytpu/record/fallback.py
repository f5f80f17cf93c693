"""Runs an op on the CPU, where the device cannot. It is always counted, and warned of once."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lazytpu import counters, settings
from lazytpu.diagnostics import journal
from lazytpu.errors import FallbackError, FallbackWarning
from lazytpu.ir import Layout, source
from lazytpu.ir.op import substitute
from lazytpu.record import arguments, geometry, rng, transfers
from lazytpu.record.dispatch_table import Args, DispatchEntry, Kwargs
from lazytpu.record.host import cpu_dispatch
from lazytpu.record.sparse import entries
from lazytpu.record.tensor import DEVICE, LazyTPUTensor, wrap
from lazytpu.tape import listener
from lazytpu.tape.tape import UntraceableError, state

#: Arguments that an op updates, though its schema does not say so.
_UNDECLARED_WRITES = {"aten.batch_norm_update_stats.default": ["running_mean", "running_var"]}

_warned: set[str] = set()


def run_on_cpu(entry: DispatchEntry, args: Args, kwargs: Kwargs, reason: str) -> Any:
    if state.tape.tracing:
        raise UntraceableError(f"it needs {entry.name}, and {reason}")
    listener.tell(listener.Event.UNREPEATABLE, "one of its ops runs on the CPU")
    start = time.perf_counter()
    operands = arguments.tensors_in(args, *kwargs.values())
    sparse = list({id(t): t for t in operands if entries.is_ours(t)}.values())
    for tensor in (t for t in operands if not entries.is_sparse(t)):
        transfers.refuse_unsupported(tensor)
        # A custom op decides for itself which of its arguments may stay on the host.
        may_stay = tensor.is_cpu and (not tensor.dim() or entry.func.namespace != "aten")
        if not (may_stay or isinstance(tensor, LazyTPUTensor)):
            raise arguments.mixed_devices(tensor)
    announce(entry.name, reason)

    ours = list({id(t): t for t in operands if isinstance(t, LazyTPUTensor)}.values())
    hosts = transfers.download_together([tensor._ref for tensor in ours]) if ours else []
    pairs: list[Any] = [*zip(ours, hosts, strict=True), *((t, t.detach().cpu()) for t in sparse)]
    host_of = {id(tensor): host for tensor, host in pairs}
    original_of = {id(host): tensor for tensor, host in pairs}
    given, named = host_arguments(lambda t: host_of.get(id(t), t), args, kwargs)
    with cpu_dispatch(), _device_random_stream(entry, args, kwargs):
        returned = entry.func(*given, **named)

    for host in (written := written_by(entry, given, named)):
        if id(host) in original_of:
            _write_back(original_of[id(host)], host)

    def to_device(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if written and id(leaf) in original_of:
            return original_of[id(leaf)]
        if entries.is_sparse(leaf):
            return leaf.to(DEVICE)
        transfers.refuse_unsupported(leaf)
        memory = leaf.untyped_storage()
        bases = (original_of[id(host)] for host in hosts if host.untyped_storage() is memory)
        if entry.func.is_view and (base := next(bases, None)) is not None:
            return wrap((base._ref[0], Layout.of(leaf), int(leaf.storage_offset())))
        return leaf.to(DEVICE)

    result = substitute(returned, to_device)
    count(entry.name, reason, time.perf_counter() - start)
    return result


def count(name: str, reason: str, seconds: float) -> None:
    counters.totals.fallbacks[name] = counters.totals.fallbacks.get(name, 0) + 1
    journal.fallback(name, reason, seconds)


def host_arguments(to_host: Callable[[Any], Any], args: Args, kwargs: Kwargs) -> Any:
    given, named = arguments.map_tensors(to_host, args, kwargs)
    return given, named if named.get("device") is None else named | {"device": torch.device("cpu")}


def written_by(entry: DispatchEntry, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    passed = arguments.by_name(entry, args, kwargs)
    names = [a.name for a in entry.schema.arguments if a.alias_info and a.alias_info.is_write]
    return arguments.tensors_in(*map(passed.get, names + _UNDECLARED_WRITES.get(entry.name, [])))


def announce(name: str, reason: str) -> None:
    if settings.strict():
        raise FallbackError(
            f"{name} at {source.describe(state.source)} cannot run on the device, because "
            f"{reason}. LAZYTPU_STRICT forbids running it on the CPU."
        )
    if name not in _warned:
        _warned.add(name)
        journal.warn(
            f"{name} runs on the CPU, because {reason}. Each call waits for the device and splits "
            "the step in two. lazytpu.metrics().fallbacks counts the calls.",
            FallbackWarning,
        )


def _write_back(tensor: LazyTPUTensor, host: torch.Tensor) -> None:
    if entries.is_sparse(tensor):
        return entries.overwrite(tensor, host.to(DEVICE))
    if tensor.shape != host.shape:
        geometry.resize(tensor, Layout.of(host).packed())
    state.tape.write(tensor._ref, state.tape.read(transfers.upload(host)._ref))


@contextlib.contextmanager
def _device_random_stream(entry: DispatchEntry, args: Args, kwargs: Kwargs) -> Iterator[None]:
    """A random op draws from the device's generator, wherever it runs."""
    draws = torch.Tag.nondeterministic_seeded in entry.func.tags
    with torch.random.fork_rng(devices=[], enabled=draws):
        if draws:
            high, low = rng.next_key(args, kwargs)
            torch.default_generator.manual_seed(high << 32 | low)
        yield
