"""What PyTorch would do otherwise on the device, but for a patch."""

import operator
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lazytpu
from tests.support import DEVICE, assert_matches_cpu, assert_same


def recorded_gradient(fn):
    x = torch.ones(1, 1, 2, 2, device=DEVICE, requires_grad=True)
    return str(lazytpu.graph(*torch.autograd.grad(fn(x).square().sum(), x)))


def test_linear_is_one_op():
    text = recorded_gradient(lambda x: F.linear(x, x[0, 0]))
    assert "= linear(" in text and "= linear_backward(" in text


def test_silus_backward_is_one_op():
    def second_derivative(x):
        (slope,) = torch.autograd.grad(F.silu(x).sum(), x, create_graph=True)
        return slope

    assert "= silu_backward(" in recorded_gradient(F.silu)
    assert_matches_cpu(F.silu, torch.randn(99).bfloat16().requires_grad_())
    assert_matches_cpu(second_derivative, torch.randn(9, requires_grad=True))


def test_attention_is_one_op():
    text = recorded_gradient(lambda x: F.scaled_dot_product_attention(x, x, x))
    assert "= attention(" in text and "= attention_backward(" in text


def test_ctc_loss_takes_targets_and_lengths_from_the_cpu():
    log_probs = torch.randn(4, 1, 3).log_softmax(-1)
    rest = torch.tensor([[1, 2]]), torch.tensor([4]), torch.tensor([2])
    loss = F.ctc_loss(log_probs.to(DEVICE), *rest)
    assert lazytpu.metrics().host_reads == 0
    assert_same(loss, F.ctc_loss(log_probs, *rest))


def test_one_hot_checks_its_range_and_matmul_writes_a_batch():
    x = torch.randn(2, 2, 2)
    out = torch.matmul(x.to(DEVICE), x[0].to(DEVICE), out=torch.empty(2, 2, 2, device=DEVICE))
    assert_same(out, x @ x[0])
    with pytest.raises(RuntimeError, match="Class values"):
        F.one_hot(torch.tensor([3]).to(DEVICE), 3).cpu()


def test_optimizers_and_clipping_take_their_foreach_paths():
    model = nn.Linear(2, 2, device=DEVICE)
    model(torch.ones(2, device=DEVICE)).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    torch.optim.SGD(model.parameters()).step()
    text = str(lazytpu.graph(model.weight))
    assert "foreach_norm" in text and "foreach_add" in text


def test_kernels_keeps_pytorchs_layers():
    kernels = pytest.importorskip("kernels")
    model = nn.Linear(2, 2, device=DEVICE)
    assert kernels.kernelize(model, mode=kernels.Mode.TRAINING) is model


@pytest.mark.parametrize(
    "name",
    ["zeros", "fft.fftfreq", "Tensor.as_subclass", "Tensor.pin_memory", "UntypedStorage.copy_"],
)
def test_a_patched_function_is_pickled_by_pytorchs_name(name):
    torch.lazytpu.init()
    function = operator.attrgetter(name)(torch)
    assert b"lazytpu" not in (data := pickle.dumps(function)) and pickle.loads(data) == function
