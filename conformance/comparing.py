"""Whether the device's results are eager CPU's."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.testing._comparison import default_tolerances
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride
from torch.testing._internal.opinfo.core import OpInfo

from conformance.harder_samples import is_elementwise

#: How many times further from the float64 result than eager CPU the device may be.
ROUNDING_FACTOR = 4


class MismatchError(AssertionError):
    pass


def tolerances(entry: OpInfo, dtype: torch.dtype) -> tuple[float, float]:
    """`assert_close`'s rtol and atol, or the looser ones that the entry has for CPU or CUDA."""
    rtol, atol = default_tolerances(dtype)
    for decorator in _decorators(entry):
        if isinstance(decorator, toleranceOverride) and dtype in decorator.d:
            rtol, atol = max(rtol, decorator.d[dtype].rtol), max(atol, decorator.d[dtype].atol)
        elif isinstance(decorator, precisionOverride) and dtype in decorator.d:
            atol = max(atol, decorator.d[dtype])
    exact = not (dtype.is_floating_point or dtype.is_complex)
    return (0, 0) if exact else (rtol, atol)


def _decorators(entry: OpInfo) -> Iterator[Any]:
    for item in entry.decorators:
        if getattr(item, "device_type", None) in (None, "cpu", "cuda"):
            yield from getattr(item, "decorators", [item])


def check_types(actual: Sequence[Any], expected: Sequence[Any]) -> None:
    def kind(leaf: Any) -> str:
        return f"{leaf.dtype}{list(leaf.shape)}" if torch.is_tensor(leaf) else type(leaf).__name__

    if len(actual) != len(expected):
        raise MismatchError(f"{len(actual)} results, not {len(expected)}")
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        if kind(got) != kind(want):
            raise MismatchError(f"result {index} is {kind(got)}, not {kind(want)}")


def check_values(
    entry: OpInfo,
    actual: Sequence[Any],
    expected: Sequence[Any],
    exact: Sequence[Any] | None = None,
) -> None:
    """`exact` is eager CPU's result in float64. It excuses errors of the size of CPU's own."""
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        if isinstance(want, float | complex):
            got, want = torch.tensor(got), torch.tensor(want)
        if not torch.is_tensor(want):
            if got != want:
                raise MismatchError(f"result {index} is {got}, not {want}")
            continue
        rtol, atol = tolerances(entry, want.dtype)
        if rtol:
            got, want = _widest(got), _widest(want)
        good = torch.isclose(got, want, rtol, atol, equal_nan=True) if rtol else got == want
        if rtol and exact and getattr(exact[index], "shape", None) == want.shape:
            truth = _widest(exact[index])
            rounding = (want - truth).abs().nan_to_num(0, 0, 0)
            if rounding.numel() and not is_elementwise(entry):
                rounding = rounding.max()  # errors in sums do not fall on the same elements
            allowed = ROUNDING_FACTOR * rounding + atol + rtol * truth.abs()
            good |= ((got - truth).abs() <= allowed) & truth.isfinite()
        if not good.all():
            raise MismatchError(
                f"result {index} differs in {int((~good).sum())} of {good.numel()} elements, such "
                f"as {got[~good][0].item():.8g} for {want[~good][0].item():.8g} "
                f"at {(~good).nonzero()[0].tolist()}"
            )


def _widest(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.complex128 if x.is_complex() else torch.float64)
