import gc
import tracemalloc

import jaxlib.version
import numpy as np
import pytest

from lazytpu.runtime import buffers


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
