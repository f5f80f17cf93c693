"""bitsandbytes' layers and optimizers, and QLoRA, give the CPU's results with no fallback."""

import copy

import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers
from torch import nn

import lazytpu
from examples import qlora
from tests.support import DEVICE, assert_same, temporary_bytes

pytestmark = pytest.mark.usefixtures("tpu_lint")


@pytest.fixture(autouse=True)
def strict(monkeypatch):
    monkeypatch.setenv("LAZYTPU_STRICT", "1")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 96}
    config = transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(path := tmp_path_factory.mktemp("llama"))
    return path


def output_and_gradient(layer, x, device):
    x = x.detach().to(device).requires_grad_()
    y = copy.deepcopy(layer).to(device)(x)
    return y, torch.autograd.grad(y.square().sum(), x)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((128, 64), {"quant_type": "nf4"}),
        ((64, 32), {"quant_type": "fp4", "compress_statistics": False}),
        ((64, 64), {"quant_type": "nf4", "quant_storage": torch.bfloat16}),
        ((70, 33), {"quant_type": "nf4", "compress_statistics": False}),
    ],
)
def test_4bit_layers(shape, options):
    layer, x = bnb.nn.Linear4bit(*shape, **options), torch.randn(2, 5, shape[0])
    actual, expected = (output_and_gradient(layer, x, device) for device in (DEVICE, "cpu"))
    assert_same(actual, expected, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("threshold", [0.0, 6.0])
def test_int8_layers(threshold):
    """In training the CPU dequantizes the weights, and so the layer is in evaluation."""
    layer = bnb.nn.Linear8bitLt(64, 32, has_fp16_weights=False, threshold=threshold).eval()
    x = torch.randn(2, 5, 64).half()
    x[0, 1, 7] = 9
    actual, expected = (output_and_gradient(layer, x, device) for device in (DEVICE, "cpu"))
    assert_same(actual, expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("name", ["AdamW8bit", "PagedAdamW8bit", "Lion8bit", "AdamW32bit"])
@pytest.mark.filterwarnings("ignore:Paged optimizers")
def test_optimizers(name):
    def train(device):
        model, losses = copy.deepcopy(start).to(device), []
        optimizer = getattr(bnb.optim, name)(model.parameters(), lr=1e-3)
        for i in range(8):
            if i == 4:
                lazytpu.reset_metrics()
            loss = (model(x.to(device)) - 1).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    start, x = nn.Linear(80, 70), torch.randn(16, 80)
    expected = train("cpu")
    assert_same(train(DEVICE), expected, rtol=1e-3, atol=0)
    assert lazytpu.metrics().compiles == 0


def adapted(path, device, **quantization):
    config = transformers.BitsAndBytesConfig(**quantization)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        path, quantization_config=config, device_map={"": device}
    )
    model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    for name, weight in model.named_parameters():
        if "lora_A" in name:
            values = torch.randn(weight.shape, generator=torch.Generator().manual_seed(len(name)))
            weight.data.copy_(values / 8)
    return model.train()


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


@pytest.mark.parametrize(
    ("quantization", "way"),
    [(NF4, "plain"), (NF4, "jit"), (NF4, "checkpoints"), ({"load_in_8bit": True}, "plain")],
)
def test_qlora(llama, quantization, way):
    def train(device):
        model = adapted(llama, device, **quantization)
        optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-2)
        if way == "checkpoints":
            model.gradient_checkpointing_enable({"use_reentrant": False})

        def step(ids):
            loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        run = lazytpu.jit(step) if (way, device) == ("jit", DEVICE) else step
        return [run(ids.to(device)).item() for _ in range(7)]

    ids = torch.randint(96, (2, 12))
    actual, expected = train(DEVICE), train("cpu")
    assert expected[-1] < expected[0] - 0.3
    assert_same(actual, expected, rtol=1e-3 if quantization is NF4 else 1e-2, atol=0)
    assert way != "jit" or lazytpu.metrics().replays, str(lazytpu.explain())


def test_a_quantized_model_is_saved_and_loaded(llama, tmp_path):
    load, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.randint(96, (1, 6))
    config = transformers.BitsAndBytesConfig(**NF4)
    model = load(llama, quantization_config=config, device_map=DEVICE)
    model.save_pretrained(tmp_path)
    expected = load(tmp_path, device_map="cpu").train()(ids).logits
    for each in (model, load(tmp_path, device_map=DEVICE)):
        assert_same(each(ids.to(DEVICE)).logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.optimized
@pytest.mark.parametrize("scans", [False, True])
def test_a_step_holds_few_dequantized_weights(scans, whole):
    layers = nn.Sequential(*(bnb.nn.Linear4bit(512, 512, False) for _ in range(8))).to(DEVICE)
    x = torch.randn(4, 512).to(DEVICE).requires_grad_()
    layers(x).cpu()
    y = lazytpu.scan_layers(layers, x) if scans else layers(x)
    (gradient,) = torch.autograd.grad(y.square().sum(), x)
    assert temporary_bytes(gradient) < 5 * 512 * 512 * 4
    assert_same(y, layers(x))


@pytest.mark.parametrize("kind", [bnb.nn.Linear4bit, bnb.nn.Linear8bitLt])
def test_loading_holds_one_wide_weight(kind):
    options = {"has_fp16_weights": False} if kind is bnb.nn.Linear8bitLt else {}
    layers = nn.Sequential(*(kind(256, 256, False, **options) for _ in range(24)))
    wide = sum(weight.numel() * 2 for weight in layers.parameters())
    torch.lazytpu.reset_peak_memory_stats()
    before = torch.lazytpu.memory_allocated()
    layers.to(DEVICE)
    lazytpu.mark_step()
    assert torch.lazytpu.max_memory_allocated() - before < 0.9 * wide
    assert lazytpu.metrics().compiles <= 2


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_example_gives_the_cpus_losses(tmp_path):
    """On distilgpt2, which is quicker than the example's own model."""
    name = "distilbert/distilgpt2"
    data = qlora.batches(name, 1, 2, 16).expand(4, -1, -1)
    models = [qlora.load(name, device) for device in (DEVICE, "cpu")]
    for module in (x for model in models for x in model.modules() if isinstance(x, nn.Dropout)):
        module.p = 0.0
    actual, expected = (list(qlora.finetune(model, data)) for model in models)
    assert expected[-1] < expected[0] - 0.3
    assert_same(actual, expected, rtol=2e-3, atol=0)
    for model, folder in zip(models, ("device", "cpu"), strict=True):
        model.save_pretrained(tmp_path / folder)
    saved = [peft.load_peft_weights(str(tmp_path / x), "cpu") for x in ("device", "cpu")]
    assert_same(*saved, rtol=0, atol=4e-3)
