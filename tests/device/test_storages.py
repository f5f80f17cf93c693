"""`UntypedStorage` and `TypedStorage` on the device."""

import copy
import io

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import lazytpu
from tests.support import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")


def reload(obj):
    torch.save(obj, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def test_addresses_tell_what_is_shared():
    x, y = torch.zeros(2, 3, device=DEVICE), torch.zeros(2, 3, device=DEVICE)
    address = x.data_ptr()
    x += 1
    lazytpu.mark_step()
    assert x.data_ptr() == address == x[1].untyped_storage().data_ptr() != y.data_ptr()
    assert x[1].data_ptr() - address == 12 and x[1].untyped_storage().nbytes() == 24
    assert x.untyped_storage() is x.T.untyped_storage()


def test_storage_methods_match_cpu():
    def run(device):
        x = torch.arange(4, dtype=torch.int16, device=device)
        storage = x.untyped_storage()
        clone = storage.clone()
        made = torch.UntypedStorage(8, device=device).copy_(storage)
        storage[0] = 7
        seen = [storage.tolist(), storage[2], len(storage), made.device.type == device]
        seen.append(torch.UntypedStorage(8).copy_(storage).tolist())
        seen.append(torch.empty(0, dtype=torch.int16, device=device).set_(made, 1, (3,)).tolist())
        storage.fill_(1)
        seen.append(x.tolist())
        storage.copy_(clone).resize_(16)
        return (
            *seen,
            x.share_memory_().tolist(),
            x.untyped_storage().nbytes(),
            reload(clone)._untyped_storage.tolist(),
        )

    assert run(DEVICE) == run("cpu")
    with pytest.raises(RuntimeError, match="different device"):
        torch.empty(0, device=DEVICE).set_(torch.UntypedStorage(4))


def test_a_storage_keeps_its_identity_between_handles():
    x, y = torch.zeros(2, device=DEVICE), torch.zeros(2, device=DEVICE)
    for identity in (StorageWeakRef, lambda storage: storage._cdata):
        first, other, again = (identity(t.untyped_storage()) for t in (x, y, x[1]))
        assert first == again and first != other
    watch = StorageWeakRef(x.untyped_storage())
    assert not watch.expired()
    del x
    assert watch.expired()


#: `x` is a tensor, `s` its storage and `t` its typed storage.
USES = {
    "slice": lambda x, s, t: [s[4:12], s[-4:], s[3:1], s[:99], s[1:][2:5], s[4:8].byte()],
    "slice sees later writes": lambda x, s, t: [s[:8], x.add_(1)],
    "write to a slice": lambda x, s, t: [s[4:8].fill_(300), s[8:].__setitem__(slice(1, 3), 7)],
    "copy between slices": lambda x, s, t: s[:8].copy_(s[4:12]),
    "copy a slice out": lambda x, s, t: x.new_ones(2).untyped_storage().copy_(s[3:11]),
    "copy to a slice": lambda x, s, t: s[1:3].copy_(torch.UntypedStorage([8, 9])),
    "tensor on a slice": lambda x, s, t: x.new_empty(0).set_(s[4:12]).mul_(3),
    "address of a slice": lambda x, s, t: [s[4:].data_ptr() - s.data_ptr(), s[4:].resizable()],
    "save a slice": lambda x, s, t: reload([s[4:12], s[:4]]),
    "slice with a step": lambda x, s, t: s[::2],
    "grow a slice": lambda x, s, t: s[4:].resize_(99),
    "outgrow a slice": lambda x, s, t: x.new_empty(0).set_(s[:4], 0, (2,)),
    "shrink": lambda x, s, t: [x.resize_(2), s.resize_(9), x + 1, s.resize_(8)],
    "grow": lambda x, s, t: s.resize_(27).nbytes() + s.resize_(24).nbytes(),
    "free": lambda x, s, t: [s.resize_(0), s.clone(), s.cpu()],
    "byteswap": lambda x, s, t: s[4:].byteswap(torch.int32),
    "describe": lambda x, s, t: [repr(s).replace(f"{DEVICE}:0", "cpu"), s.type(), s.resizable()],
    "its class": lambda x, s, t: type(s)([1, 2]),
    "typed copies": lambda x, s, t: [t.clone(), copy.deepcopy(t), t.cpu().to(device=x.device)],
    "typed elements": lambda x, s, t: [t[-1], t.__setitem__(1, 9), t.double(), t.resize_(3)],
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_use_matches_cpu(use):
    def run(device):
        x = (torch.arange(6, dtype=torch.int32).view(2, 3).to(device) + 1).t()
        try:
            results = use(x, x.untyped_storage(), x.storage())
        except RuntimeError as error:
            return str(error)
        results = [*(results if isinstance(results, list) else [results]), x.untyped_storage()]
        return [each.tolist() if hasattr(each, "tolist") else each for each in results]

    assert run(DEVICE) == run("cpu")


def test_a_typed_storage_is_listed_in_one_read():
    assert torch.arange(5).to(DEVICE).storage().tolist() == [0, 1, 2, 3, 4]
    assert lazytpu.metrics().host_reads == 1


def test_a_tensor_on_a_misaligned_slice_is_refused():
    x = torch.ones(3, device=DEVICE)
    with pytest.raises(NotImplementedError, match="not aligned"):
        x.set_(x.untyped_storage()[1:9])
    assert x.tolist() == [1, 1, 1]
