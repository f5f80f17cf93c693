"""Loops that should compile only a constant number of times.

Every public function, `loop(device)`, sets up a loop and returns `one_step(i)`, which does the
work of iteration `i` and returns a tensor. The caller runs i = 0, 1, 2, ... up to `MAX_STEPS - 1`
at most, and calls the barrier after each. Shapes never change, only Python numbers do. Results
are the same on every device, except for the loops named in `RANDOM`.
"""

import torch
import torch.nn.functional as F
from torch import nn

MAX_STEPS = 64
RANDOM = ("dropout_training",)


def _randn(*shape, seed=0):
    """Normal CPU values that leave the global generator alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _mlp(device, *middle):
    """A reproducible classifier from 8 features to 4 classes, with extra layers in the middle."""
    model = nn.Sequential(nn.Linear(8, 16, bias=False), *middle, nn.Tanh(), nn.Linear(16, 4))
    with torch.no_grad():
        for i, param in enumerate(model.parameters()):
            param.copy_(0.3 * _randn(*param.shape, seed=1000 + i))
    return model.to(device)


def _batch(device, i, size=8):
    """Inputs and labels of batch number `i`, made on the CPU and moved."""
    x = _randn(size, 8, seed=i)
    return x.to(device), x[:, :4].argmax(1).to(device)


def _backward(model, x, y, scale=1.0):
    """Adds the gradients of the scaled loss to the model's and returns the loss."""
    loss = F.cross_entropy(model(x), y)
    (loss * scale).backward()
    return loss.detach()


def _update(model, optimizer, x, y):
    """Does one optimizer step and returns the loss."""
    optimizer.zero_grad()
    loss = _backward(model, x, y)
    optimizer.step()
    return loss


def adamw_with_cosine_and_one_cycle_schedules(device):
    """Learning rates, betas and bias corrections change at every step."""
    model, schedulers = _mlp(device), torch.optim.lr_scheduler
    body = torch.optim.AdamW(model[0].parameters(), lr=0.01)
    head = torch.optim.AdamW(model[-1].parameters(), foreach=True)
    cosine = schedulers.CosineAnnealingLR(body, T_max=MAX_STEPS)
    one_cycle = schedulers.OneCycleLR(head, max_lr=0.02, total_steps=MAX_STEPS + 1)

    def one_step(i):
        model.zero_grad()
        loss = _backward(model, *_batch(device, i))
        for stepper in (body, head, cosine, one_cycle):
            stepper.step()
        return loss

    return one_step


def sgd_momentum_with_warmup(device):
    """The learning rate is set by hand, and passes through zero, the decay and the momentum."""
    model = _mlp(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.25, weight_decay=1 / 32)

    def one_step(i):
        optimizer.param_groups[0]["lr"] = i / 128
        return _update(model, optimizer, *_batch(device, i))

    return one_step


def gradient_clipping(device):
    """Gradients are clipped, on some steps only, by limits that shrink."""
    model = _mlp(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    def one_step(i):
        optimizer.zero_grad()
        _backward(model, *_batch(device, i))
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.5 * 0.97**i)
        nn.utils.clip_grad_value_(model.parameters(), 0.5 * 0.98**i)
        optimizer.step()
        return norm

    return one_step


def kv_cache_written_at_a_moving_position(device):
    """A decoder writes one position of a fixed-size cache and masks out the later ones."""
    keys, values = (torch.zeros(1, 2, MAX_STEPS, 4).to(device) for _ in range(2))
    projection = (0.3 * _randn(8, 24)).to(device)
    tokens = _randn(MAX_STEPS, 8, seed=1).to(device)

    def one_step(i):
        q, k, v = (tokens[i] @ projection).view(3, 1, 2, 1, 4)
        keys[:, :, i : i + 1] = k
        values[:, :, i] = v[:, :, 0]
        visible = torch.arange(MAX_STEPS, device=device) <= i
        return F.scaled_dot_product_attention(q, keys, values, attn_mask=visible[None])

    return one_step


def dropout_training(device):
    """Every step draws a new dropout mask and new input noise."""
    model = _mlp(device, nn.Dropout(0.25))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def one_step(i):
        x, y = _batch(device, i)
        return _update(model, optimizer, x + 0.1 * torch.randn_like(x), y)

    return one_step


def gradient_accumulation(device):
    """Four micro-batches make one Adam step, so a few graphs take turns."""
    model = _mlp(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def one_step(i):
        loss = _backward(model, *_batch(device, i), scale=0.25)
        if i % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()
        return loss

    return one_step
