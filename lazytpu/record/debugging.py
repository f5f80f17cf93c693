"""The debug mode: runs each op as it is called, and stops at the first that goes wrong."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from lazytpu import counters, settings
from lazytpu.diagnostics import journal
from lazytpu.errors import LazyTPUError
from lazytpu.execute import barrier, in_flight
from lazytpu.ir import Layout, locations
from lazytpu.record import arguments, dispatch, fallback, transfers
from lazytpu.record.dispatch_table import Args, DispatchEntry, Kwargs
from lazytpu.record.host import cpu_dispatch
from lazytpu.record.tensor import LazyTPUTensor
from lazytpu.tape.tape import state

#: An error that is allowed, as a share of the result's largest magnitude.
_TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 5e-2}
#: A sum that cancels to nearly nothing keeps the rounding errors of its terms.
_OPERAND_SHARE = 1e-2
_UNWRITTEN = ("empty", "resize", "set_")
#: Ops with several right answers, and which of their results are the same in all of them.
_COMPARABLE = {
    **dict.fromkeys(("sort", "topk", "kthvalue", "median", "nanmedian", "mode"), (0,)),
    **dict.fromkeys(("_linalg_eigh", "native_batch_norm", "nll_loss_forward"), (0,)),
    **dict.fromkeys(("linalg_eig", "linalg_qr"), ()),
    "_linalg_svd": (1,),
}
_MOST_OPERANDS_SHOWN = 6


class DebugError(LazyTPUError):
    """The debug mode found a NaN, or a result that is not the CPU's."""


@contextlib.contextmanager
def debug(*, nan: bool = False, compare: bool = False) -> Iterator[None]:
    """Runs each op when it is called, so that errors are raised at their line. It is slow.

    With `nan`, the first op whose result holds a NaN raises `DebugError`. With `compare`, so does
    the first whose result departs from what eager PyTorch on the CPU gives for the same operands.
    """
    with state.lock:
        barrier.flush(journal.BARRIER)
        in_flight.finish_all()
    with dispatch.intercepting(_Stepper(nan, compare)):
        yield


def enable_from_environment() -> None:
    modes = {mode.strip() for mode in settings.debug().split(",")}
    if modes <= {"0", "false", "no", "off"}:
        return
    if not modes <= {"1", "eager", "nan", "compare"}:
        raise LazyTPUError(
            f"LAZYTPU_DEBUG must be eager, nan, compare or nan,compare, not {settings.debug()!r}"
        )
    dispatch.interceptor = _Stepper("nan" in modes, "compare" in modes)


@dataclass
class _Stepper:
    nan: bool
    compare: bool
    busy: bool = False

    def __call__(self, entry: DispatchEntry, args: Args, kwargs: Kwargs) -> Any:
        if self.busy or state.tape.tracing:  # one op is judged as a whole, whatever it is made of
            return entry.run(entry, args, kwargs)
        self.busy = True
        try:
            return self._run(entry, args, kwargs)
        finally:
            self.busy = False

    def _run(self, entry: DispatchEntry, args: Args, kwargs: Kwargs) -> Any:
        place = state.source
        name = entry.func.overloadpacket.__name__
        checked = (self.nan or self.compare) and not any(word in name for word in _UNWRITTEN)
        operands = arguments.tensors_in(args, *kwargs.values())
        before = _on_host(operands) if checked else []
        result = entry.run(entry, args, kwargs)
        with journal.paused():
            barrier.flush(journal.BARRIER)
            in_flight.finish_all()
        ours = _produced(entry, args, kwargs, result)
        if not checked or not any(isinstance(tensor, LazyTPUTensor) for tensor in ours):
            return result
        actual = _on_host(ours)
        with cpu_dispatch():
            fault = _nan(actual, before) if self.nan else None
            if fault is None and self.compare:
                fault = _departure(entry, args, kwargs, actual, operands, before)
            if fault is not None:
                shown = [f"\n  {_summary(tensor)}" for tensor in before[:_MOST_OPERANDS_SHOWN]]
                raise DebugError(
                    f"{entry.name} {fault}, at {locations.quoted(place)}."
                    + ("\nIts operands:" + "".join(shown) if shown else "")
                )
        return result


def _produced(entry: DispatchEntry, args: Args, kwargs: Kwargs, result: Any) -> list[torch.Tensor]:
    """The tensors that a call returned, and then those that it wrote."""
    tensors = arguments.tensors_in(result, fallback.written_by(entry, args, kwargs))
    return list({id(tensor): tensor for tensor in tensors}.values())


def _on_host(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Copies that alias each other as the tensors do. This is not one of the user's host reads."""
    refs = [tensor._ref for tensor in tensors if isinstance(tensor, LazyTPUTensor)]
    reads = counters.totals.host_reads
    with journal.paused():
        copies = iter(transfers.download_together(refs) if refs else ())
    counters.totals.host_reads = reads
    return [next(copies) if isinstance(t, LazyTPUTensor) else t.detach() for t in tensors]


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _nan(results: list[torch.Tensor], operands: list[torch.Tensor]) -> str | None:
    for result in results:
        if count := int(_widened(result).isnan().sum()):
            given = any(_widened(operand).isnan().any() for operand in operands)
            verb = "passed on a NaN that it was given:" if given else "made the first NaN:"
            return f"{verb} {count:,} of the {result.numel():,} elements of its result"
    return None


def _departure(
    entry: DispatchEntry,
    args: Args,
    kwargs: Kwargs,
    actual: list[torch.Tensor],
    operands: list[torch.Tensor],
    before: list[torch.Tensor],
) -> str | None:
    if _draws(entry, args, kwargs):
        return None
    # Copies, so that the report shows what an in-place op was given.
    hosts = {id(tensor): host.clone() for tensor, host in zip(operands, before, strict=True)}
    given, named = fallback.host_arguments(lambda tensor: hosts[id(tensor)], args, kwargs)
    try:
        expected = _produced(entry, given, named, entry.func(*given, **named))
    except RuntimeError:  # some ops have no CPU kernel, or none for these dtypes
        return None
    if len(expected) != len(actual):  # the CPU leaves out the gradients that nobody asked for
        return None
    floor = max((_largest(x) for x in before if x.is_floating_point()), default=0.0)
    for index in _COMPARABLE.get(entry.func.overloadpacket.__name__, range(len(actual))):
        got, want = actual[index], expected[index]
        if got.shape == want.shape and (fault := _difference(got, want, floor * _OPERAND_SHARE)):
            return fault
    return None


def _draws(entry: DispatchEntry, args: Args, kwargs: Kwargs) -> bool:
    """The device's random numbers are not the CPU's."""
    without_dropout = arguments.by_name(entry, args, kwargs).get("dropout_p") == 0
    return torch.Tag.nondeterministic_seeded in entry.func.tags and not without_dropout


def _largest(tensor: torch.Tensor) -> float:
    sizes = _widened(tensor).abs()
    return float(sizes.nan_to_num(0, 0, 0).max()) if tensor.numel() else 0.0


def _difference(got: torch.Tensor, want: torch.Tensor, floor: float) -> str | None:
    if got.is_floating_point() or got.is_complex():
        share = _TOLERANCES.get(got.dtype.to_real(), 0.25)
        allowed = share * max(_largest(want), min(floor, 1.0))
        wrong = ~torch.isclose(_widened(got), _widened(want), 0, allowed, equal_nan=True)
    else:
        wrong = got != want
    if not wrong.any():
        return None
    index = tuple(wrong.nonzero()[0].tolist())
    return (
        f"departs from the CPU in {int(wrong.sum()):,} of {wrong.numel():,} elements "
        f"({got[index].item():.6g} in place of {want[index].item():.6g}, at index {list(index)})"
    )


def _summary(tensor: torch.Tensor) -> str:
    text, values = str(Layout.of(tensor).type), _widened(tensor)
    finite = values[values.isfinite()]
    if finite.numel() and not tensor.is_complex():
        text += f" from {float(finite.min()):.4g} to {float(finite.max()):.4g}"
    for what, count in (("NaN", values.isnan().sum()), ("infinite", values.isinf().sum())):
        text += f", {int(count):,} {what}" * bool(count)
    return text
