import gc
import tracemalloc
from types import SimpleNamespace

import jaxlib.version
import numpy as np
import pytest

from lazytpu.runtime import buffers, hosts


def test_a_download_leaves_no_copy_on_the_host():
    # The CPU back end lends its memory for whole bytes. It copies int4, as a TPU copies all.
    values = (np.arange(2**20) % 8).astype(buffers.numpy_dtype("int4"))
    held, into = [buffers.upload(values) for _ in range(8)], np.empty_like(values)
    tracemalloc.start()
    try:
        for buffer in held * 2:
            buffers.download(buffer, into)
        gc.collect(0)  # jaxlib lets go of a copy at its next call, or at a collection
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert np.array_equal(into, values)
    if peak < 2**20 and jaxlib.version.__version_info__ >= (0, 12):
        pytest.skip("this jaxlib makes no host copy that can be traced")
    assert peak >= 2**20 and kept < 3 * 2**20


def test_meetings_leave_nothing_in_the_coordination_service(monkeypatch):
    keys = {}

    def inside(folder):
        return [(key, value) for key, value in keys.items() if key.startswith(f"{folder}/")]

    service = SimpleNamespace(
        key_value_set=keys.__setitem__,
        key_value_dir_get=inside,
        key_value_delete=lambda folder: [keys.pop(key) for key, _ in inside(folder)],
    )
    monkeypatch.setattr(hosts, "job", hosts._Job(0, 1, 1, None, service))
    turns = range(10 * hosts._TURNS_IN_A_BATCH + 1)
    assert [hosts.exchange(str(turn)) for turn in turns] == [[str(turn)] for turn in turns]
    assert len(keys) == 1
