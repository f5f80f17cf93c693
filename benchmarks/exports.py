"""Exports two models, and compares them with eager CPU in a process that cannot import torch."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, ResNetConfig, ResNetForImageClassification

import lazytpu

SERVER = """
import pathlib, sys
sys.modules["torch"] = sys.modules["lazytpu"] = None
import jax, numpy as np

folder = pathlib.Path(sys.argv[1])
model = jax.export.deserialize(bytearray((folder / "model").read_bytes()))
np.save(folder / "out.npy", model.call(np.load(folder / "in.npy"))["logits"])
"""


def compare(name, model, x):
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        lazytpu.export(model.eval(), (torch.zeros_like(x),), Path(folder, "model"))
        np.save(Path(folder, "in.npy"), x.numpy())
        subprocess.run([sys.executable, "-c", SERVER, folder], check=True)
        expected, size = model(x).logits.numpy(), Path(folder, "model").stat().st_size
        error = np.abs(np.load(Path(folder, "out.npy")) - expected).max() / np.abs(expected).max()
    print(f"{name}: {size / 2**20:.0f} MiB, off by at most {error:.0e} of the largest logit")


if __name__ == "__main__":
    torch.manual_seed(0)
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    resnet = ResNetForImageClassification(ResNetConfig(num_labels=1000, **sizes))
    compare("ResNet-18", resnet, torch.randn(2, 3, 224, 224))
    gpt = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    compare("distilgpt2", gpt, torch.randint(50257, (2, 32)))
