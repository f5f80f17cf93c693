"""Trains a stock transformers Llama with its layers scanned, and compares it with eager CPU."""

import copy
import functools

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import lazytpu


class Scanned(torch.nn.ModuleList):
    """The model loops over `self.layers[:count]`. This gives it one call that runs them all."""

    def __getitem__(self, index):
        if not isinstance(index, slice):
            return super().__getitem__(index)
        return [functools.partial(lazytpu.scan_layers, list(self)[index], recompute=True)]


def scan(model):
    model.model.layers = Scanned(model.model.layers)
    model.config.use_cache = False
    return model


def train(model, ids, steps):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-2), []
    for _ in range(steps):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        lazytpu.mark_step()
        losses.append(loss.item())
    return losses


def main(layers=12, steps=5):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=100, **sizes, **heads))
    ids = torch.randint(100, (2, 16))
    scanned = train(scan(copy.deepcopy(model)).to("lazytpu"), ids.to("lazytpu"), steps)
    eager = train(model, ids, steps)
    for step, pair in enumerate(zip(scanned, eager, strict=True)):
        print("step {}: loss {:.4f} scanned, {:.4f} on the CPU".format(step, *pair))
    return scanned, eager


if __name__ == "__main__":
    main()
