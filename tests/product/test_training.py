"""Whole training loops: right losses, one program a step, and the TPU compiler's consent."""

import pytest
import torch
import torch.nn.functional as F

import lazytpu
from benchmarks.workloads import build
from examples import finetune_gpt2
from lazytpu.runtime import cross_compiler
from lazytpu.runtime.code import Code
from tests.support import DEVICE, needs_libtpu

pytestmark = pytest.mark.optimized  # these spend their time in running

WORKLOADS = ["mlp", "cnn", "deep", "gpt"]


def steps_of(name, device):
    model, x, y = build(name)
    model, x, y = model.to(device), x.to(device), y.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    while True:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        yield loss


def ten_losses(steps):
    """Also checks that each step after the third is one execution of a known program."""
    losses = []
    for _ in range(10):
        before = lazytpu.metrics()
        loss = next(steps)
        lazytpu.mark_step()
        losses.append(float(loss.detach() if torch.is_tensor(loss) else loss))
        after = lazytpu.metrics()
        assert after.fallbacks == {}
        if len(losses) > 3 and after.executions:
            assert (after.compiles, after.executions) == (before.compiles, before.executions + 1)
    return losses


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_matches_cpu(name, whole):
    expected = ten_losses(steps_of(name, "cpu"))
    assert ten_losses(steps_of(name, DEVICE)) == pytest.approx(expected, abs=1e-3)
    assert lazytpu.metrics().executions == 10
    assert lazytpu.metrics().compiles <= 1


@needs_libtpu
@pytest.mark.parametrize("name", WORKLOADS)
def test_tpu_compiler_accepts_the_step(name):
    steps = steps_of(name, DEVICE)
    loss = next(steps)
    text = lazytpu.graph().stablehlo()
    assert "f64" not in text and loss.shape == ()
    executable = cross_compiler.compile_code(Code(text), "v5e:2x2", quick=True)
    assert executable.get_compiled_memory_stats().alias_size_in_bytes > 0


def test_distilgpt2_example_matches_cpu(whole):
    data = finetune_gpt2.batches(steps=10, batch_size=1, length=16)
    expected = ten_losses(finetune_gpt2.finetune(finetune_gpt2.load("cpu", dropout=False), data))
    model = finetune_gpt2.load(DEVICE, dropout=False)
    assert ten_losses(finetune_gpt2.finetune(model, data)) == pytest.approx(expected, abs=1e-3)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert isinstance(model.lm_head.weight, lazytpu.LazyTPUTensor)
