import collections
import dataclasses
import itertools
import threading

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, TensorDataset

import lazytpu
from lazytpu import DeviceLoader, LazyTPUTensor
from lazytpu.record import tracing
from lazytpu.runtime import buffers
from lazytpu.tape.tape import state
from tests.support import DEVICE, assert_same

Pair = collections.namedtuple("Pair", "x name")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name == "lazytpu-loader"]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_training_matches_cpu_with_one_program_a_step(prefetch):
    loader = DataLoader(TensorDataset(torch.randn(24, 3), torch.randn(24)), 4, shuffle=True)

    def train(batches, device):
        torch.manual_seed(1)
        weight = torch.zeros(3).to(device)
        for _ in range(2):
            for x, y in batches:
                weight -= 0.1 * (x @ weight - y) @ x
        return weight

    wrapped = DeviceLoader(loader, prefetch=prefetch)
    weight, metrics = train(wrapped, DEVICE), lazytpu.metrics()
    assert (metrics.executions, metrics.host_reads) == (12, 0) and metrics.compiles <= 1
    assert_same(weight, train(loader, "cpu"))
    assert (len(wrapped), wrapped.batch_size, wrapped.dataset) == (6, 4, loader.dataset)


def test_nested_batches_keep_their_types():
    x = torch.ones(2)
    batch = {
        "pair": Pair(x, "text"),
        "more": [(x, None), Record(x), collections.UserDict(x=x)],
        "packed": pack_sequence([x]),
    }
    for moved in DeviceLoader([batch, batch]):
        (plain, record, mapping), packed = moved["more"], moved["packed"]
        tensors = [moved["pair"].x, plain[0], record.x, mapping["x"], packed.data]
        assert all(isinstance(tensor, LazyTPUTensor) for tensor in tensors)
        assert (moved["pair"].name, plain[1], type(mapping)) == ("text", None, collections.UserDict)
        assert packed.batch_sizes.is_cpu
    assert batch["more"][1].x is batch["more"][2]["x"] is x


class FailsAtTwo(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 2:
            raise KeyError("no such sample")
        return index


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", [0, 1])
def test_error_arrives_after_the_good_batches(workers):
    seen = []
    with pytest.raises(KeyError, match="no such sample"):
        for batch in DeviceLoader(DataLoader(FailsAtTwo(), num_workers=workers)):
            seen.append(batch.item())
    assert seen == [0, 1] and not loader_threads()


def test_loads_ahead_and_stops_on_break():
    loaded, third_is_loaded = [], threading.Event()

    def endless():
        for i in itertools.count():
            loaded.append(i)
            if i == 2:
                third_is_loaded.set()
            yield torch.tensor(i)

    for _ in DeviceLoader(endless(), prefetch=2):
        assert third_is_loaded.wait(60)
        break
    assert loaded == [0, 1, 2] and not loader_threads()


@pytest.mark.parametrize("axes", [None, {"data": 2}])
def test_ops_are_recorded_during_an_upload(axes, monkeypatch):
    uploading, recorded, waits = threading.Event(), threading.Event(), []
    uploader = buffers._uploader

    def slow_uploader(*args):
        if threading.current_thread() in loader_threads():
            uploading.set()
            waits.append(recorded.wait(20))
        return uploader(*args)

    monkeypatch.setattr(buffers, "_uploader", slow_uploader)
    source, results = [torch.ones(4), torch.arange(4.0)], []
    for x in DeviceLoader(source, mesh=axes and lazytpu.Mesh(axes)):
        assert uploading.wait(20)
        results.append(x + 1)
        recorded.set()
    assert waits and all(waits)
    assert_same(results, [x + 1 for x in source])


def test_an_upload_is_no_part_of_the_trace_that_it_overlaps():
    is_tracing, is_uploaded = threading.Event(), threading.Event()

    def source():
        yield torch.tensor([0])
        assert is_tracing.wait(20)
        yield torch.tensor([1])
        is_uploaded.set()

    def body(_):
        is_tracing.set()
        assert is_uploaded.wait(20)

    batches = iter(DeviceLoader(source(), prefetch=3))
    next(batches)
    with state.lock:
        tracing.trace("body", body, [])
    assert [batch.tolist() for batch in batches] == [[1]]


def test_batches_arrive_as_to_would_move_them():
    image = torch.rand(2, 3, 4, 5)
    batch = [image.contiguous(memory_format=torch.channels_last), image.mT[..., ::2], image[:0]]
    batch += [torch.ones(2, dtype=torch.cfloat).conj(), image.clone().requires_grad_()]
    for moved in DeviceLoader([batch, batch]):
        assert_same(moved, batch)
        for actual, expected in zip(moved, (x.to(DEVICE) for x in batch), strict=True):
            assert (actual.stride(), actual.is_leaf) == (expected.stride(), expected.is_leaf)


def test_source_on_the_device_is_read_in_step():
    data = torch.arange(4.0).to(DEVICE)
    sums = [(batch.sum(), loader_threads()) for batch in DeviceLoader(DataLoader(data, 2))]
    assert [(total.item(), threads) for total, threads in sums] == [(1, []), (5, [])]


def test_empty_and_bad_input():
    assert list(DeviceLoader([])) == list(DeviceLoader(iter(()))) == []
    with pytest.raises(TypeError, match="has no len"):
        len(DeviceLoader(iter(())))
    with pytest.raises(TypeError, match="iterable"):
        DeviceLoader(3)
    with pytest.raises(ValueError, match="prefetch"):
        DeviceLoader([], prefetch=-1)
