"""Fine-tunes distilgpt2 on Python's help topics.

    python examples/finetune_gpt2.py              # on lazytpu
    python examples/finetune_gpt2.py --device cpu # the same loop in eager PyTorch

It needs the `transformers` extra, and downloads the model (350 MB) on the first run.
"""

import argparse
from pydoc_data.topics import topics

import torch
import transformers

import lazytpu

MODEL = "distilbert/distilgpt2"


def batches(steps, batch_size, length):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    text = " ".join(" ".join(topics.values()).split())
    windows = torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, length, 1)
    generator = torch.Generator().manual_seed(0)
    return windows[torch.randint(len(windows), (steps, batch_size), generator=generator)]


def finetune(model, data):
    """Takes one step on each batch, and yields its loss."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, len(data) // 5, len(data))
    for batch in data:
        tokens = batch.to(model.device)
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        lazytpu.mark_step()
        yield loss.item()


def load(device, dropout=True):
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL).to(device).train(dropout)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="lazytpu")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--length", type=int, default=64, help="tokens in each sequence")
    parser.add_argument("--no-dropout", action="store_true", help="to compare devices")
    options = parser.parse_args()

    torch.manual_seed(0)
    model = load(options.device, dropout=not options.no_dropout)
    data = batches(options.steps, options.batch_size, options.length)
    for step, loss in enumerate(finetune(model, data), 1):
        print(f"step {step:3}  loss {loss:.4f}  compiles {lazytpu.metrics().compiles}", flush=True)
    print("CPU fallbacks:", lazytpu.metrics().fallbacks or "none")


if __name__ == "__main__":
    main()
