import pytest

import lazytpu
from lazytpu.execute import barrier
from lazytpu.execute.one_device import OneDevice


@pytest.fixture(autouse=True)
def exact_shapes(monkeypatch):
    """A padded program may round otherwise, and which one serves depends on earlier tests."""
    monkeypatch.setenv("LAZYTPU_PADDING", "off")


@pytest.fixture(autouse=True)
def one_device(clean_device, monkeypatch):
    """The executor for meshes stays once an earlier test has used one."""
    monkeypatch.setattr(barrier, "executor", OneDevice())
    yield
    lazytpu.mark_step(wait=True)
