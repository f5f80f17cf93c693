import copy

import pytest
import torch
from torch.ao import quantization

import lazytpu
from tests.support import DEVICE, assert_matches_cpu, assert_same

pytestmark = [
    pytest.mark.usefixtures("tpu_lint"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_scales_that_are_numbers_tensors_or_learned(dtype, poisoning):
    def run(x, scales, zero_points):
        fixed, whole = scales.detach(), zero_points.detach().int()
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.25, 3, 0, 15),
            torch.fake_quantize_per_tensor_affine(x, fixed[0], whole[0], -8, 7),
            torch.fake_quantize_per_channel_affine(x, fixed, whole, 1, -8, 7),
            torch.fake_quantize_per_channel_affine(x, fixed, zero_points.detach(), 1, -8, 7),
            torch._fake_quantize_learnable_per_tensor_affine(
                x.float(), scales[:1], zero_points[:1], -8, 7, 0.5
            ),
        )

    x = torch.randn(7, 3, 5, dtype=dtype) * 2
    x[0, 0] = torch.tensor([0.125, 0.375, -0.125, 100, -100])
    args = x, torch.tensor([0.25, 0.1, 0.3]), torch.tensor([-2.7, 0.5, 3.2])
    assert_matches_cpu(run, *(each.requires_grad_() for each in args))


@pytest.mark.parametrize(
    "make",
    [
        quantization.default_fused_act_fake_quant,
        quantization.default_fused_wt_fake_quant,
        quantization.default_fused_per_channel_wt_fake_quant,
    ],
)
def test_fused_observers_follow_the_cpu(make):
    def run(module, device):
        found = []
        for i, x in enumerate(batches):
            module.enable_observer(i != 3)
            module.enable_fake_quant(i != 2)
            x = x.detach().to(device).requires_grad_()
            (y := module(x)).sum().backward()
            found.append([y, x.grad, copy.deepcopy(module.state_dict())])
        return found

    batches, module = [torch.randn(4, 3, 5) * (i + 1) for i in range(5)], make()
    assert_same(run(copy.deepcopy(module).to(DEVICE), DEVICE), run(module, "cpu"))
    assert not lazytpu.metrics().fallbacks


@pytest.mark.parametrize("symmetric", [False, True])
def test_zero_points_of_awkward_ranges(symmetric, poisoning):
    def run(x):
        on, state = torch.ones(1, device=x.device).long(), x.new_empty(4, 0).unbind()
        state = *(each.clone() for each in state[:3]), state[3].int()
        args = 0.01, 0, 255, 0, True, symmetric
        torch.fused_moving_avg_obs_fake_quant(x, on, on, *state, *args)
        return state

    ends = torch.cat([torch.arange(1, 200) / 10, torch.tensor([0, 1e-6, 1e-3])])[:, None]
    ranges = [ends * torch.tensor(pair) for pair in ([-1, 1], [0, 1], [-1, -0.5], [-1, 3])]
    assert_matches_cpu(run, torch.cat(ranges))


def test_a_new_scale_needs_no_compile_and_bad_arguments_are_refused():
    x, scales = torch.randn(2, 3).to(DEVICE), torch.ones(3).to(DEVICE)
    for i in range(4):
        torch.fake_quantize_per_tensor_affine(x, 0.1 + i / 10, 2 + i, 0, 255).cpu()
    assert lazytpu.metrics().compiles <= 1
    with pytest.raises(RuntimeError, match="must be between"):
        torch.fake_quantize_per_tensor_affine(x, 0.1, 300, 0, 255)
    with pytest.raises(RuntimeError, match="not consistent"):
        torch.fake_quantize_per_channel_affine(x, scales, scales.int(), 0, 0, 255)
    with pytest.raises(RuntimeError, match="must be between"):
        torch.fake_quantize_per_channel_affine(x, scales, scales.int(), 1, 2, 255).cpu()
