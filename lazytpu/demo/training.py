"""The demo's training loop, and its sample of text."""

import time
from pathlib import Path

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

import lazytpu
from lazytpu.demo.corpus import Corpus, read_pieces
from lazytpu.demo.model import GPT

DEVICE = "lazytpu"
CONTEXT, BATCH, LEARNING_RATE = 32, 32, 6e-3
SAMPLE_LENGTH, TEMPERATURE = 300, 0.6
STEPS_PER_READ = 10


def main(text: Path | None, steps: int) -> None:
    start, console = time.perf_counter(), Console(highlight=False, markup=False, emoji=False)
    torch.manual_seed(0)
    corpus = Corpus(read_pieces(text), CONTEXT)
    model = GPT(len(corpus.alphabet), CONTEXT, width=96, heads=4, layers=2).to(DEVICE)
    size = sum(parameter.numel() for parameter in model.parameters())
    console.print(f"Training a GPT of {size:,} parameters on {corpus.length:,} characters.")

    losses = train(model, corpus, steps, console)
    training = lazytpu.metrics()
    written = "".join(c if c.isprintable() or c == "\n" else " " for c in sample(model, corpus))
    console.print(f"\n{written}\n", style="italic")
    console.print(
        f"Loss {losses[0]:.2f} -> {losses[-1]:.2f}. {steps} steps: {training.compiles} compiles, "
        f"{training.disk_hits} programs from the disk cache, {training.executions} executions, "
        f"{sum(training.fallbacks.values())} CPU fallbacks. "
        f"{time.perf_counter() - start:.0f} s in all.",
        soft_wrap=True,
    )


def train(model: GPT, corpus: Corpus, steps: int, console: Console) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    columns = BarColumn(), MofNCompleteColumn(), "{task.description}", TimeRemainingColumn()
    losses = []
    with Progress(*columns, console=console) as progress:
        bar = progress.add_task("compiling", total=steps)
        for step in range(steps):
            inputs, targets = (part.to(DEVICE) for part in corpus.batch(BATCH))
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
            loss.backward()
            optimizer.step()
            schedule.step()
            lazytpu.mark_step()
            if step % STEPS_PER_READ == 0 or step == steps - 1:  # a read waits for the device
                losses.append(loss.item())
            progress.update(bar, advance=1, description=f"loss {losses[-1]:.3f}")
    return losses


@torch.no_grad()
def sample(model: GPT, corpus: Corpus) -> str:
    window, codes = corpus.batch(1)[0].to(DEVICE), []
    for _ in range(SAMPLE_LENGTH):
        code = (model(window)[:, -1] / TEMPERATURE).softmax(-1).multinomial(1)
        window = torch.cat([window[:, 1:], code], dim=1)
        codes.append(int(code))
    return corpus.decode(codes)
