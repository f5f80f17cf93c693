"""Has torchvision resize a uint8 image as it does on the CPU.

On any other device it goes through float32, which gives other levels: up to 20 and more apart for
a bicubic filter.
"""

import functools
import inspect
import sys
from typing import Any

import torch

from lazytpu.patching import AnyFunc, When, changes, patch
from lazytpu.record.tensor import LazyTPUTensor

_FUNCTIONAL = "torchvision.transforms.v2.functional"


def _in_levels(resize: AnyFunc) -> AnyFunc:
    geometry, signature = sys.modules[resize.__module__], inspect.signature(resize)

    @functools.wraps(resize)
    def resize_image(image: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not (isinstance(image, LazyTPUTensor) and image.dtype == torch.uint8 and image.numel()):
            return resize(image, *args, **kwargs)
        (given := signature.bind(image, *args, **kwargs)).apply_defaults()
        _, size, mode, max_size, antialias = given.args
        mode, old = geometry._check_interpolation(mode), tuple(image.shape[-2:])
        new = geometry._compute_resized_output_size(old, size=size, max_size=max_size)
        if tuple(new) == old or not geometry._do_native_uint8_resize_on_cpu(mode):
            return resize(image, *args, **kwargs)
        batch = image.reshape(-1, *image.shape[-3:])
        resized = geometry.interpolate(batch, new, None, mode.value, False, None, bool(antialias))
        return resized.reshape(*image.shape[:-2], *new)

    resize_image.__prepare_scriptable__ = lambda: resize  # type: ignore[attr-defined]
    return resize_image


def _register(kernel: AnyFunc) -> None:
    """The package and its table of kernels hold the function that they were made with."""
    functional: Any = sys.modules[_FUNCTIONAL]
    functional.resize_image, utils = kernel, functional._utils
    kernels = utils._KERNEL_REGISTRY[functional.resize]
    kernels[torch.Tensor] = kernel
    kernels[utils.tv_tensors.Image] = utils._kernel_tv_tensor_wrapper(kernel)


patch(
    When.IMPORT,
    "torchvision's `resize_image`",
    changes.derive(f"{_FUNCTIONAL}:_geometry.resize_image", _in_levels),
    changes.call(
        f"{_FUNCTIONAL}:_geometry.resize_image", _register, lambda ours: _register(ours.__wrapped__)
    ),
    why="It resizes uint8 images in their own levels only on the CPU",
    test="libraries/test_torchvision.py::test_uint8_images_get_the_cpus_levels",
    waits_for_import=True,
    dispensable=True,
)
