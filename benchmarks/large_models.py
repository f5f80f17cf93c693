"""Memory and compile time for large models. Name some parts, or none for all.

python -m benchmarks.large_models [attention] [checkpoints] [scan] [llama] [parameters]
"""

import os
import resource
import sys
import time
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lazytpu
from benchmarks.workloads import Block
from lazytpu.diagnostics import journal
from lazytpu.execute import programs
from lazytpu.lowering import private_ops
from lazytpu.runtime import executables

DEVICE = "lazytpu"


def temporaries():
    """In MiB, of the last step, by XLA's own count."""
    code = journal.last_launch[-1].code
    executable, _ = executables.get(executables.key_of(code), code)
    return executable.get_compiled_memory_stats().temp_size_in_bytes / 2**20


def seconds(step):
    """Of processor time, which other load on the machine disturbs less."""
    lazytpu.mark_step(wait=True)
    start = time.process_time()
    held = step()
    lazytpu.mark_step(wait=True)
    del held
    return time.process_time() - start


def attention():
    def measure(tokens, dropout=0.0):
        inputs = [torch.randn(1, 4, tokens, 64).to(DEVICE).requires_grad_() for _ in range(3)]

        def step():
            out = F.scaled_dot_product_attention(*inputs, dropout_p=dropout, is_causal=True)
            return torch.autograd.grad(out, inputs, out)

        return min(seconds(step) for _ in range(3)), temporaries()

    print("Causal attention at 1 x 4 x tokens x 64, forward and backward")
    with mock.patch.object(private_ops, "LONG", sys.maxsize):
        whole = measure(4096)
    programs.forget()
    tiled = measure(4096)
    print("  4,096, whole matrix: {:.2f} s, {:.0f} MiB".format(*whole))
    print("  4,096, tiles: {:.2f} s, {:.0f} MiB".format(*tiled), f"({tiled[0] / whole[0]:.2f})")
    for dropout in (0.0, 0.1):
        print(
            "  8,192, tiles, dropout {}: {:.2f} s, {:.0f} MiB".format(
                dropout, *measure(8192, dropout)
            )
        )


def training_step(layers, x, forward):
    def step():
        layers.zero_grad()
        forward(layers, x.detach().requires_grad_()).square().mean().backward()

    return step


def inlined(layers, x, call=nn.Module.__call__, **options):
    for layer in layers:
        x = call(layer, x, **options)
    return x


def blocks(count, width):
    return nn.ModuleList(Block(width, 4) for _ in range(count)).to(DEVICE)


def compare(layers, x, ways):
    first = {}
    for name, forward in ways.items():
        step = training_step(layers, x, forward)
        first[name], later = seconds(step), seconds(step)
        share = first[name] / next(iter(first.values()))
        products = lazytpu.last_graph().stablehlo().count("dot_general")
        print(
            f"  {name}: {temporaries():.0f} MiB, {products} products, first step "
            f"{first[name]:.1f} s ({share:.2f}), then {later:.2f} s"
        )


def checkpoints():
    print("24 blocks of width 128 on 8 x 256 tokens, forward and backward")
    ways = {
        "plain": inlined,
        "checkpoints": lambda *args: inlined(*args, checkpoint, use_reentrant=False),
        "reentrant checkpoints": lambda *args: inlined(*args, checkpoint, use_reentrant=True),
        "scan": lazytpu.scan_layers,
        "scan, recomputing": lambda *args: lazytpu.scan_layers(*args, recompute=True),
    }
    compare(blocks(24, 128), torch.randn(8, 256, 128).to(DEVICE), ways)


def scan():
    x = torch.randn(2, 32, 64).to(DEVICE)
    for count in (3, 48):
        print(f"{count} blocks of width 64 on 2 x 32 tokens, forward and backward")
        compare(blocks(count, 64), x, {"inlined": inlined, "scan": lazytpu.scan_layers})


def llama():
    import transformers

    from examples import scanned_llama

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, vocab_size=256, num_hidden_layers=48)
    config.use_cache, ids = False, torch.randint(256, (2, 32)).to(DEVICE)

    def first_step(prepare):
        model = prepare(transformers.LlamaForCausalLM(config)).to(DEVICE)
        return seconds(lambda: model(ids, labels=ids).loss.backward())

    print("A Llama with 48 layers of width 128 on 2 x 32 tokens, forward and backward")
    plain, scanned = first_step(lambda model: model), first_step(scanned_llama.scan)
    print(f"  first step {plain:.1f} s inlined, {scanned:.1f} s scanned ({scanned / plain:.2f})")


def parameters():
    def first_step(count):
        pairs = ((nn.Linear(16, 16), nn.ReLU()) for _ in range(count // 2))
        model = nn.Sequential(*(layer for pair in pairs for layer in pair)).to(DEVICE)
        optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(8, 16).to(DEVICE)

        def step():
            model(x).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        return seconds(step), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10

    print("The first step with clipping and AdamW")
    _, before = first_step(2)
    for count in (100, 1000):
        spent, peak = first_step(count)
        print(f"  {count:,} parameter tensors: {spent:.1f} s, {peak - before:,.0f} MiB more")


if __name__ == "__main__":
    os.environ["LAZYTPU_CACHE_MB"] = "0"
    parts = {part.__name__: part for part in (parameters, attention, checkpoints, scan, llama)}
    for name in sys.argv[1:] or parts:
        # The other parts compare whole programs.
        os.environ["LAZYTPU_COMPILE"] = "auto" if name == "parameters" else "whole"
        parts[name]()
