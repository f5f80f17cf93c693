"""No error that comes late may cost the last good checkpoint."""

import lazytpu.integrations.keras

# isort: split
import threading
from unittest import mock

import keras
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import Accelerator
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import nn, save  # bound before the device's first use

import lazytpu
from lazytpu.errors import CompileError, LazyTPUError
from tests.support import DEVICE, assert_same


def linear():
    return nn.Linear(3, 2).to(DEVICE)


def llama():
    sizes = {"vocab_size": 8, "hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(num_attention_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config).to(DEVICE)


def dense():
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, kernel_initializer="ones")])


def save_pretrained(model, folder):
    model.config.saves = getattr(model.config, "saves", 0) + 1
    model.save_pretrained(folder)


def save_with_accelerate(model, folder):
    """It first deletes the shards of the last save, which had more."""
    size = "1GB" if any(folder.iterdir()) else 24
    with mock.patch("accelerate.accelerator.logger"):
        Accelerator.save_model(AcceleratorStandIn(), model, folder, max_shard_size=size)


class AcceleratorStandIn:
    """A real one would choose a device for the whole process."""

    is_main_process = True

    def get_state_dict(self, model):
        return model.state_dict()

    def save(self, tensors, path, **_):
        safetensors.torch.save_file(tensors, path)


SAVERS = {
    "torch.save": (linear, lambda m, at: torch.save(m.state_dict(), at / "m")),
    "imported by name": (linear, lambda m, at: save(obj=m, f=str(at / "m"))),
    "old format": (linear, lambda m, at: save(m, at / "m", _use_new_zipfile_serialization=False)),
    "TorchScript": (lambda: torch.jit.script(linear()), lambda m, at: torch.jit.save(m, at / "m")),
    "safetensors": (linear, lambda m, at: safetensors.torch.save_file(m.state_dict(), at / "m")),
    "Lightning": (linear, lambda m, at: TorchCheckpointIO().save_checkpoint({"m": m}, at / "m")),
    "distributed": (linear, lambda m, at: dcp.save(m.state_dict(), checkpoint_id=at, no_dist=True)),
    "save_pretrained": (llama, save_pretrained),
    "accelerate": (linear, save_with_accelerate),
    "Keras": (dense, lambda m, at: m.save(at / "m.keras")),
    "Keras, weights": (dense, lambda m, at: m.save_weights(at / "m.weights.h5")),
    "Keras, HDF5": (dense, lambda m, at: m.save(at / "m.h5")),
}


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def bad_index():
    torch.ones(2).to(DEVICE)[torch.tensor([5]).to(DEVICE)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SAVERS)
def test_a_late_error_leaves_the_last_checkpoint(name, tmp_path):
    build, write = SAVERS[name]
    write(model := build(), tmp_path)
    before = files_in(tmp_path)
    bad_index()
    with pytest.raises(IndexError):
        write(model, tmp_path)
    assert files_in(tmp_path) == before


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_saved_torchscript_module_runs_on_the_cpu(is_traced, tmp_path):
    model, x = nn.Sequential(linear(), nn.BatchNorm1d(2)).to(DEVICE).eval(), torch.ones(1, 3)
    module = torch.jit.trace(model, x.to(DEVICE)) if is_traced else torch.jit.script(model)
    torch.jit.save(module, tmp_path / "m", {"note": "kept"})
    loaded = torch.jit.load(tmp_path / "m", _extra_files=(extras := {"note": ""}))
    assert_same(loaded(x), module(x.to(DEVICE)))
    assert extras == {"note": b"kept"}
    assert [p.requires_grad for p in loaded.parameters()] == [True] * 4


def test_a_refused_step_and_a_tensor_with_no_value_leave_it_too(tmp_path):
    torch.save("good", tmp_path / "m")
    lost = torch.ones(10**6, 10**6, device=DEVICE)
    for error in (CompileError, LazyTPUError):
        with pytest.raises(error):
            torch.save({"nested": [nn.Parameter(lost[0, :2])]}, tmp_path / "m")
        assert torch.load(tmp_path / "m") == "good"


def test_a_file_that_the_caller_has_opened_gets_the_weights_from_before_the_error(tmp_path):
    weight = torch.ones(2).to(DEVICE)
    bad_index()
    weight.add_(1)
    with pytest.raises(IndexError), (tmp_path / "m").open("wb") as file:
        torch.save(weight, file)
    assert torch.load(tmp_path / "m").tolist() == [1, 1]


def test_saving_cpu_tensors_launches_nothing_and_leaves_errors_to_the_main_thread(tmp_path):
    pending = torch.ones(2, device=DEVICE)
    torch.save(torch.ones(2), tmp_path / "m")
    bad_index()
    thread = threading.Thread(target=torch.save, args=(torch.zeros(2), tmp_path / "m"))
    thread.start()
    thread.join()
    assert lazytpu.metrics().executions == 0
    assert torch.load(tmp_path / "m").tolist() == [0, 0]
    with pytest.raises(IndexError):
        pending.cpu()
