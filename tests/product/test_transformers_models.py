"""Small models from transformers train as they do on the CPU, with no fallback."""

import copy

import pytest
import torch

import lazytpu
from tests.support import DEVICE, assert_same, to_device

transformers = pytest.importorskip("transformers")

VOCABULARY = 32
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2}
SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = {"vocab_size": VOCABULARY, **SPECIAL_TOKENS}
DECODER = {"decoder_start_token_id": 1, **TEXT}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def text():
    tokens, mask = torch.randint(3, VOCABULARY, (2, 6)), torch.ones(2, 6, dtype=torch.int64)
    mask[1, 4:] = 0
    return {
        "input_ids": tokens * mask,
        "attention_mask": mask,
        "labels": tokens.masked_fill(mask == 0, -100),
    }


def images():
    return {"pixel_values": torch.randn(4, 3, 16, 16), "labels": torch.tensor([0, 1, 1, 0])}


def speech():
    return {"input_features": torch.randn(2, 8, 12), "labels": text()["labels"]}


MODELS = {
    "GPT2LMHeadModel": (
        text,
        TEXT
        | {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8}
        | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    ),
    "LlamaForCausalLM": (text, TEXT | SIZES | {"num_key_value_heads": 1}),
    "MixtralForCausalLM": (
        text,
        TEXT | SIZES | {"num_key_value_heads": 1, "num_local_experts": 4},
    ),
    "BertForMaskedLM": (text, TEXT | SIZES | NO_DROPOUT),
    "T5ForConditionalGeneration": (
        text,
        DECODER
        | {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
        | {"dropout_rate": 0.0},
    ),
    "ViTForImageClassification": (images, SIZES | NO_DROPOUT | {"image_size": 16, "patch_size": 8}),
    "ResNetForImageClassification": (
        images,
        {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1], "layer_type": "basic"},
    ),
    "WhisperForConditionalGeneration": (
        speech,
        DECODER
        | {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 6, "max_target_positions": 8}
        | {
            f"{side}_{name}": size
            for side in ("encoder", "decoder")
            for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
        },
    ),
}


def train(model, batches):
    # Adam would magnify the rounding noise in gradients that should be zero.
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for batch in batches:
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        lazytpu.mark_step()
        losses.append(loss.item())
    return losses, model.state_dict()


@pytest.mark.parametrize("name", MODELS)
def test_two_training_steps(name):
    make_batch, options = MODELS[name]
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**options))
    moved, batches = copy.deepcopy(model).to(DEVICE), [make_batch(), make_batch()]
    assert moved.training
    assert_same(train(moved, to_device(batches)), train(model, batches), rtol=1e-4, atol=1e-5)
    assert not lazytpu.metrics().fallbacks
