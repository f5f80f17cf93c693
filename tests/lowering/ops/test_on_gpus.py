"""XLA's GPU compiler accepts the rules that loop, sort and scatter."""

import pytest
import torch
import torch.nn.functional as F

import lazytpu
from lazytpu.lowering import vision_ops
from lazytpu.record.handlers import torchvision as vision
from tests.support import DEVICE, needs_gpu_compiler

pytestmark = [needs_gpu_compiler, pytest.mark.filterwarnings("ignore:Sparse")]


def given(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).to(DEVICE)


def spectra():
    return *torch.linalg.eigh(given(300, 300)), *torch.linalg.svd(given(2, 200, 140))


def suppression():
    return vision_ops.suppress(given(1000, 4), given(1000), 0.5)


def regions():
    x, rois, options = given(2, 49, 32, 32), given(50, 5), (0.25, 7, 7)
    means = vision.roi_align(x, rois, *options, -1, True)
    maxima, places = vision.roi_pool(x, rois, *options)
    return (
        vision.roi_align_backward(means, rois, *options, *x.shape, -1, True),
        vision.roi_pool_backward(maxima, rois, places, *options, *x.shape),
        *vision.ps_roi_align(x, rois, *options, 2),
    )


def deformable():
    shapes = (2, 8, 16, 16), (4, 8, 3, 3), (2, 18, 16, 16), (2, 9, 16, 16), (4,)
    operands = *(given(*shape) for shape in shapes), 1, 1, 1, 1, 1, 1, 1, 1, True
    return vision.deform_conv2d_backward(vision.deform_conv2d(*operands), *operands)


def levels():
    images = given(2, 3, 64, 48, dtype=torch.uint8)
    resized = F.interpolate(images, (20, 70), mode="bicubic", antialias=True)
    return [(resized * 0.7 + 9).to(torch.uint8)]


def sparse():
    a, x = torch.eye(600).to_sparse().to(DEVICE), given(600, 2**15).requires_grad_()
    rows = a.to_sparse_csr().requires_grad_()
    products = torch.sparse.mm(rows, x), torch.sparse.mm(rows, x[:, :8], "amax")
    grads = torch.autograd.grad(sum(y.sum() for y in products), [rows, x])
    return *grads, torch.sparse.softmax(a, 1), x[:, :600].detach().sparse_mask(a).to_dense()


def segments():
    lengths = given(4, dtype=torch.int64)
    pooled = torch.segment_reduce(given(4, 8), "max", lengths=lengths)
    return pooled, *torch.histogram(given(99), 5)


@pytest.mark.parametrize(
    "program", [spectra, suppression, regions, deformable, levels, sparse, segments]
)
def test_it_compiles_with_no_lapack_call(program):
    report = lazytpu.graph(*program()).compile_for("h100")
    assert report.fits and "lapack" not in report.hlo()
    assert not lazytpu.metrics().fallbacks
