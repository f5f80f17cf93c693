import pytest
import torch

import lazytpu
from tests.support import DEVICE, assert_matches_cpu, assert_same

NAN, INF = torch.nan, torch.inf
AWKWARD = torch.tensor([[2, NAN, -0.0, 0, -INF, 2, -NAN, INF], [-INF, -INF, 3, 3, 1, 0, -0.0, 3]])


@pytest.mark.parametrize(
    "x",
    [AWKWARD, AWKWARD.bfloat16(), AWKWARD > 1, torch.arange(16).view(2, 8) % 3 * 2**40],
    ids=str,
)
def test_order_of_ties_and_nan(x):
    def program(x):
        return (
            [x.sort(dim=1, stable=True, descending=down) for down in (False, True)],
            (x.cummax(1), x.cummin(1), x.cumsum(1), x.cumprod(0), x[0, 0].sort(), x[:0].sort(0)),
        )

    assert_matches_cpu(program, x)


def test_order_statistics():
    def program(x):
        tops = [x.topk(3, largest=largest).values for largest in (True, False)]
        medians = x.median(1), x.nanmedian(1), x.median(), x.nanmedian(), x[:0].median()
        return tops, medians, x.kthvalue(7).values, x[1].mode(), x.logcumsumexp(1)

    assert_matches_cpu(program, AWKWARD)


def test_long_lines():
    def program(x, counts):
        return x.topk(50), x.t().topk(5, 0, False), counts.cumsum(0), x.cummax(1), (x > 0).cumsum(1)

    x = torch.randperm(100_000).view(2, -1).float() - 50_000
    assert_matches_cpu(program, x, torch.randint(2**40, (300_000,)))


def test_gradients():
    def program(x):
        picks = x.sort(0).values, x.topk(2).values, x.median(1).values, x.cummax(1).values
        return picks, x.cumsum(0), x.logcumsumexp(1)

    assert_matches_cpu(program, torch.randn(3, 5, requires_grad=True))


def test_searches():
    def program(x, many):
        ordered, sorter = x.sort()
        return (
            [torch.searchsorted(ordered, x, right=right) for right in (False, True)],
            (
                torch.searchsorted(x, x, sorter=sorter),
                torch.bucketize(2.5, many.long()[:9].sort()[0]),
            ),
            (torch.isin(x, x[0]), torch.isin(x, many, invert=True), torch.isin(3, x)),
            (many[8:].histc(7), many.histc(4, -1, 3)),
        )

    assert_matches_cpu(
        program, AWKWARD, torch.cat([AWKWARD[0].flip(0), torch.arange(90.0)]).nan_to_num(0, 9, -9)
    )
    assert_matches_cpu(torch.isin, AWKWARD, AWKWARD[0].repeat(10))


SIZED_BY_VALUES = {
    "nonzero": lambda x: x.nonzero(),
    "nonzero of nothing": lambda x: (x * 0).nonzero(),
    "nonzero of a scalar": lambda x: x[0, 0].nonzero(),
    "mask": lambda x: x[x > 1],
    "masked_select": lambda x: x.masked_select(x[0] > 0),
    "unique": lambda x: x.unique(return_inverse=True, return_counts=True),
    "unique with NaN": lambda x: (x / x).unique(return_counts=True),
    "unique rows": lambda x: x.unique(dim=0, return_inverse=True, return_counts=True),
    "unique_consecutive": lambda x: x.unique_consecutive(return_inverse=True, return_counts=True),
    "bincount": lambda x: x[0].bincount(x[1] / 2, minlength=2),
    "repeat_interleave": lambda x: x.repeat_interleave(x[0], dim=1),
    "equal": lambda x: torch.equal(x[0], x[2]),
    "allclose": lambda x: torch.allclose(x[0] * 1.0, x[1] * 1.0, atol=4),
}


@pytest.mark.parametrize("name", SIZED_BY_VALUES)
def test_one_host_read_and_no_fallback(name):
    x = torch.tensor([[3, 0, 1, 1], [0, 0, 2, 5], [3, 0, 1, 1], [0, 0, 1, 7]])
    result = SIZED_BY_VALUES[name](x.to(DEVICE))
    assert (lazytpu.metrics().host_reads, lazytpu.metrics().fallbacks) == (1, {})
    assert_same(result, SIZED_BY_VALUES[name](x))


def test_triangle_indices():
    def program(x):
        cases = [(4, 3, 0), (3, 5, -1), (3, 5, 2), (2, 2, 9), (0, 3, 0)]
        makers = torch.tril_indices, torch.triu_indices
        return [make(*case, device=x.device) for make in makers for case in cases]

    assert_matches_cpu(program, torch.ones(1))


@pytest.mark.filterwarnings("ignore::lazytpu.errors.FallbackWarning")
@pytest.mark.parametrize("dim", [0, 1])
def test_unique_slices_with_nan_are_in_eagers_order(dim):
    def unique(x):
        return x.unique(dim=dim, return_inverse=True, return_counts=True)

    x = torch.tensor([torch.nan, 0, 1, 2])[torch.randint(4, (40, 2))].movedim(0, dim)
    assert_matches_cpu(unique, x.nan_to_num())
    assert_matches_cpu(lambda x: x.unique_consecutive(True, True, dim), x)
    assert_same(unique(x.to(DEVICE)), unique(x))
    assert lazytpu.metrics().fallbacks == {"aten.unique_dim.default": 1}
