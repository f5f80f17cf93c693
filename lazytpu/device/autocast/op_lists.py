"""`torch.autocast("lazytpu")`, with the op lists that PyTorch has for CUDA.

The lists also name the composite ops that lead to CUDA's entries. Under `inference_mode` those
reach the device whole, and their parts are not seen here.
"""

import functools
from collections.abc import Callable, Iterator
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
"""
if torch.__version__ >= "2.14":
    FLOAT32 += "linalg_matrix_sqrth"
FLOAT32_UNLESS_DTYPE = """
    prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm linalg_norm sum
    norm
"""
WIDEST = (
    "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"
)

_KEY = "AutocastPrivateUse1"
_AUTOCAST = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))

Policy = Callable[[tuple[Any, ...]], torch.dtype | None]
"""From a call's arguments, the dtype to cast them to, if any."""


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


def _lower(values: tuple[Any, ...]) -> torch.dtype:
    return torch.get_autocast_dtype(DEVICE_TYPE)


def _float32(values: tuple[Any, ...]) -> torch.dtype:
    return torch.float32


def _float32_unless_dtype(position: int | None, values: tuple[Any, ...]) -> torch.dtype | None:
    has_dtype = position is not None and len(values) > position and values[position] is not None
    return None if has_dtype else torch.float32


def _widest(values: tuple[Any, ...]) -> torch.dtype:
    lower = _lower(values)
    narrow = all(value.dtype == lower for value in values if _is_eligible(value))
    return lower if narrow else torch.float32


@untraced
def _kernel(func: OpOverload, policy: Policy, /, *args: Any, **kwargs: Any) -> Any:
    dtype = None if kwargs.get("dtype") is not None else policy(args)
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        if dtype is not None:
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


def _policies() -> Iterator[tuple[OpOverload, Policy]]:
    for names, policy in ((LOWER_PRECISION, _lower), (FLOAT32, _float32), (WIDEST, _widest)):
        yield from ((func, policy) for func in _overloads(names))
    for func in _overloads(FLOAT32_UNLESS_DTYPE):
        arguments = enumerate(func._schema.arguments)
        position = next((i for i, argument in arguments if argument.name == "dtype"), None)
        yield func, functools.partial(_float32_unless_dtype, position)


def _kernels() -> changes.Kernels:
    return {func: functools.partial(_kernel, func, policy) for func, policy in _policies()}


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
