"""Fine-tunes a language model with transformers' `Trainer`. Written for GPUs.

python -m lazytpu run examples/cuda/finetune.py OUTPUT [--model distilgpt2]
torchrun --nproc-per-node 2 -m lazytpu run examples/cuda/finetune.py OUTPUT
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, GPT2Config, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("output")
parser.add_argument("--model", help="by default, a tiny GPT-2 with random weights")
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()

has_gpu = torch.cuda.is_available()
attention = {"attn_implementation": "flash_attention_2" if has_gpu else "sdpa"}
torch.manual_seed(0)
if args.model:
    model = AutoModelForCausalLM.from_pretrained(args.model, **attention)
else:
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0)
    model = AutoModelForCausalLM.from_config(config, **attention)

rows = (torch.randint(32, (64, 1)) + torch.arange(8)) % 32
data = [{"input_ids": row, "labels": row} for row in rows]
settings = TrainingArguments(
    args.output,
    max_steps=args.steps,
    per_device_train_batch_size=4,
    learning_rate=1e-2,
    tf32=has_gpu or None,
    use_cpu=not has_gpu,
    ddp_find_unused_parameters=False,
    logging_steps=1,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
trainer = Trainer(model, settings, train_dataset=data)
trainer.train()
trainer.save_model()
if trainer.is_world_process_zero():
    for entry in trainer.state.log_history[:-1]:
        print(f"step {entry['step']} loss {entry['loss']:.5f}")
    with torch.no_grad():
        logits = model.eval()(rows[:1].to("cuda" if has_gpu else "cpu")).logits
    print("after", rows[0].tolist(), "comes", logits[0, -1].argmax().item())
