"""The counts of steps that PyTorch's optimizers keep on the CPU, one tensor for each parameter."""

import torch

#: With a Python number, PyTorch would wrap it in a tensor anew for each count.
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


def count_step(counts: list[torch.Tensor]) -> float | None:
    """Adds one to each and gives the new count, if they are all equal."""
    if len(set(map(torch.Tensor.item, counts))) > 1:
        return None
    torch._foreach_add_(counts, _ONE, alpha=1)
    return counts[0].item()
