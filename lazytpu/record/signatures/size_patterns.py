"""Spares an op that only copies sizes its meta kernel, the main cost of a new shape.

Calls have one pattern if they differ only in large sizes and integers, and those are in the same
order. The second call of a pattern is also tried with those as near and as far apart as can be. If
each size of the results is the same one of the call's, all three times, it is so for the pattern.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lazytpu import settings
from lazytpu.ir import Layout
from lazytpu.ir.types import strides_in_order
from lazytpu.record.routes import Args, Kwargs, Route
from lazytpu.record.signatures import miniatures, trials

#: Primes, so that nothing divides by chance.
_FAR_APART = (37, 113, 347, 1049, 3163, 9491)
_SEEN_ONCE, _COMPUTES_SIZES = "seen once", "computes sizes"


@dataclass(frozen=True)
class _Copying:
    """The outcome for the `_FAR_APART` sizes."""

    returns: Any
    layouts: tuple[Layout, ...]

    def outcome(self, sizes: Sequence[int]) -> trials.Outcome:
        table, layouts = dict(zip(_FAR_APART, sizes, strict=False)), []
        for layout in self.layouts:
            shape = [table.get(size, size) for size in layout.shape]
            layouts.append(Layout.get(shape, strides_in_order(shape, layout.order), layout.dtype))
        return self.returns, tuple(layouts)


def on_meta(route: Route, args: Args, kwargs: Kwargs) -> trials.Outcome:
    """What the meta kernel gives or raises for this call."""
    kept, sizes = miniatures.large_sizes(route, args, kwargs)

    def call_with(others: Sequence[int]) -> tuple[Args, Kwargs]:
        resize = miniatures.by_table(dict(zip(sizes, others, strict=False)))
        return miniatures.resized(route, args, kwargs, resize)

    def itself() -> trials.Outcome:
        return trials.on_meta(route, *miniatures.resized(route, args, kwargs, None))

    if route.rule is None or not 0 < len(sizes) <= len(_FAR_APART) or kept >= _FAR_APART[0]:
        return itself()
    near = range(kept + 1, kept + 1 + len(sizes))
    key = (on_meta, *trials.key_of(route, *call_with(near)))
    known = route.find(key)
    if isinstance(known, _Copying):
        outcome = known.outcome(sizes)
        assert not settings.checks_itself("programs") or outcome == itself(), route.name
        return outcome
    outcome = itself()
    if known is _SEEN_ONCE:
        try:
            known = _Copying(*trials.on_meta(route, *call_with(_FAR_APART)))
            tried = outcome, trials.on_meta(route, *call_with(near))
            copies = tried == (known.outcome(sizes), known.outcome(near))
        except Exception:
            copies = False
        route.remember(key, known if copies else _COMPUTES_SIZES)
    elif known is None:
        route.remember(key, _SEEN_ONCE)
    return outcome
