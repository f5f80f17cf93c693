"""How long a checkpoint holds training up, when it is written at once and in the background.

python -m benchmarks.checkpoints [ROUNDS [FOLDER]]

The time is that of the call and the next step, less a step's own. The first background save of a
process takes longest, since its memory is new, and is shown apart. With JAX_NUM_CPU_DEVICES=4
the model is fully sharded.
"""

import statistics
import sys
import tempfile
import time
import warnings

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import lazytpu
from lazytpu.parallel import fully_shard, save_checkpoint
from lazytpu.runtime import client

LAYERS, WIDTH = 8, 2048
TARGET = 0.2


def plain(state):
    return {key: value.state_dict() for key, value in state.items()}


#: The blocking call and the one that returns a future.
PAIRS = {
    "save_checkpoint": (save_checkpoint, lambda *args: save_checkpoint(*args, wait=False)),
    "torch.distributed.checkpoint": (
        lambda state, path: dcp.save(plain(state), checkpoint_id=path) and None,
        lambda state, path: dcp.async_save(plain(state), checkpoint_id=path),
    ),
}


def seconds_of(action):
    start = time.perf_counter()
    result = action()
    return time.perf_counter() - start, result


def run(rounds, folder):
    with torch.device("lazytpu"):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
        x = torch.randn(8, WIDTH)
    if client.get().backend.device_count() > 1:
        fully_shard(model, lazytpu.Mesh({"data": -1}))
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    def step():
        model(x).square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        lazytpu.mark_step(wait=True)

    calls = {save: [] for pair in PAIRS.values() for save in pair}

    def held_up_by(save):
        with tempfile.TemporaryDirectory(dir=folder) as path:
            alone, _ = seconds_of(step)
            call, future = seconds_of(lambda: save(state, path))
            beside, _ = seconds_of(step)
            if future:
                future.result()
        calls[save].append(call)
        return call + beside - alone

    step(), step()
    print(f"{12 * sum(p.numel() for p in model.parameters()) / 2**20:,.0f} MiB of state")
    ratios = []
    for name, pair in PAIRS.items():
        times = [*zip(*([*map(held_up_by, pair)] for _ in range(rounds)), strict=True)]
        if not ratios:
            print(f"the first background save: {times[1][0]:.3f} s")
        blocking, background = map(statistics.median, times)
        ratios.append(background / blocking)
        print(f"{name}: {blocking:.3f} s blocking, {background:.3f} s not, {ratios[-1]:.2f}")
        whole, short = (statistics.median(calls[save]) for save in pair)
        print(f"  the call alone: {whole:.3f} s blocking, {short:.3f} s not, {short / whole:.2f}")
    return ratios


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    rounds, folder = int(sys.argv[1]) if sys.argv[1:] else 7, sys.argv[2] if sys.argv[2:] else None
    sys.exit(max(run(rounds, folder)) > TARGET)
