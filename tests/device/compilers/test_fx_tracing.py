"""PyTorch's tracers and dispatch modes see a device tensor's ops as they see the CPU's."""

import io

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.export.passes import move_to_device_pass
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from tests.support import DEVICE, assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


class Model(nn.Module):
    """It has parameters, a buffer, a tensor that it closes over and some that it makes."""

    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(4, 4)
        self.register_buffer("shift", torch.randn(4))
        self.to(device)
        scale = torch.randn(4).to(device)
        self.scaled = lambda x: x * scale.exp()

    def forward(self, x):
        made = torch.arange(4, device=x.device) + torch.tensor([1.0, 2, 3, 4], device=x.device)
        y = self.scaled(self.linear(x) + self.shift + made).tanh().clone()
        y[:, 0] += x[:, 1]
        heads = y.view(1, 1, -1, 4)
        return nn.functional.scaled_dot_product_attention(heads, heads, heads).view(-1, 4) * x


def by_make_fx(**options):
    return lambda model, x: make_fx(model, _allow_non_fake_inputs=True, **options)(x)


def through_a_file(model, x):
    """Device tensors are saved as CPU ones."""
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (x,)), file)
    return move_to_device_pass(torch.export.load(io.BytesIO(file.getvalue())), x.device).module()


TRACERS = {
    "make_fx": by_make_fx(),
    "make_fx, fake": by_make_fx(tracing_mode="fake"),
    "make_fx, symbolic": by_make_fx(tracing_mode="symbolic"),
    "make_fx, before dispatch": by_make_fx(pre_dispatch=True),
    "make_fx, functionalized": lambda model, x: make_fx(torch.func.functionalize(model))(x),
    "linearize": lambda model, x: torch.func.linearize(lambda u: model.linear(u).sin(), x)[1],
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "export, strict": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "export, decomposed": lambda m, x: torch.export.export(m, (x,)).run_decompositions().module(),
    "export, saved": through_a_file,
    "jit.trace": torch.jit.trace,
}


@pytest.mark.parametrize("name", TRACERS)
def test_traced_function_follows_its_input(name):
    def run(device):
        example, other = torch.linspace(-1, 1, 24).view(2, 3, 4).to(device)
        return TRACERS[name](Model(device), example.clone())(other.clone())

    assert_same(run(DEVICE), run("cpu"))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_jit_trace_follows_copies_across_devices():
    def program(x):
        host = torch.zeros(4).copy_(x * 2)
        return torch.zeros_like(x).copy_(host + 1) + x.cpu().to(x.device)

    traced = torch.jit.trace(program, torch.ones(4).to(DEVICE))
    assert_same(traced(torch.arange(4.0).to(DEVICE)), program(torch.arange(4.0)))


def test_fake_mode_takes_real_parameters():
    model = Model(DEVICE)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        result = model(torch.ones(3, 4, device=DEVICE))
    assert mode.is_our_fake(result) and result.shape == (3, 4) and result.device.type == DEVICE


def test_flops_are_the_cpus():
    def count(device):
        layer, x = Model(device).linear, torch.ones(3, 4, device=device)
        with FlopCounterMode(display=False) as counter:
            layer(x).sum().backward()
        return counter.get_total_flops()

    assert count(DEVICE) == count("cpu") > 0


def test_a_mode_that_leaves_subclasses_alone_sees_no_stand_ins():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if any(kind is not torch.Tensor for kind in types):
                return NotImplemented
            seen.append(func)
            return func(*args, **kwargs or {})

    seen, x = [], torch.ones(3, 7, 2).to(DEVICE)
    with Watch():
        result = x.asinh().transpose(0, 2)
    assert seen == []
    assert_same(result, torch.ones(2, 7, 3).asinh())
