"""Programs with Python loops or many layers, as people write them. None places an inner barrier.

Each is `program(device)`, a generator that yields a name and a tensor after each part to be timed.
Those that import diffusers or torchvision need an environment that has them.
"""

import random

import torch
import torch.nn.functional as F
from torch import nn


def _learner(model, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 1e-3)

    def learn(loss):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return learn


def llama(layers, width=64):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
    )
    return transformers.LlamaForCausalLM(config)


def diffusers_pipeline(device):
    import diffusers

    unet = diffusers.UNet2DModel(
        sample_size=16,
        layers_per_block=1,
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()).to(device)
    pipeline.set_progress_bar_config(disable=True)
    for steps in (10, 14, 12, 20):
        generator = torch.Generator().manual_seed(0)
        images = pipeline(generator=generator, num_inference_steps=steps, output_type="np").images
        yield f"{steps} steps", torch.from_numpy(images)


def diffusers_latent_pipeline(device):
    """Its scheduler keeps the time steps on the device."""
    import diffusers

    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        layers_per_block=1,
        block_out_channels=(32, 64),
        cross_attention_dim=32,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    )
    scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1)
    vae = diffusers.AutoencoderKL(block_out_channels=(32,))
    pipeline = diffusers.StableDiffusionPipeline(
        vae, None, None, unet, scheduler, None, None, None, False
    )
    pipeline.to(device).set_progress_bar_config(disable=True)
    prompt = torch.randn(1, 7, 32).to(device)
    for steps in (10, 14, 12, 20):
        images = pipeline(
            prompt_embeds=prompt,
            negative_prompt_embeds=-prompt,
            num_inference_steps=steps,
            generator=torch.Generator().manual_seed(0),
            height=8,
            width=8,
            output_type="pt",
        ).images
        yield f"{steps} steps", images


def ppo_advantages(device):
    """Generalized advantage estimation, row by row."""
    for rows in (64, 128):
        rewards, values, dones = (torch.rand(rows + 1, 4).to(device) for _ in range(3))
        advantages, last = torch.zeros_like(rewards), 0
        for t in reversed(range(rows)):
            going = 1.0 - dones[t + 1].round()
            delta = rewards[t] + 0.99 * values[t + 1] * going - values[t]
            advantages[t] = last = delta + 0.99 * 0.95 * going * last
        yield f"{rows} rows", advantages + values


@torch.no_grad()
def static_cache_decoder(device):
    """In the manner of gpt-fast: the position is a tensor, and tokens are read at the end."""
    import transformers

    model = llama(2).to(device)
    for count in (20, 21):
        cache = transformers.StaticCache(model.config, max_cache_len=32)
        tokens, at = [torch.tensor([[1]]).to(device)], torch.tensor([0]).to(device)
        places = torch.arange(32).to(device)
        for _ in range(count):
            mask = (places <= at)[None, None, None]
            logits = model(tokens[-1], mask, at[None], cache).logits
            tokens.append(logits.argmax(-1))
            at += 1
        yield f"{count} tokens", torch.cat(tokens, 1)


def reinforce(device):
    policy = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2)).to(device)
    learn, lengths = _learner(policy), random.Random(0).sample(range(8, 100), 20)
    for half in (lengths[:10], lengths[10:]):
        for length in half:
            scores = []
            for _ in range(length):
                chances = torch.distributions.Categorical(
                    logits=policy(torch.randn(1, 4).to(device))
                )
                scores.append(chances.log_prob(action := chances.probs.argmax(1)))
                action.item()
            returns = torch.linspace(1, -1, length).to(device)
            loss = learn(torch.cat([-x * r for x, r in zip(scores, returns, strict=True)]).sum())
            loss.item()
        yield "10 episodes", loss


def adaptive_ode(device):
    """Heun's method with a step size that follows the error, and a backward pass through it."""
    field = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2)).to(device)
    learn = _learner(field)
    for first in (0, 10):
        for horizon in range(first, first + 10):
            y, t, dt = torch.ones(8, 2).to(device), 0.0, 0.1
            while t < 1 + horizon / 2:
                slope = field(y)
                change = (field(y + dt * slope) - slope) * (dt / 2)
                if (error := change.abs().max().item()) < 2e-3:
                    y, t = y + dt * slope + change, t + dt
                dt = dt / 2 if error >= 2e-3 else min(2 * dt, 0.2) if error < 4e-4 else dt
            loss = learn(y.square().mean())
            loss.item()
        yield "10 solves", loss


def augmentations(device):
    from torchvision.transforms import v2

    augment = v2.Compose(
        [
            v2.RandomResizedCrop(32),
            v2.RandomHorizontalFlip(),
            v2.ColorJitter(0.4, 0.4, 0.4, 0.1),
            v2.RandomGrayscale(0.2),
            v2.Normalize([0.5] * 3, [0.25] * 3),
        ]
    )
    images = torch.rand(8, 3, 48, 48).to(device)
    for _ in range(3):
        for _ in range(20):
            (mean := augment(images).mean()).item()
        yield "20 batches", mean


def faster_rcnn(device):
    from torchvision.models import detection
    from torchvision.ops import MultiScaleRoIAlign

    backbone = nn.Sequential(nn.Conv2d(3, 16, 3, 4, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, 2, 1))
    backbone.out_channels = 16
    model = detection.FasterRCNN(
        backbone,
        num_classes=3,
        min_size=64,
        max_size=64,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((16, 32),), ((0.5, 1.0, 2.0),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 3, 2),
    ).to(device)
    learn = _learner(model, torch.optim.SGD(model.parameters(), 1e-3, 0.9))

    def target():
        corners = torch.rand(count := random.randint(1, 5), 2) * 30
        boxes = torch.cat([corners, corners + 8 + torch.rand(count, 2) * 24], 1)
        return {"boxes": boxes.to(device), "labels": torch.randint(1, 3, (count,)).to(device)}

    for name in ("steps 1 to 12", "steps 13 to 24"):
        for _ in range(12):
            images = [torch.rand(3, 64, 64).to(device) for _ in range(2)]
            loss = learn(sum(model(images, [target(), target()]).values()))
            loss.item()
        yield name, loss.isfinite()  # its samplers draw on the device


def mamba_layer(device):
    import transformers

    config = transformers.MambaConfig(vocab_size=256, hidden_size=32, num_hidden_layers=1)
    model, tokens = transformers.MambaForCausalLM(config).to(device), torch.randint(256, (2, 64))
    yield "64 tokens", _learner(model)(model(x := tokens.to(device), labels=x).loss)


def chunked_cross_entropy(device):
    x, weight = (torch.randn(n, 32).to(device).requires_grad_() for n in (1024, 500))
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=4, chunking_method=None)
    F.linear_cross_entropy(
        x, weight, torch.randint(500, (1024,)).to(device), options=options
    ).backward()
    yield "256 chunks", weight.grad


def efficientnet(device):
    from torchvision.models import efficientnet_b0

    model = efficientnet_b0(num_classes=10, dropout=0.0, stochastic_depth_prob=0.0).to(device)
    images, labels = torch.randn(4, 3, 64, 64).to(device), torch.randint(10, (4,)).to(device)
    learn = _learner(model, torch.optim.SGD(model.parameters(), 1e-4, 0.9))
    for step in (1, 2):
        yield f"step {step}", learn(F.cross_entropy(model(images), labels))


def initialized_on_the_device(device):
    """In the manner of nanochat and torchtitan: the first step also has the weights' set-up."""
    model = llama(12).to(device)
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(0.5)
    learn = _learner(model, torch.optim.SGD(model.parameters(), 1e-3, 0.9))
    for step in (1, 2, 3):
        tokens = torch.randint(256, (2, 32)).to(device)
        yield f"step {step}", learn(model(tokens, labels=tokens).loss)


PROGRAMS = [
    diffusers_pipeline,
    diffusers_latent_pipeline,
    ppo_advantages,
    static_cache_decoder,
    reinforce,
    adaptive_ode,
    augmentations,
    faster_rcnn,
    mamba_layer,
    chunked_cross_entropy,
    efficientnet,
    initialized_on_the_device,
]
