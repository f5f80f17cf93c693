"""A `DataLoader` whose workers touch the device gives its batches or raises, and never hangs."""

import threading
import types

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from lazytpu.errors import LazyTPUError
from lazytpu.tape.tape import state
from tests import forked
from tests.support import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def loader(dataset, method="fork", **options):
    """A hang ends in the timeout's error, which is not a `LazyTPUError`."""
    return DataLoader(
        dataset, num_workers=1, timeout=120, multiprocessing_context=method, **options
    )


def outcomes(source):
    batches, seen = iter(source), []
    while True:
        try:
            seen.append(next(batches))
        except StopIteration:
            return seen
        except LazyTPUError as error:
            seen.append(str(error))


@pytest.fixture
def rows():
    return torch.arange(4.0).view(2, 2).to(DEVICE) + 1


@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_forked_worker_on_the_device_raises(rows, batch_size):
    errors = outcomes(loader(TensorDataset(rows), batch_size=batch_size))
    assert len(errors) == 2 and all("forked process" in error for error in errors)


def test_the_error_takes_the_place_of_its_batch(rows):
    def collate(index):
        return types.SimpleNamespace(x=torch.ones(2, device=DEVICE)) if index == 1 else index

    first, error, last = outcomes(loader(range(3), batch_size=None, collate_fn=collate))
    assert (first, last) == (0, 2) and "forked process" in error


def test_a_fork_while_another_thread_holds_the_lock(rows):
    held, done = threading.Event(), threading.Event()

    def hold():
        with state.lock:
            held.set()
            done.wait()

    def collate(index):
        return (rows + 1).sum().item() if index else index

    (thread := threading.Thread(target=hold)).start()
    try:
        held.wait()
        first, error = outcomes(loader(range(2), batch_size=None, collate_fn=collate))
    finally:
        done.set()
        thread.join()
    assert first == 0 and "forked process" in error


class RowsUpTo(torch.utils.data.Dataset):
    def __init__(self, rows, count):
        self.rows, self.count = rows, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index < len(self.rows):
            return self.rows[index]
        return self.rows[torch.tensor([index]).to(DEVICE)]


def test_a_worker_that_is_not_forked_sends_rows_and_late_errors(rows):
    *batches, error = outcomes(
        loader(RowsUpTo(rows, 3), forked._context, batch_size=None, prefetch_factor=1)
    )
    assert [batch.tolist() for batch in batches] == rows.tolist()
    assert "could not be sent" in error and "out of" in error
