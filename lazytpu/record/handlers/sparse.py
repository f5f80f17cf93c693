"""Ops that make a sparse tensor out of dense ones."""

import functools

from lazytpu.lowering.registry import aten, overloads
from lazytpu.record.dispatch_table import handler
from lazytpu.record.sparse import calls

_CONVERSIONS = ("", "_csr", "_csc", "_bsr", "_bsc")
for _func in overloads(tuple(getattr(aten, f"_to_sparse{name}") for name in _CONVERSIONS)):
    handler(_func)(functools.partial(calls.run, _func))  # type: ignore[arg-type]
