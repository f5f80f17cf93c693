"""The rendezvous among threads, on a stand-in for JAX's store and on a store of PyTorch's."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from lazytpu.runtime import rendezvous
from lazytpu.runtime.rendezvous import PeerLostError, Rendezvous, TorchStore

LONG = 60


class Store:
    def __init__(self):
        self.keys, self.changed = {}, threading.Condition()

    def key_value_set(self, key, text):
        with self.changed:
            if key in self.keys:
                raise RuntimeError("ALREADY_EXISTS")
            self.keys[key] = text
            self.changed.notify_all()

    def blocking_key_value_get(self, key, milliseconds):
        with self.changed:
            if not self.changed.wait_for(lambda: key in self.keys, milliseconds / 1000):
                raise RuntimeError("DEADLINE_EXCEEDED")
            return self.keys[key]

    def key_value_dir_get(self, folder):
        with self.changed:
            return [pair for pair in self.keys.items() if pair[0].startswith(f"{folder}/")]

    def key_value_delete(self, folder):
        with self.changed:
            for key, _ in self.key_value_dir_get(folder):
                del self.keys[key]


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(rendezvous, "_POLL_MILLISECONDS", 10)


@pytest.fixture(params=["jax", "torch"])
def store(request):
    return Store() if request.param == "jax" else TorchStore(dist.HashStore())


def members(store, count):
    return [Rendezvous(store, "test", rank, {}) for rank in range(count)]


def in_threads(action, peers):
    with ThreadPoolExecutor(len(peers)) as pool:
        return list(pool.map(action, peers))


def test_rounds_give_all_messages_and_leave_only_the_last_in_the_store():
    def talk(peer):
        return [peer.exchange((0, 1, 2, 3), [peer.rank, turn], LONG) for turn in range(20)]

    expected = [[[rank, turn] for rank in range(4)] for turn in range(20)]
    assert in_threads(talk, members(store := Store(), 4)) == [expected] * 4
    assert len(store.keys) == 4


def test_a_late_peer_does_not_go_on_alone(store):
    for peer in members(store, 2):
        with pytest.raises(PeerLostError, match="rank 1 did not reach"):
            peer.exchange((0, 1), "go", 0)
        with pytest.raises(PeerLostError, match="can no longer be used"):
            peer.exchange((0, 1), "go", LONG)


def test_peers_that_missed_optional_rounds_meet_in_the_next(store):
    peers = members(store, 2)
    for rank in (0, 0, 1):
        assert peers[rank].try_exchange("topic", (0, 1), rank, 0) is None
    assert (
        in_threads(lambda x: x.try_exchange("topic", (0, 1), x.rank, LONG), peers) == [[0, 1]] * 2
    )


def test_an_optional_round_gives_way_to_a_peer_that_waits_elsewhere():
    def talk(peer):
        wide = peer.try_exchange("topic", (0, 1, 2), 0, 10**6) if peer.rank else None
        return wide, peer.exchange((0, 1), peer.rank, LONG) if peer.rank < 2 else None

    assert in_threads(talk, members(Store(), 3)) == [(None, [0, 1]), (None, [0, 1]), (None, None)]


def test_a_peer_that_has_died_or_failed_is_noticed():
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as process:
        host = Rendezvous(Store(), "test", 0, {1: process.pid}, of_hosts=True)
        with pytest.raises(PeerLostError, match="host 1 has died"):
            host.exchange((0, 1), None, LONG)
    first, second = members(Store(), 2)
    second.fail("its script has ended")
    with pytest.raises(PeerLostError, match="rank 1 will not reach this collective: its script"):
        first.exchange((0, 1), None, LONG)
