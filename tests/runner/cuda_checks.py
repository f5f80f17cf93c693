"""What a script finds under `python -m lazytpu run`. One process makes all the checks."""

import contextlib
import io
import os
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import lazytpu
from lazytpu.errors import LazyTPUError
from tests.device import test_factories
from tests.distributed.jobs import report


def is_ours(*tensors):
    return all(isinstance(x, lazytpu.LazyTPUTensor) for x in tensors)


def in_library(expression, name, **names):
    code = compile(expression, f"{Path(torch.__file__).parent.parent}/{name}/module.py", "eval")
    return eval(code, {"__name__": f"{name}.module", "torch": torch, **names})


def every_way_to_name_a_gpu():
    x = torch.arange(2.0)
    for gpu in ("cuda", "cuda:3", torch.device("cuda"), torch.device("cuda", 1), 1):
        made = [torch.zeros(2, device=gpu), torch.tensor([1], device=gpu), x.cuda(gpu), x.to(gpu)]
        made += [torch.as_tensor(x, device=gpu), torch.ones_like(x, device=gpu), x.to(device=gpu)]
        made += [x.new_ones(2, device=gpu), torch.signal.windows.hann(2, device=gpu)]
        made += [nn.Linear(1, 1, device=gpu).bias, nn.Linear(1, 1).to(gpu, torch.half).bias]
        made += [torch.randn(2, device=gpu, generator=torch.Generator(gpu))]
        assert is_ours(*made) and made[0].to(gpu) is made[0].cuda() is made[0]
    with torch.device("cuda"):
        assert is_ours(torch.ones(1))
    longs = torch.cuda.LongTensor([1, 2])
    assert isinstance(longs, torch.cuda.LongTensor) and longs.type() == "torch.cuda.LongTensor"
    assert not isinstance(x, torch.cuda.FloatTensor) and torch.cuda.FloatTensor(2, 3).shape == (
        2,
        3,
    )
    assert is_ours(x.type(longs.type()), torch.cuda.FloatTensor(np.ones(2)), x.type_as(longs))
    torch.set_default_tensor_type(torch.cuda.FloatTensor)
    default = torch.ones(1)
    torch.set_default_device(None)
    assert is_ours(default) and not is_ours(torch.ones(1), x.to("cpu"))


def every_factory_takes_a_gpu():
    for name in test_factories.FUNCTIONS:
        test_factories.check_function(name, "cuda")
    test_factories.check_methods("cuda")
    x = torch.ones(1).cuda()
    assert is_ours(torch.ops.aten.zeros([2], device=x.device))


class Shifts(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def forward(self, x, device: torch.device, word: str):
        made = torch.ones(2, device="cuda") + torch.ones(2).to(self.device)
        return x.to(device) + made + torch.zeros_like(x, device=device), x.device == device, word


def torchscript_takes_a_gpu():
    @torch.jit.script
    def count(devices: list[torch.device]):
        return torch.tensor([len(devices)], device=devices[0])

    x = torch.ones(2).cuda()
    module = torch.jit.script(Shifts(x.device))
    for y, *rest in (module(x, x.device, "cuda"), module(x, word="cuda", device="cuda")):
        assert is_ours(y) and y.tolist() == [3, 3] and rest == [True, "cuda"]
    assert is_ours(count([x.device]))


def data_parallel_moves_the_module_and_its_inputs():
    layer, x = nn.Linear(2, 2), torch.ones(3, 2)
    expected = layer(x)
    found = [nn.DataParallel(layer, [0])(input=x), nn.parallel.data_parallel(layer, x, range(4))]
    assert is_ours(*found) and all(torch.allclose(y.cpu(), expected) for y in found)


def compiled_code_names_a_gpu():
    def shifted(x):
        moved = x + torch.ones(2, device="cuda") + torch.arange(2, device=x.device)
        return moved.to("cuda") if torch.cuda.is_available() else None

    assert torch.compile(shifted, fullgraph=True)(torch.ones(2).cuda()).tolist() == [2, 3]


def only_the_script_is_told_of_a_gpu():
    x = torch.ones(1).cuda()
    assert x.is_cuda and x.device == torch.device("cuda:0") and not x.cpu().is_cuda
    with torch.cuda.device(1):
        assert (
            x.device == torch.device("cuda", torch.cuda.current_device()) == torch.device("cuda:1")
        )
    generator = torch.Generator(x.device)
    owners = generator, generator.clone_state(), x.untyped_storage(), torch.cuda.current_stream()
    with torch.device("cuda"):
        assert {torch.get_default_device(), *(owner.device for owner in owners)} == {x.device}
    assert torch.Generator().device == torch.get_default_device() == torch.device("cpu")
    assert in_library("g.device == x.device", "diffusers", g=generator, x=x)
    question = "torch.cuda.is_available(), x.is_cuda, x.device.type"
    assert in_library(question, "transformers", x=x) == (False, False, "lazytpu")
    assert in_library(question, "any_other", x=x) == (True, False, "lazytpu")


def torch_cuda_answers():
    cuda = torch.cuda
    assert cuda.is_available() and cuda.device_count() == 4 and cuda.is_bf16_supported()
    cuda.manual_seed_all(3)
    with torch.random.fork_rng(devices=[0], device_type="cuda"):
        first = torch.rand(2, device="cuda")
    assert cuda.initial_seed() == 3 and first.equal(torch.rand(2, device="cuda"))
    assert cuda.get_device_properties(0).total_memory == cuda.mem_get_info()[1] > 0
    assert cuda.get_device_name() == cuda.get_device_properties("cuda").name
    assert 0 < cuda.memory_allocated() <= cuda.max_memory_reserved() and cuda.memory_summary()

    side, start, end = cuda.Stream(), cuda.Event(enable_timing=True), cuda.Event(True)
    start.record()
    before = lazytpu.metrics().executions
    with cuda.stream(side), cuda.nvtx.range("copy"):
        x = torch.ones(2, pin_memory=True).cuda(non_blocking=True) * 2
        x.record_stream(cuda.current_stream())
    cuda.current_stream().wait_stream(side)
    end.record()
    assert lazytpu.metrics().executions == before + 1 and start.elapsed_time(end) > 0
    cuda.synchronize()
    cuda.empty_cache()

    start, end = torch.Event("cuda", enable_timing=True), torch.Event(enable_timing=True)
    start.record()
    before, x = lazytpu.metrics().executions, x * 3
    end.record(torch.accelerator.current_stream())
    torch.Stream().wait_event(end)
    assert lazytpu.metrics().executions == before + 1 and start.elapsed_time(end) > 0


def mixed_precision():
    layer, x = nn.Linear(2, 2).cuda(), torch.ones(2, 2).cuda()
    with warnings.catch_warnings(action="error"), torch.autocast("cuda"):
        assert layer(x).dtype == torch.get_autocast_dtype("cuda") == torch.float16
        assert torch.is_autocast_enabled() and torch.is_autocast_enabled("cuda")
        with torch.autocast(x.device.type, enabled=False):
            assert layer(x).dtype == torch.float32
    assert torch.get_autocast_dtype("cuda") == torch.float16
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    with torch.autocast("cuda"):
        assert layer(x).dtype == torch.bfloat16
    torch.set_autocast_dtype("cuda", torch.float16)
    with warnings.catch_warnings(action="ignore"):
        older, scaler = torch.cuda.amp.autocast(dtype=torch.bfloat16), torch.cuda.amp.GradScaler()
    with older:
        loss = layer(x).sum() * torch.inf
    optimizer, before = torch.optim.AdamW(layer.parameters(), fused=True), layer.bias.tolist()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2**15 and layer.bias.tolist() == before


def tf32_sets_the_precision():
    def precisions():
        x = torch.ones(1, 2, 2).cuda()
        results = x @ x, nn.functional.conv1d(x, x)
        return ["HIGHEST" not in lazytpu.graph(result).stablehlo() for result in results]

    assert precisions() == [False, True]
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = True, False
    assert precisions() == [True, False]
    torch.backends.cuda.matmul.allow_tf32 = False


def loading_follows_cuda():
    file, x = io.BytesIO(), torch.arange(3.0).cuda()
    torch.save([torch.ones(0), torch.ones(1), x, x[1:], torch.ones(2)], file)

    def places(**options):
        file.seek(0)
        loaded = torch.load(file, **options)
        assert loaded[3].tolist() == [1, 2]
        return [is_ours(tensor) for tensor in loaded[1:]]

    assert places() == places(map_location={"cuda:0": "cuda:1"}) == [False, True, True, False]
    assert places(map_location="cpu") == places(map_location=lambda x, _: x) == [False] * 4
    for gpu in ("cuda:1", torch.device("cuda"), lambda storage, _: storage.cuda(1)):
        assert places(map_location=gpu) == [True] * 4
    assert b"cuda" not in file.getvalue()


def subclasses_keep_working():
    lazy = nn.LazyLinear(2).cuda()
    assert is_ours(lazy(torch.ones(3).cuda())) and lazy.weight.is_cuda
    on_the_cpu = torch.ones(2).as_subclass(type("Tagged", (torch.Tensor,), {}))
    asks = torch.compile(lambda x: (x.device.type, x.is_cuda), backend="eager", fullgraph=True)
    assert asks(on_the_cpu) == ("cpu", False) and on_the_cpu.cuda().device.type == "cuda"


def what_needs_a_gpu_is_named():
    from torch.utils import cpp_extension

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "triton/runtime").mkdir(parents=True)
        Path(folder, "triton/runtime/jit.py").write_text(
            "class KernelInterface:\n    def __getitem__(self, grid): ..."
        )
        with mock.patch.object(sys, "path", [folder, *sys.path]), mock.patch.dict(sys.modules):
            from triton.runtime.jit import KernelInterface
        extension = {"name": "fast", "sources": ["fast.cu"], "build_directory": folder}
        for call, message in [
            (torch.cuda.CUDAGraph, "CUDA graphs.*lazytpu.jit"),
            (lambda: KernelInterface()[(1,)], "Triton kernel.*call_jax"),
            (lambda: cpp_extension.load(**extension), "CUDA extension 'fast'.*call_jax"),
            (torch.cuda.utilization, "sensors.*lazytpu.metrics"),
            (torch.cuda.memory_snapshot, "allocator.*memory_stats"),
            (torch.cuda.nccl.version, "NCCL.*torch.distributed"),
            (torch.cuda.current_blas_handle, "call into CUDA"),
        ]:
            with pytest.raises(LazyTPUError, match=message):
                call()


def programs_in(loop):
    lazytpu.mark_step()
    lazytpu.reset_metrics()
    with warnings.catch_warnings(action="error"):
        loop()
    return lazytpu.metrics().executions


def barriers_are_placed():
    layer, x, total = nn.Linear(2, 2).cuda(), torch.ones(2).cuda(), torch.zeros(2).cuda()
    optimizer = torch.optim.SGD(layer.parameters())

    def train(micro_batches):
        for _ in range(3):
            for _ in range(micro_batches):
                layer(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    def evaluate():
        for batch in DataLoader(torch.ones(5, 2)):
            total.add_(batch.cuda()[0])

    assert programs_in(lambda: train(1)) == 3 and programs_in(lambda: train(4)) == 3 * 4
    assert programs_in(evaluate) == 5
    with mock.patch("lazytpu.tape.tape.FIRST_REVIEW", 50):
        assert programs_in(lambda: [total.add_(x) for _ in range(200)]) >= 2


def preflight_sizes_up_the_first_steps():
    """The TPU compiler may be absent, so a stand-in notes what it is given."""
    from lazytpu.parallel import preflighting
    from lazytpu.parallel.report import CompiledStep
    from lazytpu.runner import sizing

    texts, printed, losses = [], io.StringIO(), []

    def compile_(self, code, quick):
        texts.append(code.text)
        return CompiledStep(self.topology, True, 2**20, 2**30, 1.0), ()

    facts = {"memory_bytes": lambda _: 2**30, "device_kind": lambda _: "TPU v5 lite"}
    with (
        mock.patch.multiple(preflighting.cross_compiler, **facts),
        mock.patch.object(preflighting._ForTopology, "_compile", compile_),
        contextlib.redirect_stdout(printed),
        tempfile.TemporaryDirectory() as folder,
    ):
        with sizing.first_steps("v5e:2x2"):
            layer = nn.Linear(3, 5).cuda()
            optimizer = torch.optim.AdamW(layer.parameters())
            for _ in range(100):
                (loss := layer(torch.ones(3).cuda()).sum()).backward()
                optimizer.step()
                losses.append(f"{loss:.1f}")
                torch.save(layer.state_dict(), f"{folder}/model.pt")
        assert os.listdir(folder) == []
    assert losses == ["0.0"] and all("5x3xf32" in text for text in texts) and texts
    assert "v5e:2x2" in printed.getvalue()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        report(name, globals()[name])
