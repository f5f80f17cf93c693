"""Sparse tensors on the device: how they get there, their ops, and what is left to the CPU."""

import copy
import io
import pickle

import pytest
import torch
from torch.utils import _pytree as pytree

import lazytpu
from lazytpu.errors import FallbackWarning
from lazytpu.lowering.ops import sparse as rules
from lazytpu.parallel import shard_batch
from tests.support import DEVICE, assert_matches_cpu, assert_same, to_device

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
LAYOUTS = {
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "hybrid": lambda x: x.to_sparse(1),
    "blocks": lambda x: x.to_sparse_bsr((1, 2)),
}


def matrix(layout="coo"):
    return LAYOUTS[layout](torch.randn(5, 4) * (torch.rand(5, 4) > 0.5))


def with_duplicates():
    return torch.sparse_coo_tensor([[3, 0, 3, 1, 4], [1, 2, 1, 0, 3]], torch.randn(5), (5, 4))


def assert_equivalent(program, *args):
    """Sparse results and gradients may list their entries otherwise."""

    def run(inputs):
        results = pytree.tree_leaves(program(*inputs))
        if leaves := [x for x in inputs if x.requires_grad]:
            losses = [x.to_dense().sin().sum() for x in results]
            results += [
                torch.autograd.grad(x, leaves, retain_graph=True, allow_unused=True) for x in losses
            ]
        return results

    def dense(x):
        return x.layout, x.detach().cpu().to_dense()

    both = run(to_device(args)), run(args)
    assert_same(*pytree.tree_map_only(torch.Tensor, dense, both))
    assert not lazytpu.metrics().fallbacks


@pytest.mark.parametrize("layout", LAYOUTS)
def test_round_trip(layout):
    host = matrix(layout)
    x = host.to(DEVICE)
    assert (x.device.type, x.layout, x._nnz()) == (DEVICE, host.layout, host._nnz())
    for each in (x, copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        assert each.device == x.device
        torch.testing.assert_close(each.cpu(), host)
    assert lazytpu.metrics().compiles <= 1 and "nnz=" in repr(x)


@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_files_open_on_the_cpu(layout):
    host, file = matrix(layout), io.BytesIO()
    torch.save(host.to(DEVICE), file)
    assert b"lazytpu" not in file.getvalue()
    for place in ("cpu", DEVICE):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=place)
        assert loaded.device.type == place
        torch.testing.assert_close(loaded.cpu(), host)


@pytest.mark.parametrize("inference", [False, True])
def test_indices_are_validated(inference):
    def validate(*columns):
        indices, values = torch.tensor([[0, 0], columns]).to(DEVICE), torch.ones(2).to(DEVICE)
        torch._validate_sparse_coo_tensor_args(indices, values, (2, 2), True)

    with torch.inference_mode(inference):
        validate(0, 1)
        for columns, message in ((1, 1), "is_coalesced"), ((0, 2), "inconsistent with indices"):
            with pytest.raises(RuntimeError, match=message):
                validate(*columns)


def test_coalescing_and_conversions_give_the_cpus_entries(tpu_lint):
    def program(x, dense):
        both = x.coalesce(), dense.to_sparse_csc()
        return both, x.to_sparse_csr(), both[1].to_sparse_csr(), dense.to_sparse(1), x.to_dense()

    assert_matches_cpu(program, with_duplicates(), matrix().to_dense())


@pytest.mark.parametrize("make", [with_duplicates, lambda: matrix("csr")], ids=["coo", "csr"])
def test_products_and_their_gradients(make, tpu_lint, poisoning):
    def program(a, x, y):
        return (
            torch.sparse.mm(a, x),
            torch.sparse.addmm(y, a, x, beta=2, alpha=3),
            y.t() @ a.detach(),
        )

    inputs = make(), torch.randn(4, 3), torch.randn(5, 3)
    assert_equivalent(program, *(x.requires_grad_() for x in inputs))


def test_a_long_product_goes_part_by_part(monkeypatch, poisoning):
    monkeypatch.setattr(rules, "_MOST_TERMS", 14)
    assert_equivalent(torch.mm, with_duplicates(), torch.randn(4, 7))


def test_sums_and_softmax_and_their_gradients(tpu_lint, poisoning):
    def program(a):
        return torch.sparse.sum(a, 1), torch.sparse.sum(a), torch.sparse.softmax(a, 1), a * a.sum()

    assert_equivalent(program, matrix().requires_grad_())


def test_sampled_and_reduced_products_and_their_gradients():
    def program(a, x, y):
        sampled = torch.sparse.sampled_addmm(a, y, x.t(), beta=0.5)
        return sampled, torch.sparse.mm(a, x, "mean"), torch.sparse.mm(a, x, "amax")

    inputs = matrix("csr"), torch.randn(4, 3), torch.randn(5, 3)
    assert_equivalent(program, *(x.requires_grad_() for x in inputs))


def test_arithmetic_and_selection():
    def program(a, c, dense, index):
        shared = a.clone()
        shared.data.mul_(2)
        sums = a - c, dense.add(a, alpha=2), c.clone().add_(c), c.to_sparse_csr().sum(1, True)
        products = (
            a * c,
            dense[0] * a,
            a @ c.t(),
            torch.stack([a, c]).bmm(dense[:4].expand(2, 4, 4)),
        )
        return shared, sums, products, dense.sparse_mask(c), a.index_select(0, index), a.abs() / 2

    assert_equivalent(
        program, with_duplicates(), matrix(), torch.randn(5, 4), torch.tensor([3, -1, 3])
    )


def test_views_of_the_values_write_through():
    def program(a):
        a = a.clone()
        rows = a.to_sparse_csr()
        columns, again = rows.to_sparse_csc(), rows.to_sparse()
        rows.values()[:2] = 7
        a.values().view(-1, 1)[-1].neg_()
        return a, rows, columns, again

    assert_equivalent(program, matrix())
    assert_equivalent(lambda a: a.values()[1:], matrix("csr").requires_grad_())


def test_loaders_and_graphs_take_them():
    batches = [(matrix(), matrix("csr"))] * 2
    assert_same(list(lazytpu.DeviceLoader(batches)), batches)
    assert_same(shard_batch(batches, lazytpu.Mesh({"data": 4})), batches)
    assert "mul" in str(lazytpu.graph(matrix().to(DEVICE) * 2))


def test_what_has_no_kernel_is_a_counted_fallback():
    host = matrix("blocks")
    with pytest.warns(FallbackWarning, match="blocks"):
        assert_same(host.to(DEVICE).to_dense(), host.to_dense())
    assert lazytpu.metrics().fallbacks == {"aten._to_dense.default": 1}


def test_bad_calls_are_refused():
    a, x = matrix().to(DEVICE), torch.ones(4, 2, device=DEVICE)
    for call, message in [
        (lambda: matrix() @ x, "same device"),
        (lambda: a @ x.cpu(), "same device"),
        (lambda: a @ x.t(), "cannot be multiplied"),
        (lambda: a @ x.double(), "one dtype"),
        (lambda: a.cos(), "aten::cos"),
        (lambda: a.clamp_(min=1), "holds zero"),
        (
            lambda: (torch.sparse_coo_tensor([[0], [9]], [1.0], (2, 4)).to(DEVICE) @ x).cpu(),
            "9 is out",
        ),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
    assert_same(a @ x, a.cpu() @ x.cpu())
