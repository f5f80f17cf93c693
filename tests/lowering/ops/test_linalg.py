import pytest
import torch
import torch.nn.functional as F
from torch import fft, linalg

import lazytpu
from tests.support import DEVICE, assert_matches_cpu

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def conditioned(*shape, dtype=torch.float32):
    """Far from singular, and in need of pivoting."""
    return linalg.qr(torch.randn(shape, dtype=dtype)).Q.contiguous() * (torch.rand(shape[-1]) + 0.5)


def solves(a, rhs):
    factor = linalg.cholesky(a @ a.mH)
    return (
        (factor, torch.cholesky_solve(rhs, factor), linalg.solve(a, rhs), linalg.slogdet(a)),
        linalg.solve_triangular(factor, rhs.mT, upper=False, left=False),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
def test_solves_and_their_gradients(dtype):
    a, rhs = conditioned(2, 4, 4, dtype=dtype), torch.randn(4, 3, dtype=dtype)
    assert_matches_cpu(solves, a.requires_grad_(), rhs.requires_grad_(), **CLOSE)


def test_large_matrices_take_the_blocked_algorithms():
    a, rhs = conditioned(150, 150, dtype=torch.float64), torch.randn(150, 2, dtype=torch.float64)
    broken = torch.eye(150).index_fill(0, torch.tensor([99]), 0)
    assert_matches_cpu(
        lambda a, rhs, broken: (
            solves(a, rhs),
            linalg.lu_factor(a),
            linalg.cholesky_ex(broken).info,
        ),
        *(a, rhs, broken),
    )


@pytest.mark.parametrize("shape", [(2, 5, 3), (3, 5), (2, 0, 3)], ids=str)
def test_factors_follow_lapack(shape):
    def program(a):
        return linalg.lu(a), linalg.qr(a, "complete"), torch.geqrf(a)

    assert_matches_cpu(program, torch.randn(shape, dtype=torch.complex64), **CLOSE)


def test_determinant_gradients_in_either_memory_order():
    def program(a):
        return linalg.det(a), linalg.det(a.mT), linalg.slogdet(a[:2, :2]).logabsdet

    assert_matches_cpu(program, conditioned(3, 3).requires_grad_(), **CLOSE)


def test_singular_matrices():
    def program(a):
        return linalg.det(a), linalg.slogdet(a), linalg.inv_ex(a).info, linalg.lu_factor_ex(a)

    assert_matches_cpu(program, torch.tensor([[1.0, 2, 3], [2, 4, 6], [0, 0, 1]]))


@pytest.mark.parametrize(
    "fn", [linalg.cholesky, linalg.inv, lambda a: linalg.cholesky_ex(a, check_errors=True)]
)
def test_failure_is_reported_late_with_no_host_read(fn):
    fn(torch.ones(3, 3, device=DEVICE))
    assert lazytpu.metrics().host_reads == 0
    with pytest.raises(linalg.LinAlgError, match=r"(?s)(order|element) 2 .*test_linalg\.py"):
        lazytpu.mark_step(wait=True)


def test_matrix_exp():
    a = torch.randn(3, 4, 4) * torch.tensor([0.0, 0.1, 2]).view(3, 1, 1)
    assert_matches_cpu(linalg.matrix_exp, a.requires_grad_(), **CLOSE)


def test_fourier_transforms_and_their_gradients():
    def program(x, z):
        return (
            (fft.fft(x, 7, 0), fft.rfftn(x, norm="ortho"), fft.ihfft(x), fft.ifft2(z)),
            (fft.irfft(z, 6), fft.irfft2(z, (3, 7), norm="forward"), fft.hfft(z, dim=0)),
        )

    x, z = torch.randn(3, 6), torch.randn(3, 4, dtype=torch.complex64)
    assert_matches_cpu(program, x.requires_grad_(), z.requires_grad_(), **CLOSE)


def test_distances_and_their_gradients():
    def program(x, y):
        return [(torch.cdist(x, y, p), F.pdist(y, p)) for p in (0, 0.5, 1, 2, 3, torch.inf)]

    y = torch.randn(4, 3)
    x = torch.cat([torch.randn(2, 1, 3), y[:2, None]], 1)  # some distances are zero
    assert_matches_cpu(program, x.requires_grad_(), y.requires_grad_(), **CLOSE)
