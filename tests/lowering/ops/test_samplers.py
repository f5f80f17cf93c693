import pytest
import scipy.stats as stats
import torch

import lazytpu
from tests.support import DEVICE

COUNT = 20_000
#: Kolmogorov and Smirnov's distance, which a right sampler exceeds once in 10,000 seeds.
LIMIT = 2.23 / COUNT**0.5


def blank(fill=0.0):
    return torch.full((COUNT,), fill, device=DEVICE)


CONTINUOUS = {
    "exponential": (lambda: blank().exponential_(2), stats.expon(scale=0.5)),
    "cauchy": (lambda: blank().cauchy_(1, 2), stats.cauchy(1, 2)),
    "log_normal": (lambda: blank().log_normal_(0, 0.5), stats.lognorm(0.5)),
    "small gamma": (lambda: torch._standard_gamma(blank(0.3)), stats.gamma(0.3)),
    "large gamma": (lambda: torch._standard_gamma(blank(1e6)), stats.gamma(1e6)),
    "dirichlet": (
        lambda: torch._sample_dirichlet(torch.stack([blank(0.5), blank(3.0)], 1))[:, 0],
        stats.beta(0.5, 3),
    ),
}
DISCRETE = {
    "randint": (lambda: torch.randint(-3, 8, (COUNT,), device=DEVICE), stats.randint(-3, 8)),
    "wide randint": (lambda: blank().long().random_(3 * 2**61) >> 60, stats.randint(0, 6)),
    "random_ of bytes": (lambda: blank().byte().random_(), stats.randint(0, 256)),
    "geometric": (lambda: blank().geometric_(0.2), stats.geom(0.2)),
    **{
        f"poisson {m}": (lambda m=m: torch.poisson(blank(m)), stats.poisson(m))
        for m in (0.0, 9.5, 10.0, 1e6)
    },
    **{
        f"binomial {n} {p}": (
            lambda n=n, p=p: torch.binomial(blank(n), blank(p)),
            stats.binom(n, p),
        )
        for n, p in [(7.0, 1.0), (19.0, 0.5), (40.0, 0.7), (1e6, 0.1), (1e6, 1e-6)]
    },
    "multinomial": (
        lambda: torch.tensor([0.0, 1, 0, 3, 0], device=DEVICE).multinomial(COUNT, True),
        stats.rv_discrete(values=([1, 3], [0.25, 0.75])),
    ),
    "second draw without replacement": (
        lambda: torch.tensor([1.0, 0, 3], device=DEVICE).expand(COUNT, 3).multinomial(2)[:, 1],
        stats.rv_discrete(values=([0, 2], [0.75, 0.25])),
    ),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_distribution(name):
    draw, expected = CONTINUOUS[name]
    assert stats.kstest(draw().cpu().double(), expected.cdf).statistic < LIMIT
    assert lazytpu.metrics().fallbacks == {}


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_distribution(name):
    draw, expected = DISCRETE[name]
    values, counts = draw().cpu().double().unique(return_counts=True)
    assert (expected.pmf(values.numpy()) > 0).all()
    assert abs(counts.cumsum(0).numpy() / COUNT - expected.cdf(values.numpy())).max() < LIMIT
    assert lazytpu.metrics().fallbacks == {}


def test_randperm_gives_a_new_permutation_each_time():
    first, second = (torch.randperm(500, device=DEVICE).cpu() for _ in range(2))
    assert first.sort().values.equal(torch.arange(500))
    assert (first == second).sum() < 10


def test_rounding_stays_inside_the_range():
    assert torch.randint(1000, (COUNT,), dtype=torch.bfloat16, device=DEVICE).max().item() < 1000


def test_a_growing_range_does_not_recompile_and_is_still_checked():
    for high in range(2, 6):
        assert torch.randint(high, (200,), device=DEVICE).cpu().max() == high - 1
    assert lazytpu.metrics().compiles == 1
    with pytest.raises(RuntimeError, match="less than"):
        torch.randint(0, (200,), device=DEVICE)
