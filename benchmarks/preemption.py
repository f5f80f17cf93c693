"""Stops training on two ranks at random moments, and checks the checkpoint that each run leaves.

python -m benchmarks.preemption [RUNS [SEED]]

Each run resumes from the last, under DDP or FSDP2, and saves in the background at every other step.
One rank or both get SIGTERM or SIGKILL. The checkpoint must be eager CPU's state at its step.
"""

import faulthandler
import gc
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import jax  # noqa: F401  the ranks are forked, and so need not import it
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lazytpu
from lazytpu.parallel import load_checkpoint, save_checkpoint

WRAPPERS = {
    "DDP": nn.parallel.DistributedDataParallel,
    "FSDP2": lambda model: fully_shard(model, mesh=init_device_mesh("lazytpu", (2,))),
}
#: A rank that takes longer has hung. On a busy machine, a first step can take minutes.
SECONDS = 300
FAULTS = ("did not load", "was not a whole step", "went back", "was not saved at SIGTERM", "hung")


def build(wrap=lambda model: model):
    torch.manual_seed(0)
    layers = nn.Linear(8, 64, bias=False), nn.BatchNorm1d(64), nn.Linear(64, 8)
    model = wrap(nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    return {"model": model, "optimizer": optimizer, "schedule": schedule, "step": 0, "signal": 0}


def train_once(state, device):
    x = torch.randn(16, 8, generator=torch.Generator().manual_seed(state["step"])).to(device)
    (state["model"](x) - x.sin()).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    if device != "cpu":
        lazytpu.mark_step()
    state["schedule"].step()
    state["step"] += 1


def run_rank(rank, wrapper, folder, run, progress):
    os.dup2(os.open(folder / f"{run}-{rank}.log", os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    faulthandler.dump_traceback_later(SECONDS - 10)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # JAX aborts a rank that loses the first
    dist.init_process_group("lazytpu", f"file://{folder}/{run}.store", rank=rank, world_size=2)
    state = build(lambda model: WRAPPERS[wrapper](model.to("lazytpu")))
    load_checkpoint(state, folder / "checkpoint")

    def save_and_exit(number, frame):
        save_checkpoint(state | {"signal": run}, folder / "checkpoint")
        sys.exit(128 + number)

    signal.signal(signal.SIGTERM, save_and_exit)
    dist.barrier()
    while True:
        if rank == 0:
            progress.send(None)
        train_once(state, "lazytpu")
        if state["step"] % 2 == 0:
            save_checkpoint(state, folder / "checkpoint", wait=False)


def stop_a_run(wrapper, folder, run, number, targets, steps, delay):
    """Sends the signal `delay` seconds after `steps` steps. Gives the ranks' exit codes."""
    context = multiprocessing.get_context("fork")
    heard, progress = context.Pipe(duplex=False)
    ranks = [
        context.Process(target=run_rank, args=(rank, wrapper, folder, run, progress))
        for rank in range(2)
    ]
    try:
        for rank in ranks:
            rank.start()
        for _ in range(steps + 1):
            if not heard.poll(SECONDS):
                return [None, None]
            heard.recv()
        time.sleep(delay)
        for target in targets:
            os.kill(ranks[target].pid, number)
        if number == signal.SIGKILL and len(targets) == 1:  # as torchrun ends the survivors
            time.sleep(delay / 2)
            ranks[1 - targets[0]].terminate()
        for rank in ranks:
            rank.join(SECONDS)
        return [rank.exitcode for rank in ranks]
    finally:
        for rank in filter(lambda rank: rank.pid, ranks):
            rank.kill()
            rank.join()


def tensors(state):
    moments = [x for entry in state["optimizer"].state.values() for _, x in sorted(entry.items())]
    return [*state["model"].state_dict().values(), *moments], state["schedule"].last_epoch


def fault_of(folder, oracle, saved_by):
    """Brings the oracle up to the checkpoint's step, and compares the two."""
    try:
        loaded = load_checkpoint(build(), folder)
    except Exception:
        return "did not load"
    if loaded["step"] < oracle["step"]:
        return "went back"
    while oracle["step"] < loaded["step"]:
        train_once(oracle, "cpu")
    try:
        torch.testing.assert_close(tensors(loaded), tensors(oracle), atol=1e-4, rtol=1e-3)
    except AssertionError:
        return "was not a whole step"
    finally:
        load_checkpoint(oracle, folder)  # or rounding errors would add up
    return "was not saved at SIGTERM" if saved_by and loaded["signal"] != saved_by else None


def run(count, seed=0):
    """This process never starts the device, which its forks could then not use."""
    torch.set_num_threads(1)
    outcomes, rng, oracle = Counter(), random.Random(seed), build()
    gc.freeze()  # a collection in a fork would copy every page
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_checkpoint(oracle, folder / "checkpoint")
        for index in range(1, count + 1):
            wrapper, number = rng.choice([*WRAPPERS]), (signal.SIGKILL, signal.SIGTERM)[index % 2]
            targets, steps = rng.choice([[0], [1], [0, 1]]), max(rng.randrange(-2, 10), 0)
            delay = rng.uniform(0, 0.05 if steps else 1.0)  # the first step is traced and compiled
            codes = stop_a_run(wrapper, folder, index, number, targets, steps, delay)
            saved_by = index if number == signal.SIGTERM else None
            fault = fault_of(folder / "checkpoint", oracle, saved_by)
            if None in codes or (saved_by and codes != [128 + number] * 2):
                fault = fault or ("hung" if None in codes else "was not saved at SIGTERM")
            if fault:
                logs = [path.read_text() for path in sorted(folder.glob(f"{index}-*.log"))]
                print(f"run {index} {fault}: {wrapper} {targets} {codes}", *logs, file=sys.stderr)
            whom = "both ranks" if len(targets) == 2 else "one rank"
            outcomes[fault or f"loaded whole after {number.name} to {whom}"] += 1
    return outcomes


if __name__ == "__main__":
    outcomes = run(*map(int, sys.argv[1:] or [100]))
    for name in sorted({*outcomes, *FAULTS}):
        print(f"{outcomes[name]:6,} {name}")
    sys.exit(any(outcomes[fault] for fault in FAULTS))
