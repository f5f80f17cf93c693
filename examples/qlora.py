"""QLoRA: trains adapters on a language model whose weights are kept in 4 bits.

    python examples/qlora.py              # on lazytpu
    python examples/qlora.py --device cpu # the same loop in eager PyTorch

It needs transformers, accelerate, peft and bitsandbytes, and downloads SmolLM2-135M (270 MB) on the
first run. The text is Python's help topics.
"""

import argparse
from pydoc_data.topics import topics

import peft
import torch
import transformers

import lazytpu
import lazytpu.integrations.transformers


def batches(name, steps, batch_size, length):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = " ".join(" ".join(topics.values()).split())
    windows = torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, length, 1)
    generator = torch.Generator().manual_seed(0)
    return windows[torch.randint(len(windows), (steps, batch_size), generator=generator)]


def load(name, device, dtype=torch.float32):
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, quantization_config=quantization, device_map={"": device}
    )
    model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    torch.manual_seed(0)  # peft draws the adapters on the CPU, so they are equal on each device
    adapters = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    return peft.get_peft_model(model, adapters).train()


def finetune(model, data):
    """Takes one step on each batch, and yields its loss."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-4)
    for batch in data:
        tokens = batch.to(model.device)
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        lazytpu.mark_step()
        yield loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="lazytpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--length", type=int, default=64, help="tokens in each sequence")
    parser.add_argument("--save", metavar="FOLDER", help="where to write the adapters")
    options = parser.parse_args()

    model = load(options.model, options.device, getattr(torch, options.dtype))
    print(f"weights: {model.get_memory_footprint() / 2**20:.0f} MiB")
    data = batches(options.model, options.steps, options.batch_size, options.length)
    for step, loss in enumerate(finetune(model, data), 1):
        print(f"step {step:3}  loss {loss:.4f}  compiles {lazytpu.metrics().compiles}", flush=True)
    print("CPU fallbacks:", lazytpu.metrics().fallbacks or "none")
    if options.save:
        model.save_pretrained(options.save)


if __name__ == "__main__":
    main()
