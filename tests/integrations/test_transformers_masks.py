import copy
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import masking_utils

import lazytpu
import lazytpu.integrations.transformers
from lazytpu.execute import programs
from lazytpu.lowering.target import Target
from lazytpu.tape.tape import state
from tests.support import DEVICE, assert_same, to_device

SIZES = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 16}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "use_cache": False}


def model_of(kind):
    if kind == "bert":
        config = transformers.BertConfig(**SIZES, num_attention_heads=2)
        return transformers.BertModel(config, add_pooling_layer=False).eval()
    if kind == "llama":
        return transformers.LlamaModel(transformers.LlamaConfig(**SIZES, **HEADS))
    return transformers.MistralModel(transformers.MistralConfig(**SIZES, **HEADS, sliding_window=5))


def batch_of(kind, length):
    tokens, places = torch.randint(16, (2, length)), torch.arange(length)
    if kind == "padded":
        mask = torch.stack([places >= 4, (places < length - 3) & (places != 2)]).long()
        return {"input_ids": tokens, "attention_mask": mask}
    if kind == "packed":
        return {"input_ids": tokens, "position_ids": torch.stack([places % 9, places % 7 + 3])}
    return {"input_ids": tokens}


def run(model, batch):
    out = model(**batch).last_hidden_state
    return out, torch.autograd.grad(out.sin().sum(), [*model.parameters()])


@pytest.mark.parametrize(
    ("kind", "batch"),
    [("llama", "padded"), ("mistral", "packed"), ("mistral", "padded"), ("bert", "padded")],
)
def test_padding_documents_and_windows_are_kept(kind, batch):
    model, batch = model_of(kind), batch_of(batch, 20)
    actual = run(copy.deepcopy(model).to(DEVICE), to_device(batch))
    assert_same(actual, run(model, batch), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("batch", ["plain", "padded", "packed"])
def test_no_matrix_of_a_mask_is_built(batch):
    model = model_of("llama").to(DEVICE, torch.bfloat16)
    model.gradient_checkpointing_enable()
    model(**to_device(batch_of(batch, 1536))).last_hidden_state.sum().backward()
    step = state.tape.take(False)
    text = programs.build(step.recording, step.out_spec, Target("tpu")).artifact.code.text
    assert "tpu_custom_call" in text and not re.search("1536x1536|stablehlo.while", text)
    assert lazytpu.metrics().host_reads == 0
    assert ("segmented" in text) == (batch != "plain")


@pytest.mark.parametrize("write", [lambda x: x[:, :, :, 0].fill_(False), lambda x: x.data.zero_()])
def test_a_mask_that_is_written_counts_as_it_is(write):
    def program(q, padding):
        config = transformers.LlamaConfig(**SIZES, **HEADS, attn_implementation="sdpa")
        places = [torch.arange(6, device=q.device)] if transformers.__version__ < "5" else []
        mask = masking_utils.create_causal_mask(config, q[:, 0], padding, *places, None)
        write(mask)
        return F.scaled_dot_product_attention(q, q, q, mask)

    inputs = torch.randn(1, 1, 6, 4), torch.arange(6)[None] < 5
    assert_same(program(*to_device(inputs)), program(*inputs))
