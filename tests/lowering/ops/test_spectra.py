"""`eigh`, `svd` and what is built on them, by LAPACK as on the CPU and in plain ops as on a TPU."""

import math

import pytest
import torch
from torch import linalg

import lazytpu
from lazytpu.execute import programs
from lazytpu.lowering.math import jacobi, lapack
from lazytpu.lowering.target import Target
from lazytpu.tape.tape import state
from tests.support import DEVICE, assert_matches_cpu, assert_same

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(params=["lapack", "jacobi"])
def either_method(request, monkeypatch):
    if request.param == "jacobi":
        monkeypatch.setattr(lapack, "serves", lambda *_: False)
        monkeypatch.setattr(jacobi, "_PIVOT", 6)  # so that small matrices have several blocks
    programs.forget()
    yield
    programs.forget()


def hard_matrices(size, dtype):
    """Hermitian, with eigenvalues that repeat, vanish, crowd, and span or leave the usual range."""
    steps, noise = torch.arange(size), torch.randn(size)
    spectra = [noise, steps % 3, steps < 2, 0 * noise, 1 + 1e-6 * noise, 0.1**steps]
    spectra = torch.stack([x.double() for x in (*spectra, 1e30 * noise, 1e-25 * noise)])
    q = linalg.qr(torch.randn(size, size, dtype=torch.promote_types(dtype, torch.float64))).Q
    return (q * spectra.unsqueeze(1) @ q.mH).to(dtype)


def assert_factorizes(a, u, values, vh, expected_values):
    allowed, count = 30 * torch.finfo(a.dtype).eps, values.shape[-1]
    a, u, values, vh = (x.cpu().cdouble() for x in (a, u, values, vh))
    norms = linalg.matrix_norm(a, 2)
    product = u[..., :count] * values.unsqueeze(-2) @ vh[..., :count, :]
    assert (linalg.matrix_norm(product - a, 2) <= allowed * norms).all()
    assert ((values - expected_values).abs().amax(-1) <= allowed * norms).all()
    for gram in (u.mH @ u, vh @ vh.mH):
        assert (gram - torch.eye(gram.shape[-1])).abs().max() <= allowed
    assert not lazytpu.metrics().fallbacks


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
def test_hard_matrices_are_factorized_to_rounding(dtype, either_method):
    a = hard_matrices(13, dtype)
    values, vectors = linalg.eigh(a.triu().to(DEVICE), "U")
    assert_factorizes(a, vectors, values, vectors.mH, linalg.eigvalsh(a.cdouble()))
    part, full = (a[:, :9], True) if dtype.is_complex else (a[..., :9], False)
    assert_factorizes(part, *linalg.svd(part.to(DEVICE), full), linalg.svdvals(part.cdouble()))


def test_functions_of_the_factors_and_their_gradients():
    def program(a, low_rank):
        u, singular, vh = linalg.svd(a, full_matrices=False)
        values, vectors = linalg.eigh(a.mT @ a)
        root = vectors * values.unsqueeze(-2) ** -0.25 @ vectors.mT
        ranks = linalg.matrix_rank(low_rank), linalg.pinv(low_rank)
        return u @ vh, singular, root, linalg.matrix_norm(a, "nuc"), linalg.cond(a), ranks

    a = torch.randn(2, 5, 3, requires_grad=True)
    assert_matches_cpu(program, a, torch.randn(4, 2) @ torch.randn(2, 5), **CLOSE)


@pytest.mark.parametrize("driver", ["gels", "gelsy", "gelsd"])
def test_least_squares(driver):
    def program(a, rhs):
        tall, wide = (
            linalg.lstsq(a, rhs, driver=driver),
            linalg.lstsq(a.mT, rhs[:, :3, 0], driver=driver),
        )
        return tall.solution, [x.detach() for x in (*tall, *wide)]

    a, rhs = torch.randn(2, 5, 3, requires_grad=True), torch.randn(2, 5, 2, requires_grad=True)
    assert_matches_cpu(program, a, rhs, **CLOSE)


def test_empty_and_single_elements():
    def program(empty, single):
        return linalg.eigh(empty[:, :, :0]), linalg.svdvals(empty), linalg.eigh(single)

    assert_matches_cpu(program, torch.ones(2, 0, 3), torch.tensor([[-2.0]]))


@pytest.mark.parametrize("fn", [linalg.eigvalsh, linalg.svdvals])
def test_nan_is_an_error_and_infinity_spoils_only_its_matrix(fn):
    a = torch.eye(3).repeat(2, 1, 1)
    a[0, 1, 0] = math.inf
    assert_same(fn(a.to(DEVICE)), torch.tensor([[math.nan] * 3, [1.0] * 3]))
    with pytest.raises(linalg.LinAlgError, match="non-finite"):
        fn(a.to(DEVICE) * 0).cpu()


def test_a_large_qr_follows_lapack():
    def program(a):
        return linalg.qr(a), linalg.qr(a, "complete"), linalg.qr(a.mT)

    assert_matches_cpu(program, torch.randn(2, 70, 66, dtype=torch.float64))


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_only_the_cpu_calls_lapack(platform):
    a = torch.eye(200).to(DEVICE)
    results = linalg.eigh(a), linalg.svd(a), linalg.qr(a)
    step = state.tape.take(with_shardings=False)
    texts = [programs.find(step, Target(x))[0].artifact.code.text for x in ("cpu", platform)]
    assert [text.count("custom_call") for text in texts] == [4, 0]
    del results


def test_a_changing_number_of_rows_shares_a_program():
    for rows in range(20, 27):
        if rows == 24:
            lazytpu.reset_metrics()
        assert_matches_cpu(linalg.svdvals, torch.randn(rows, 3))
    assert lazytpu.metrics().compiles == 0
