from lazytpu.diagnostics import journal
from tests import support

MIB = 2**20


def leave_room(monkeypatch, mebibytes):
    monkeypatch.delenv("LAZYTPU_MEMORY_MB", raising=False)
    support.leave_room(monkeypatch, mebibytes * MIB)


def last_plan():
    return next((x.savings for x in reversed(journal.last_launch) if x.savings), None)
