import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn

import lazytpu
from lazytpu import LazyTPUTensor
from tests.forked import output_of
from tests.support import DEVICE, assert_same

DTYPES = "bool uint8 uint16 int32 int64 float8_e4m3fn bfloat16 float16 float64 complex64"


def reload(obj, save_options=None, **load_options):
    file = io.BytesIO()
    torch.save(obj, file, **(save_options or {}))
    file.seek(0)
    return torch.load(file, **load_options)


TRIPS = {
    "load": lambda obj: reload(obj, map_location=DEVICE),
    "load by callable": lambda obj: reload(obj, map_location=lambda s, _: s.to(device=DEVICE)),
    "load legacy format": lambda obj: reload(
        obj, {"_use_new_zipfile_serialization": False}, map_location=torch.device(DEVICE, 0)
    ),
    "pickle": lambda obj: pickle.loads(pickle.dumps(obj)),
    "deepcopy": copy.deepcopy,
}
each_trip = pytest.mark.parametrize("trip", TRIPS.values(), ids=TRIPS)


def windows(device):
    base = torch.arange(12.0, device=device).reshape(3, 4) + 1
    waves = torch.tensor([1 + 2j, 3 - 1j]).to(device)
    return [base[1], base, base.T, base[:, ::2], base[0, 0], base[:0], waves.conj(), waves]


@each_trip
def test_views_keep_layout_and_sharing(trip):
    originals = windows(DEVICE)
    copies, expected = trip(originals), windows("cpu")
    assert all(isinstance(t, LazyTPUTensor) for t in copies)
    assert [(t.stride(), t.storage_offset()) for t in copies] == [
        (t.stride(), t.storage_offset()) for t in expected
    ]
    for tensors in (copies, expected):
        tensors[0].mul_(10)
        tensors[-1].add_(1j)
    assert_same(copies, expected)
    assert_same(originals, windows("cpu"))


@each_trip
def test_every_dtype_survives(trip):
    tensors = [torch.arange(6).reshape(2, 3).to(getattr(torch, name)) for name in DTYPES.split()]
    tensors.append(torch.empty(0, 3))
    for got, want in zip(trip([t.to(DEVICE) for t in tensors]), tensors, strict=True):
        assert (got.dtype, got.device.type, got.tolist()) == (want.dtype, DEVICE, want.tolist())


@each_trip
def test_parameters_ties_and_attributes_survive(trip):
    weight, plain = nn.Parameter(torch.ones(2, device=DEVICE)), torch.ones(2, device=DEVICE)
    plain.note = "kept"
    first, second, frozen, noted = trip([weight, weight, nn.Parameter(plain, False), plain])
    assert first is second and isinstance(first, nn.Parameter) and first.requires_grad
    assert isinstance(frozen, nn.Parameter) and not frozen.requires_grad
    assert noted.note == "kept" and not isinstance(noted, nn.Parameter)
    (first * noted * 3).sum().backward()
    assert first.grad.tolist() == [3, 3] and weight.grad is None


def test_file_opens_without_lazytpu(tmp_path):
    weight = nn.Parameter(torch.ones(2, device=DEVICE) * 2)
    weight.note = "kept"
    tensors = windows(DEVICE)
    torch.save([weight, tensors, tensors[1].untyped_storage()[4]], tmp_path / "f.pt")
    code = """
        import sys, torch
        weight, (row, base, *_), _ = torch.load(sys.argv[1], weights_only=True)
        row.zero_()
        print(type(weight).__name__, weight.note, base.sum().item(), "lazytpu" in sys.modules)
    """
    assert output_of(code, tmp_path / "f.pt").split() == ["Parameter", "kept", "52.0", "False"]


def test_second_save_sees_a_later_write():
    x = torch.zeros(2, device=DEVICE)
    first = reload(x)
    x += 1
    assert (first.tolist(), reload(x).tolist()) == ([0, 0], [1, 1])


def test_loaded_tensor_needs_no_program(tmp_path):
    torch.save(torch.ones(3, 2).T, tmp_path / "f.pt")
    loaded = torch.load(tmp_path / "f.pt", map_location=DEVICE, mmap=True)
    assert loaded._ref[0].layout is loaded._ref[1]
    assert loaded.tolist() == [[1] * 3] * 2 and lazytpu.metrics().executions == 0
    with pytest.raises(RuntimeError, match="invalid device"):
        torch.load(tmp_path / "f.pt", map_location="lazytpu:1")


def test_deepcopy_keeps_grad_and_refuses_non_leaves():
    x = torch.ones(2, device=DEVICE, requires_grad=True)
    (x * 2).sum().backward()
    assert copy.deepcopy(x).grad.tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="graph leaves"):
        copy.deepcopy(x * 2)


def test_shallow_copy_shares_memory():
    x = torch.zeros(2, device=DEVICE)
    copy.copy(x).add_(1)
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize("map_location", [None, DEVICE])
def test_optimizer_resumes_exactly(map_location):
    def build():
        model = nn.Linear(3, 2).to(DEVICE)
        return model, torch.optim.AdamW(model.parameters(), lr=0.1)

    def train(model, optimizer):
        for _ in range(2):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
            lazytpu.mark_step()
        return model.state_dict()

    x, original, resumed = torch.randn(4, 3).to(DEVICE), build(), build()
    train(*original)
    saved = reload([part.state_dict() for part in original], map_location=map_location)
    for part, state in zip(resumed, saved, strict=True):
        part.load_state_dict(state)
    assert_same(train(*resumed), train(*original), rtol=0, atol=0)


def test_safetensors_sees_ties(tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].weight = model[0].weight
        return model.to(DEVICE)

    model, other, path = tied(), tied(), tmp_path / "m.safetensors"
    with pytest.raises(RuntimeError, match="share memory"):
        safetensors.torch.save_file(model.state_dict(), path)
    safetensors.torch.save_model(model, path)
    loaded = safetensors.torch.load_file(path, device=DEVICE)
    assert [type(tensor) for tensor in loaded.values()] == [LazyTPUTensor] * 3
    safetensors.torch.load_model(other, path)
    assert_same(other.state_dict(), model.state_dict())


def test_safe_open_takes_the_device(tmp_path):
    safetensors.torch.save_file({"x": torch.arange(4.0)}, path := tmp_path / "x.safetensors")
    with safetensors.safe_open(path, "pt", device=DEVICE) as file:
        part = file.get_slice("x")
        read = [file.get_tensor("x"), part[1:3]]
        assert {x.device.type for x in read} == {DEVICE} and part.get_shape() == [4]
        assert [x.tolist() for x in read] == [[0, 1, 2, 3], [1, 2]]
    assert isinstance(safetensors.safe_open(path, "pt"), safetensors.safe_open)


def test_pickles_that_name_lazytpus_own_functions_still_open():
    """Earlier releases pickled generators and storages by these names."""

    def load(module, name):
        return pickle.loads(f"clazytpu.device.{module}\n{name}\n.".encode())

    assert type(load("randomness", "Generator")(torch.device("cpu"))) is torch._C.Generator
    assert load("randomness", "DeviceGenerator")().device.type == DEVICE
    storage = load("storages", "from_host")(torch.tensor([1, 2], dtype=torch.uint8))
    assert load("saving", "_typed")(storage, torch.uint8)._untyped_storage.tolist() == [1, 2]
