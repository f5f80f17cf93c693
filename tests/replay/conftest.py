import pytest


@pytest.fixture(autouse=True)
def exact_shapes(monkeypatch):
    """A padded program may round otherwise, and which one serves depends on earlier tests."""
    monkeypatch.setenv("LAZYTPU_PADDING", "off")
