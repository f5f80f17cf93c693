import pytest
import scipy.stats
import torch
import torch.nn.functional as F

import lazytpu
from lazytpu import hlo
from lazytpu.hlo.builder import Builder
from lazytpu.passes import pipeline
from lazytpu.runtime import executables
from tests.support import DEVICE


def test_threefry_gives_the_published_answer():
    """The test vector of the Random123 library whose key and counter are digits of pi."""
    b = Builder()
    k0, k1, x, y = (
        b.constant(word, torch.uint32) for word in (0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3)
    )
    words = hlo.stack(hlo.threefry((k0, k1), x, y), 0)
    executable = executables.compile_code(pipeline.to_code(b.module([], [words])))
    assert executable.execute([])[0].tolist() == [0xC4923A9C, 0x483DF7A0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_samples_follow_their_distributions(dtype):
    uniform = torch.empty(100, 100, dtype=dtype, device=DEVICE).uniform_(-1, 3)
    normal = torch.randn(10_000, dtype=dtype, device=DEVICE)
    assert scipy.stats.kstest(uniform.cpu().flatten(), scipy.stats.uniform(-1, 4).cdf).pvalue > 0.01
    assert scipy.stats.kstest(normal.cpu(), "norm").pvalue > 0.01
    assert abs(torch.corrcoef(torch.stack([uniform.cpu().flatten(), normal.cpu()]))[0, 1]) < 0.04


def test_both_parts_of_a_complex_normal_have_the_mean():
    drawn = torch.empty(4000, dtype=torch.complex64, device=DEVICE).normal_(2, 0.5).cpu()
    assert drawn.mean().item() == pytest.approx(2 + 2j, abs=0.05)
    assert drawn.std().item() == pytest.approx(0.5, abs=0.05)


def test_device_draws_leave_the_cpu_stream_alone():
    before = torch.get_rng_state()
    F.dropout(torch.rand(13, 3, device=DEVICE)).cpu()
    assert torch.equal(before, torch.get_rng_state())


def test_new_seeds_and_rates_do_not_recompile():
    x, kept = torch.ones(4000).to(DEVICE), []
    for seed, rate in enumerate((0.1, 0.5, 0.8)):
        torch.manual_seed(seed)
        kept.append(F.dropout(x, rate).cpu().count_nonzero().item() / 4000)
    assert kept == pytest.approx([0.9, 0.5, 0.2], abs=0.03)
    assert lazytpu.metrics().compiles == 1
