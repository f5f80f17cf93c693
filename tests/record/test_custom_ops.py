"""`torch.library` ops run through the CPU fallback with no set-up."""

import pytest
import torch

import lazytpu
from tests.support import DEVICE, assert_same

pytestmark = pytest.mark.filterwarnings("ignore::lazytpu.errors.FallbackWarning")


@torch.library.custom_op("lazytpu_tests::softsign", mutates_args=())
def softsign(x: torch.Tensor) -> torch.Tensor:
    values = x.numpy()
    return torch.from_numpy(values / (1 + abs(values)))


softsign.register_autograd(
    lambda ctx, grad: grad / (1 + ctx.saved_tensors[0].abs()) ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("lazytpu_tests::accumulate", mutates_args=("totals",), device_types="cpu")
def accumulate(totals: list[torch.Tensor], x: torch.Tensor, scale: float) -> None:
    for total in totals:
        total.add_(x, alpha=scale)


@torch.library.custom_op("lazytpu_tests::sum_runs", mutates_args=())
def sum_runs(x: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, int]:
    return torch.stack([run.sum() for run in x.split(lengths.tolist())]), len(lengths)


library = torch.library.Library("lazytpu_tests", "FRAGMENT")
library.define("last_row(Tensor(a) x) -> Tensor(a)")
library.impl("last_row", lambda x: x[-1], "CompositeExplicitAutograd")


def test_functional_op_with_autograd():
    def run(device):
        x = torch.linspace(-2, 2, 5).to(device).requires_grad_()
        y = softsign(x * 2)
        assert y.device.type == device
        return y, torch.autograd.grad(y.sum(), x)

    assert_same(run(DEVICE), run("cpu"))
    assert lazytpu.metrics().fallbacks == {"lazytpu_tests.softsign.default": 1}


def test_mutating_op_writes_through_views():
    def run(device):
        table = torch.arange(12.0, device=device).view(3, 4)
        accumulate([table[:, 1], table[0, :3]], torch.ones(3, device=device), 0.5)
        return table + 1, table._version > 0

    assert_same(run(DEVICE), run("cpu"))


def test_an_argument_may_stay_on_the_host():
    x, lengths = torch.arange(5.0), torch.tensor([2, 3])
    assert_same(sum_runs(x.to(DEVICE), lengths), sum_runs(x, lengths))


def test_a_kernel_for_the_device_takes_the_place_of_the_fallback():
    @torch.library.custom_op("lazytpu_tests::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy() * 2)

    double.register_kernel(DEVICE)(lambda x: x * 2)
    assert double(torch.ones(2, device=DEVICE)).tolist() == [2, 2]
    assert lazytpu.metrics().fallbacks == {}


def test_a_view_stays_a_view():
    x = torch.zeros(2, 3, device=DEVICE)
    torch.ops.lazytpu_tests.last_row(x).fill_(7)
    assert x.tolist() == [[0, 0, 0], [7, 7, 7]]


def test_an_error_in_the_kernel_leaves_the_arguments_as_they_were():
    good, bad = torch.ones(3, device=DEVICE), torch.ones(2, device=DEVICE)
    with pytest.raises(RuntimeError, match="must match the size"):
        accumulate([good, bad], good, 1.0)
    assert good.tolist() == [1, 1, 1]
