"""Sends Ctrl-C to a training loop at random moments, and checks its state after each.

python -m benchmarks.interrupts [COUNT [SEED]]
"""

import copy
import os
import random
import select
import signal
import subprocess
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import lazytpu

# In a process of its own: a thread could send only at the moments when it is given the GIL.
SENDER = """
import os, signal, sys, time
for delay in sys.stdin:
    time.sleep(float(delay))
    os.kill(int(sys.argv[1]), signal.SIGINT)
    print(flush=True)
"""
PARTS = ("mark_step", "backward", "step", "item", "forward")
FAULTS = ("swallowed", "turned into another error", "half applied")


class Training:
    def __init__(self, device):
        torch.manual_seed(0)
        layers = nn.Embedding(8, 6), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 4)
        self.device, self.model = device, nn.Sequential(*layers).to(device)
        self.parameters = list(self.model.parameters())
        groups = [{"params": self.parameters[:2]}, {"params": self.parameters[2:], "lr": 0.02}]
        self.optimizer = torch.optim.AdamW(groups, lr=0.01, eps=1e-4)
        self.batches = [(torch.randint(8, (16,)), torch.randint(4, (16,))) for _ in range(31)]

    def counts(self):
        return {int(self.optimizer.state[p].get("step", 0)) for p in self.parameters}

    def train_once(self):
        count = min(self.counts())
        x, y = (each.to(self.device) for each in self.batches[count % len(self.batches)])
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.model(x), y)
        loss.backward()
        self.optimizer.step()
        if self.device != "cpu":
            lazytpu.mark_step()
        if count % 3 == 0:
            loss.item()

    def tensors(self):
        state = self.optimizer.state
        moments = [state[p][name] for p in self.parameters for name in ("exp_avg", "exp_avg_sq")]
        return [tensor.detach().cpu() for tensor in (*self.parameters, *moments)]

    def follow(self, other):
        """Takes as many steps as `other` has, and says whether they agree. Then it copies it."""
        while min(self.counts()) < min(other.counts()):
            self.train_once()
        pairs = zip(self.tensors(), other.tensors(), strict=True)
        same = all(torch.allclose(a, b, rtol=1e-4, atol=1e-6) for a, b in pairs)
        agree = same and self.counts() == other.counts()
        self.model.load_state_dict(other.model.state_dict())
        self.optimizer.load_state_dict(copy.deepcopy(other.optimizer.state_dict()))
        return agree


def interrupt(training, sender, delay):
    """Trains until the signal comes, and gives where it was raised, or what went wrong."""
    try:
        os.write(sender.stdin.fileno(), f"{delay}\n".encode())
        while not select.select([sender.stdout], [], [], 0)[0]:
            training.train_once()
        training.train_once()
        return "swallowed"
    except KeyboardInterrupt as error:
        frames = traceback.extract_tb(error.__traceback__)
        names = {frame.name for frame in frames}
        names |= {"step" for frame in frames if Path(frame.filename).name == "optimizer.py"}
        return "raised in " + next((part for part in PARTS if part in names), "other code")
    except Exception:
        traceback.print_exc()
        return "turned into another error"
    finally:
        sender.stdout.readline()


def run(count, seed=0):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    ours, oracle = Training("lazytpu"), Training("cpu")
    seconds = []
    for _ in range(12):
        start = time.perf_counter()
        ours.train_once()
        seconds.append(time.perf_counter() - start)
    outcomes, rng = Counter(), random.Random(seed)
    command = [sys.executable, "-S", "-c", SENDER, str(os.getpid())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as sender:
        for index in range(1, count + 1):
            outcomes[interrupt(ours, sender, rng.uniform(0, 6 * min(seconds)))] += 1
            if index % 10:  # otherwise the half-recorded backward runs too, which costs a compile
                ours.optimizer.zero_grad()
            lazytpu.mark_step()
            outcomes["half applied"] += not oracle.follow(ours)
    return outcomes


if __name__ == "__main__":
    outcomes = run(*map(int, sys.argv[1:] or [1000]))
    for name in sorted({*outcomes, *FAULTS}):
        print(f"{outcomes[name]:6,} {name}")
    sys.exit(any(outcomes[fault] for fault in FAULTS))
