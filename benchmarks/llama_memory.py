"""The memory for each chip of a fully sharded 7B Llama, by XLA's CPU compiler. Nothing is run.

python -m benchmarks.llama_memory [--chips 16] [--tokens 4096] [--layers 32] [--ways ...]
"""

import argparse
import os
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import lazytpu
from examples.scanned_llama import scan
from lazytpu.execute import barrier
from lazytpu.execute.compile_only import CompileOnly
from lazytpu.lowering.target import Target
from lazytpu.parallel import fully_shard, shard_batch
from lazytpu.parallel.preflighting import NO_MASK_READS
from lazytpu.runtime import executables, meshes

WAYS = {
    "tiles": lambda model: None,
    "checkpoints": LlamaForCausalLM.gradient_checkpointing_enable,
    "scan": scan,
}


class OnVirtualDevices(CompileOnly):
    """Keeps the executable of the last step."""

    target = Target("cpu", "cpu")
    device_count = property(lambda self: int(os.environ["JAX_NUM_CPU_DEVICES"]))

    def compile(self, step, program, idle_bytes):
        code = program.artifact.code
        self.executable, self.idle_bytes = executables.compile_code(code), idle_bytes
        return meshes.output_specs(self.executable, code.mesh) if code.mesh else ()


def measure(way, chips, tokens, layers):
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32}
    config = LlamaConfig(vocab_size=32000, num_hidden_layers=layers, use_cache=False, **sizes)
    executor = OnVirtualDevices("this benchmark")
    with barrier.using(executor), NO_MASK_READS.applied():
        mesh = lazytpu.Mesh({"data": chips})
        with torch.device("lazytpu"):
            model = LlamaForCausalLM(config)
        WAYS[way](model)
        fully_shard(model, mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        for parameter in model.parameters():  # so that the step below is the one that repeats
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        optimizer.zero_grad()
        lazytpu.mark_step()

        start = time.perf_counter()
        ids = shard_batch(torch.randint(config.vocab_size, (chips, tokens)), mesh)
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        lazytpu.mark_step()
        executor.close()
    peak = executables.peak_bytes(executor.executable) + executor.idle_bytes
    temporaries = executor.executable.get_compiled_memory_stats().temp_size_in_bytes
    print(
        f"{way}: {peak / 2**30:.1f} GiB on each of {chips} chips, of which "
        f"{temporaries / 2**30:.1f} are temporaries; {time.perf_counter() - start:.0f} s to compile"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--chips", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=4096, help="for each chip")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    options = parser.parse_args()
    os.environ.update(LAZYTPU_PLATFORM="cpu", JAX_NUM_CPU_DEVICES=str(options.chips))
    for way in options.ways:
        measure(way, options.chips, options.tokens, options.layers)
