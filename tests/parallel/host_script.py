"""One host of the jobs in `test_hosts.py`. It prints what it saw, as lines of JSON."""

import json
import os
import signal

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import lazytpu
from lazytpu.errors import LazyTPUError
from lazytpu.parallel import data_group, fully_shard, join_hosts, save_checkpoint, shard_batch

STEPS = 4


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.05), "step": 0}


def batch(step):
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(step))


def backward(state, x):
    loss = (state["model"](x) - x.sin()).square().mean()
    loss.backward()
    return loss


def update(state):
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["step"] += 1
    lazytpu.mark_step()


def say(**facts):
    print(json.dumps(facts), flush=True)


def error_of(action):
    try:
        action()
    except LazyTPUError as error:
        return str(error)


def save_while_training(state, own_rows, folder, rank):
    """In the background, and then at a SIGTERM that only one host gets."""
    saves = [save_checkpoint(state, f"{folder}-ours", wait=False)]
    saves.append(dcp.async_save({"model": state["model"]}, checkpoint_id=f"{folder}-theirs"))
    signal.signal(signal.SIGTERM, lambda *_: saves.append(save_checkpoint(state, f"{folder}-last")))
    while len(saves) == 2:
        backward(state, own_rows())
        if (rank, state["step"]) == (1, STEPS):
            signal.raise_signal(signal.SIGTERM)
        update(state)
    saves[1].result()
    state["step"] = STEPS


def main(folder, timeout):
    rank, size = join_hosts(float(timeout))
    mesh, state = lazytpu.Mesh({"data": 4}), build()
    fully_shard(state["model"], mesh)

    def own_rows():
        return shard_batch(batch(state["step"]).chunk(size)[rank], mesh)

    losses, total = [], torch.zeros(()).to("lazytpu")
    for step in range(STEPS):
        loss = backward(state, own_rows())
        if rank == 0 and step == 2:  # alone, and in the middle of a step
            losses.append(loss.item())
        update(state)
        if rank == 0 and step != 2:  # alone, and with an op of its own
            losses.append((loss * 2).item() / 2)
        if step == 2:  # all compute it, and one reads it early
            total += loss.detach()
            if rank == 0:
                say(total=total.item())
    save_checkpoint(state, folder)
    save_while_training(state, own_rows, folder, rank)

    rows = own_rows()
    say(
        losses=losses,
        gathered=lazytpu.shard(rows.clone(), mesh, (None, None)).tolist(),
        split=error_of(rows.cpu),
    )
    tall, wide = lazytpu.Mesh({"data": 2, "model": 2}), lazytpu.Mesh({"model": 2, "data": 2})
    say(groups=[data_group(each) for each in (mesh, tall, wide)])
    say(shared=shard_batch(batch(0), wide).sum().item())
    for name, make in [
        ("rows", lambda: shard_batch(batch(rank), wide).sum()),
        ("graphs", lambda: rows.sin() if rank else rows.cos()),
        ("data", lambda: rows + torch.full((4,), float(rank)).to("lazytpu")),
        ("numbers", lambda: rows * (rank + 1.5)),
    ]:
        held = make()
        say(**{name: error_of(lazytpu.mark_step)})
        del held

    before = state["model"][0].bias.sum().item()
    os.environ["LAZYTPU_MEMORY_MB"] = "0.001" if rank else ""
    backward(state, rows)
    say(no_room=error_of(lambda: update(state)))
    del os.environ["LAZYTPU_MEMORY_MB"]
    say(is_unchanged=state["model"][0].bias.sum().item() == before)

    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    backward(state, rows)
    update(state)
    say(survived=True)
