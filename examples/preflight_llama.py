"""Sizes up AdamW training of a 7-billion-parameter Llama for a TPU slice, with no TPU.

python examples/preflight_llama.py v5e:1x1
python examples/preflight_llama.py v5e:2x4
"""

import argparse
import resource
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import lazytpu
from lazytpu.parallel import fully_shard, shard_batch


def size_up(topology, layers, rows, tokens):
    config = LlamaConfig(
        vocab_size=32000,
        hidden_size=4096,
        intermediate_size=11008,
        num_attention_heads=32,
        num_hidden_layers=layers,
    )
    with lazytpu.preflight(topology) as report:
        mesh = lazytpu.Mesh({"data": -1})
        with torch.device("lazytpu"):
            model = LlamaForCausalLM(config)
        fully_shard(model, mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        # Makes AdamW's state now, so that the one step compiled below is the step that repeats.
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        optimizer.zero_grad()
        lazytpu.mark_step()

        ids = shard_batch(torch.randint(config.vocab_size, (rows * mesh.size, tokens)), mesh)
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        lazytpu.mark_step()
    print(f"{model.num_parameters():,} parameters, {rows} x {tokens} tokens per chip")
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topology")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--rows", type=int, default=1, help="sequences per chip")
    parser.add_argument("--tokens", type=int, default=256, help="per sequence")
    print(size_up(**vars(parser.parse_args())))
    host_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"This took {host_gb:.1f} GB of host memory and {time.process_time():.0f} CPU-seconds.")
