import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn

import lazytpu
from lazytpu.device.api import torch_module
from lazytpu.device.autocast import foreign, op_lists
from lazytpu.errors import LazyTPUWarning
from tests.support import DEVICE, assert_same

HALVES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("half", HALVES)
def test_result_dtypes_follow_cuda(half, mode):
    x = torch.rand(4, 4).to(DEVICE)
    low, image, labels = x.to(half), x[None, None], torch.arange(4, device=DEVICE)
    with mode(), torch.autocast(DEVICE, half):
        lowered = [x @ x, F.linear(low, x, x[0]), torch.einsum("ij,jk", x, low), low[0].dot(low[1])]
        lowered += [F.conv2d(low[None, None], image[..., :3, :3], padding="same"), low.relu()]
        lowered += [F.scaled_dot_product_attention(image, image, image), low.sum(dtype=half)]
        lowered += [low.softmax(0, half), low.clone().exp_()]
        widened = [low.exp(), low**2, low.softmax(0), low.sum(), low.norm(), x + low, x.relu()]
        widened += [F.layer_norm(low, (4,), x[0]), F.cross_entropy(low, labels)]
        widened += [F.mse_loss(low, low), low[0].dot(x[0]), torch.mm(x, x, out=x.clone())]
        others = [x.double() @ x.double(), labels.sum(), x.cpu() @ x.cpu()]
        with torch.autocast(DEVICE, enabled=False):
            widened.append(x @ x)
    assert [t.dtype for t in lowered] == [half] * len(lowered)
    assert [t.dtype for t in widened] == [torch.float32] * len(widened)
    assert [t.dtype for t in others] == [torch.float64, torch.int64, torch.float32]


def test_lists_cover_what_cuda_autocasts():
    ours = {func.name() for func in op_lists._kernels()}
    cudas = set(torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"))
    only_on_cuda = ("cudnn", "miopen", "flash_attention")
    missing = [name for name in cudas - ours if not any(word in name for word in only_on_cuda)]
    assert cudas and [name for name in missing if name.startswith("aten::")] == []


def test_default_is_bfloat16_and_gradients_stay_float32():
    host = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3))
    model, x = copy.deepcopy(host).to(DEVICE), torch.randn(5, 8)
    results = []
    for module, device in ((model, DEVICE), (host, "cpu")):
        with torch.autocast(device):
            out = module(x.to(device))
        out.float().square().sum().backward()
        results.append([out, [p.grad for p in module.parameters()]])
    assert results[0][0].dtype == torch.bfloat16
    assert_same(*results, rtol=2e-2, atol=2e-2)


def test_grad_scaler_skips_overflows_and_grows_like_cpu():
    def run(device):
        weight = nn.Parameter(torch.ones(3, device=device))
        optimizer = torch.optim.SGD([weight], lr=0.1)
        scaler, history = torch.amp.GradScaler(device, 8.0, growth_interval=2), []
        for factor in (1.0, torch.inf, 1.0, 1.0, torch.nan, 1.0):
            optimizer.zero_grad()
            scaler.scale((weight * factor).square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            history.append((scaler.get_scale(), weight.detach().clone()))
        return history

    assert_same(run(DEVICE), run("cpu"))
    assert lazytpu.metrics().fallbacks == {}


@pytest.fixture
def warned(monkeypatch):
    """Gives lazytpu's warnings so far, in a process that has used the device and had none."""
    torch_module.init()
    monkeypatch.setattr(foreign, "_warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [each for each in caught if each.category is LazyTPUWarning]


@pytest.mark.parametrize(
    "leftover, name",
    [
        (lambda: torch.autocast("xla", torch.bfloat16), "xla"),
        (lambda: torch.autocast(device_type="cuda"), "cuda"),
        (lambda: torch.cuda.amp.autocast(), "cuda"),
    ],
)
def test_autocast_for_another_accelerator_warns_once(leftover, name, warned):
    x = torch.ones(2, 2, device=DEVICE)
    for _ in range(2):
        with leftover():
            assert (x @ x).dtype == torch.float32
    (warning,) = warned()
    assert warning.filename == __file__
    assert f'autocast("{name}")' in str(warning.message)
    assert 'autocast("lazytpu")' in str(warning.message)


def test_a_decorator_warns_only_once_the_device_is_chosen(warned, monkeypatch):
    with monkeypatch.context() as before:
        before.setattr(torch_module, "_initialized", False)
        square = torch.autocast("cuda")(lambda x: x @ x)
        square(torch.ones(2, 2))
    assert not warned()
    square(torch.ones(2, 2, device=DEVICE))
    assert len(warned()) == 1


def test_other_uses_of_autocast_do_not_warn(warned):
    x = torch.ones(2, 2, device=DEVICE, requires_grad=True)
    with torch.autocast("cuda", enabled=False), torch.autocast("xla", None, False):
        x @ x
    with torch.cuda.amp.autocast(False), torch.autocast("cpu"):
        x.cpu() @ x.cpu()
    with torch.autocast(DEVICE), torch.autocast("xla"):
        y = torch.utils.checkpoint.checkpoint(torch.mm, x, x, use_reentrant=True)
    y.sum().backward()
    assert y.dtype == torch.bfloat16 and not warned()


def test_scripted_and_compiled_code_can_still_use_autocast(warned):
    def square(x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return torch.mm(x, x)

    decorated = torch.autocast("cpu")(lambda x: x @ x)
    functions = [torch.compile(f, backend="eager", fullgraph=True) for f in (square, decorated)]
    for function in (*functions, torch.jit.script(square)):
        assert function(torch.ones(2, 2)).dtype == torch.bfloat16
    assert not warned()
