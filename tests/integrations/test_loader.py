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
