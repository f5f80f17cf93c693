import gc

import lazytpu
from lazytpu.diagnostics import journal
from lazytpu.runtime import memory

MIB = 2**20


def leave_room(monkeypatch, mebibytes):
    """Sets the limit this far above what tensors hold now."""
    monkeypatch.delenv("LAZYTPU_MEMORY_MB", raising=False)
    lazytpu.mark_step(wait=True)
    gc.collect()
    monkeypatch.setenv("LAZYTPU_MEMORY_MB", str(memory.in_use_and_peak()[0] / MIB + mebibytes))


def last_plan():
    return next((x.savings for x in reversed(journal.last_launch) if x.savings), None)
