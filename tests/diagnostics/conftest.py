import pytest


@pytest.fixture(autouse=True)
def nothing_compiled_yet(clean_device, monkeypatch):
    """These tests ask why a step compiled, so no other test's program may serve it."""
    from lazytpu.diagnostics import journal
    from lazytpu.execute import programs
    from lazytpu.lru import LRU
    from lazytpu.runtime import executables

    monkeypatch.setattr(executables, "_loaded", LRU(capacity=256))
    monkeypatch.setattr(programs, "_cache", LRU(capacity=256))
    journal.new_programs.clear()
    journal.last_launch.clear()
