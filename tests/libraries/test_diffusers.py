"""A diffusion model trains and samples as on the CPU, with no fallback."""

import copy

import diffusers
import torch
import torch.nn.functional as F

import lazytpu
from tests.support import DEVICE, assert_same


def test_a_unet_trains_and_samples(tpu_lint):
    def run(model, device):
        torch.manual_seed(0)
        images, noise = torch.randn(2, 2, 3, 8, 8).to(device)
        scheduler, times = diffusers.DDIMScheduler(), torch.tensor([30, 700]).to(device)
        loss = F.mse_loss(model(scheduler.add_noise(images, noise, times), times).sample, noise)
        loss.backward()
        torch.optim.SGD(model.parameters(), 0.01).step()
        scheduler.set_timesteps(3)
        with torch.no_grad():
            for time in scheduler.timesteps:
                lazytpu.mark_step()
                noise = scheduler.step(model(noise, time).sample, time, noise).prev_sample
        return loss, noise

    host = diffusers.UNet2DModel(
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=2,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
    )
    found = run(copy.deepcopy(host).to(DEVICE), DEVICE)
    assert_same(found, run(host, "cpu"), rtol=1e-3, atol=1e-3)
    assert not lazytpu.metrics().fallbacks
