"""`torch.autocast("lazytpu")`, with the op lists that PyTorch has for CUDA.

The lists also name the composite ops that lead to CUDA's entries. Under `inference_mode` those
reach the device whole, and their parts are not seen here.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch._ops import OpOverload

from lazytpu.patching import When, changes, patch
from lazytpu.record.tensor import DEVICE_TYPE, LazyTPUTensor
from lazytpu.untraced import untraced

LOWER_PRECISION = """
    _convolution _convolution_mode conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d
    conv_transpose3d convolution prelu addmm addmv addr matmul linalg_matmul einsum mm mv
    linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell
    _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell lstm gru rnn_tanh rnn_relu
    scaled_dot_product_attention _native_multi_head_attention
"""
FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus
    layer_norm native_layer_norm rms_norm group_norm frobenius_norm nuclear_norm cosine_similarity
    poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d nll_loss_nd cross_entropy_loss
    hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
    multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
    binary_cross_entropy binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa
    prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm linalg_norm sum
    norm
"""
if torch.__version__ >= "2.14":
    FLOAT32 += "linalg_matrix_sqrth"
WIDEST = (
    "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"
)

_KEY = "AutocastPrivateUse1"
_AUTOCAST = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))


def _is_eligible(value: Any) -> bool:
    # By device and not by class, because torch.compile and torch.func bring their own tensors.
    ours = isinstance(value, LazyTPUTensor) or (
        isinstance(value, torch.Tensor) and value.device.type == DEVICE_TYPE
    )
    return ours and value.is_floating_point() and value.dtype != torch.float64


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_cast(item, dtype) for item in value]
    return value.to(dtype) if _is_eligible(value) and value.dtype != dtype else value


def _dtype_for(op_list: str, args: tuple[Any, ...]) -> torch.dtype:
    lower = torch.get_autocast_dtype(DEVICE_TYPE)
    if op_list is WIDEST and all(x.dtype == lower for x in args if _is_eligible(x)):
        return lower
    return lower if op_list is LOWER_PRECISION else torch.float32


@untraced
def _kernel(func: OpOverload, op_list: str, dtype_at: int, /, *args: Any, **kwargs: Any) -> Any:
    """`dtype_at` is the position of the `dtype` argument. A call that gives one is not cast."""
    given = args[dtype_at] if dtype_at < len(args) else kwargs.get("dtype")
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        if given is None:
            dtype = _dtype_for(op_list, args)
            args = tuple(_cast(arg, dtype) for arg in args)
            kwargs = {name: _cast(value, dtype) for name, value in kwargs.items()}
        return func(*args, **kwargs)


def _overloads(names: str) -> Iterator[OpOverload]:
    """The overloads that return a new tensor. Autocast leaves in-place and `out=` calls alone."""
    for name in names.split():
        packet = changes.find(f"torch:ops.aten.{name}")
        for overload in packet.overloads():
            func = getattr(packet, overload)
            by_name = any("Dimname" in str(a.real_type) for a in func._schema.arguments)
            known = torch._C._dispatch_has_kernel(func.name())
            if known and not (func._schema.is_mutable or by_name):
                yield func


def _kernels() -> changes.Kernels:
    kernels = {}
    for op_list in (LOWER_PRECISION, FLOAT32, WIDEST):
        for func in _overloads(op_list):
            names = [*(argument.name for argument in func._schema.arguments), "dtype"]
            kernels[func] = functools.partial(_kernel, func, op_list, names.index("dtype"))
    return kernels


patch(
    When.IMPORT,
    "Autocast for the device falls through, and defaults to bfloat16",
    changes.fallback(_KEY, torch.library.fallthrough_kernel),
    changes.call(
        "torch:set_autocast_dtype",
        lambda set_dtype: set_dtype(DEVICE_TYPE, torch.bfloat16),
        lambda set_dtype: set_dtype(DEVICE_TYPE, torch.float16),
    ),
    why="Ops that are on no list must pass",
    test="device/autocast/test_autocast.py::test_default_is_bfloat16_and_gradients_stay_float32",
)
patch(
    When.FIRST_USE,
    "Autocast kernels for the device",
    changes.kernels(_KEY, _kernels),
    why="They follow CUDA's op lists",
    test="device/autocast/test_autocast.py::test_result_dtypes_follow_cuda",
)
