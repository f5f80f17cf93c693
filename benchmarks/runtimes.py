"""One AdamW training step on each runtime. Each function gives `(step, wait)`."""

import torch
import torch.nn.functional as F

LEARNING_RATE = 1e-3


def torch_step(model, x, y, device, barrier=lambda: None, backend=None, wrap=lambda step: step):
    model, x, y = model.to(device), x.to(device), y.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    forward = torch.compile(model, backend=backend) if backend else model

    def step():
        optimizer.zero_grad()
        loss = F.cross_entropy(forward(x), y)
        loss.backward()
        optimizer.step()
        barrier()
        return loss.detach()

    return wrap(step)


def eager(name, *workload, backend=None):
    return torch_step(*workload, "cpu", backend=backend), lambda loss: None


def inductor(name, *workload):
    return eager(name, *workload, backend="inductor")


def jax_by_hand(name, *workload):
    from benchmarks.by_hand_jax import make_step

    return make_step(name, *workload, LEARNING_RATE), lambda loss: loss.block_until_ready()


def pytorch_xla(name, *workload):
    import torch_xla

    step = torch_step(*workload, torch_xla.device(), torch_xla.sync)
    return step, lambda loss: torch_xla.sync(wait=True) or loss.item()


def lazy(name, *workload, backend=None):
    import lazytpu

    step = torch_step(*workload, "lazytpu", lazytpu.mark_step, backend)
    return step, lambda loss: lazytpu.mark_step(wait=True)


def lazy_compiled(name, *workload):
    return lazy(name, *workload, backend="lazytpu")


def lazy_replayed(name, *workload):
    import lazytpu

    step = torch_step(*workload, "lazytpu", wrap=lazytpu.jit)
    return step, lambda loss: lazytpu.mark_step(wait=True)


RUNTIMES = {
    "eager CPU": eager,
    "Inductor": inductor,
    "JAX by hand": jax_by_hand,
    "PyTorch/XLA": pytorch_xla,
    "lazytpu": lazy,
    "lazytpu, compiled": lazy_compiled,
    "lazytpu, jit": lazy_replayed,
}
