"""`LAZYTPU_MEMORY_MB` lowers the device's limit, on the CPU back end too."""

import pytest
import torch

import lazytpu
from lazytpu.errors import LazyTPUError
from lazytpu.runtime import client
from tests.support import DEVICE


@pytest.mark.parametrize(("text", "nbytes"), [("400", 400 * 2**20), (" 0.5 ", 2**19)])
def test_the_setting_is_the_limit(text, nbytes, monkeypatch):
    monkeypatch.setenv("LAZYTPU_MEMORY_MB", text)
    assert client.get().memory_limit() == torch.lazytpu.mem_get_info()[1] == nbytes


@pytest.mark.parametrize("text", ["", "1e12"])
def test_the_limit_is_at_most_the_devices_own(text, monkeypatch):
    own = client.get().memory_limit()
    monkeypatch.setenv("LAZYTPU_MEMORY_MB", text)
    assert client.get().memory_limit() == own


@pytest.mark.parametrize("text", ["0", "-1", "nan", "inf", "400MB", "lots"])
def test_a_bad_limit_is_an_error_that_loses_no_work(text, monkeypatch):
    x = torch.ones(2).to(DEVICE) + 1
    with monkeypatch.context() as patched:
        patched.setenv("LAZYTPU_MEMORY_MB", text)
        with pytest.raises(LazyTPUError, match=f"LAZYTPU_MEMORY_MB must be a positive .*'{text}'"):
            lazytpu.mark_step()
    assert x.tolist() == [2, 2]
