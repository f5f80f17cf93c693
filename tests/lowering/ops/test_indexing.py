import pytest
import torch
import torch.nn.functional as F

import lazytpu
from tests.support import assert_matches_cpu, assert_same, to_device

DTYPES = [torch.float32, torch.int64, torch.bool, torch.bfloat16, torch.complex64]


def sample(*shape, dtype=torch.float32):
    """Small whole numbers, so that no order of summation changes a result."""
    x = torch.randint(0 if dtype == torch.bool else -3, 2 if dtype == torch.bool else 4, shape)
    return x.to(dtype).requires_grad_(dtype == torch.float32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_reads_and_writes_by_index(dtype):
    def program(x, v, i, j):
        written = x.clone()
        written[i, :, j] = v[0]
        return (
            (x[i], x[:, i, j], x[i, :, j], x[i[:, None], :, j], x[..., i.int()], x[i[:0]], written),
            (
                x.index_put((i.abs() // 2, j), v[0, 0], accumulate=True),
                x.take(i),
                x.put(i, v[0, :3]),
            ),
            (x.index_select(-1, j), x.index_fill(1, i, 1), x[0, 0, 0].index_select(0, j[:1])),
            (x.index_add(1, j // 2, x[:, :3], alpha=1), x.index_copy(2, j, x[..., 1:4])),
        )

    indices = torch.tensor([-1, 0, 2]), torch.tensor([0, 3, 1])
    assert_matches_cpu(program, sample(4, 4, 5, dtype=dtype), sample(2, 4, dtype=dtype), *indices)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.uint8], ids=str)
def test_scatter_reductions(dtype):
    def program(x, source, index):
        return [
            (
                x.scatter_reduce(1, index, source, how, include_self=include),
                x.index_reduce(
                    1, index[0], source, how.replace("sum", "mean"), include_self=include
                ),
            )
            for how in ("sum", "prod", "mean", "amax", "amin")
            for include in (True, False)
        ]

    index = torch.tensor([[0, 0, 3, 1], [2, 2, 2, 0]])
    x, source = sample(2, 5, dtype=dtype).detach(), sample(2, 4, dtype=dtype).detach()
    assert_matches_cpu(program, x, source, index)


def test_scatter_extremes_keep_nan():
    x, index = torch.tensor([1.0, torch.nan, 3.0]), torch.tensor([0, 1, 2])
    assert_matches_cpu(
        lambda x, i: [x.flip(0).scatter_reduce(0, i.roll(1), x, how) for how in ("amax", "amin")],
        x,
        index,
    )


def test_one_mask_writes_with_no_host_read():
    def program(x, mask, values):
        results = [x.clone() for _ in range(4)]
        results[0][mask] = 5
        results[1][:, mask[0]] = values[:2]
        results[2][mask] = values
        results[3][host_mask] = values[:3]
        return results, x.index_put((mask,), values, True), x.masked_scatter(mask, values)

    mask = torch.tensor([[True, False, True], [False, True, True]])
    host_mask, args = mask[:, 0], (sample(2, 3), mask, sample(4))
    program(*to_device(args))
    assert lazytpu.metrics().host_reads == 0
    assert_matches_cpu(program, *args)


def test_masks_mix_with_indices_from_the_cpu():
    x, mask, index = (
        sample(3, 4, 2).detach(),
        torch.tensor([True, False, True]),
        torch.tensor([1, 0]),
    )

    def program(x, mask):
        written = x.clone()
        written[mask, :, index] = 9
        return x[mask, index], x[index], x[:, [0, -1]], x[x > 0], written

    assert_matches_cpu(program, x, mask)


def test_changing_numbers_do_not_recompile():
    def program(x, index, i):
        return (
            x.index_fill(0, index, i + 0.5).index_add(0, index, x[:1], alpha=i),
            x.scatter(1, index[None], i * 2.0).select_scatter(x[0], 0, i - 6),
            x.slice_scatter(x[:2], 0, i, i + 3, 2).kthvalue(i + 1, 0).values,
        )

    args = sample(9, 3).detach(), torch.tensor([1])
    for i in range(6):
        if i == 3:
            lazytpu.reset_metrics()
        assert_same(program(*to_device(args), i), program(*args, i))
    assert lazytpu.metrics().compiles == 0


BAD_CALLS = {
    "index": lambda x, i: x[:, i],
    "index, too negative": lambda x, i: x[-i],
    "index, beyond int32": lambda x, i: x[i * 2**32],
    "index_put": lambda x, i: x.index_put_((i,), x[0].clone()),
    "gather": lambda x, i: x.gather(1, i[None]),
    "scatter": lambda x, i: x.scatter_(0, i[None], 1.0),
    "index_select": lambda x, i: x.index_select(0, i),
    "index_select, columns": lambda x, i: x.index_select(1, i),
    "index_select, negative": lambda x, i: x[0].index_select(0, i[:1] - 1),
    "index_add": lambda x, i: x.index_add_(0, i, x[:2].clone()),
    "index_add, vector": lambda x, i: x[0].index_add_(0, i, x[1, :2].clone()),
    "index_add, scaled": lambda x, i: x.index_add_(0, i, x[:2].clone(), alpha=2),
    "index_add, large and misshapen": lambda x, i: x.repeat(9000, 1).index_add(0, i, x[:1]),
    "index_select, large by floats": lambda x, i: x.repeat(9000, 1).index_select(0, i.float()),
    "index_copy": lambda x, i: x.index_copy_(0, i, x[:2].clone()),
    "index_fill": lambda x, i: x.index_fill_(0, i, 1),
    "index_reduce": lambda x, i: x.index_reduce_(0, i, x[:2].clone(), "prod"),
    "take": lambda x, i: x.take(i * 9),
    "put": lambda x, i: x.put_(i * 9, x[0, :2].clone()),
    "one_hot": lambda x, i: F.one_hot(i, 3),
    "one_hot, negative": lambda x, i: F.one_hot(-i),
    "mask of another shape": lambda x, i: x[i > 0],
    "too few values for a mask": lambda x, i: x.index_put_((x < 9,), x[0].clone()),
    "masked_scatter": lambda x, i: x.masked_scatter_(x < 9, x[0].clone()),
    "assert": lambda x, i: torch._assert_async(i[0]),
    "repeats": lambda x, i: i.repeat_interleave(i, output_size=3),
    "bag": lambda x, i: F.embedding_bag(i[None], x),
    "bag offsets": lambda x, i: F.embedding_bag(i * 0, x, i.flip(0)),
    "renorm": lambda x, i: torch.embedding_renorm_(x, i, 1.0, 2.0),
    "multinomial": lambda x, i: (x * 0).multinomial(1),
    "float index": lambda x, i: x[i.float()],
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_values_raise_as_on_the_cpu(name):
    args = sample(3, 4).detach(), torch.tensor([0, 7])
    x, index = to_device(args)
    with pytest.raises((IndexError, RuntimeError)) as expected:
        BAD_CALLS[name](*args)
    with pytest.raises(expected.type) as raised:
        BAD_CALLS[name](x, index)
        lazytpu.mark_step(wait=True)
    assert raised.type is expected.type
    assert x.cpu().isfinite().all()


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bags(mode):
    def program(table, index, offsets, weights):
        weights = weights if mode == "sum" else None
        return (
            F.embedding_bag(index, table, offsets, mode=mode, per_sample_weights=weights),
            F.embedding_bag(index, table, offsets, mode=mode, include_last_offset=True),
            F.embedding_bag(index.view(2, 3), table, mode=mode, padding_idx=2),
        )

    index, offsets = torch.tensor([2, 2, 2, 0, 4, 0]), torch.tensor([0, 2, 2, 6])
    assert_matches_cpu(program, sample(5, 3), index, offsets, sample(6))
