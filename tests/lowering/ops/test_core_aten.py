"""Every op that PyTorch tags as Core ATen runs on the device, and gives eager CPU's answer."""

import torch
from torch import rand, randn, tensor

import lazytpu
from tests.support import DEVICE, assert_same, to_device

aten = torch.ops.aten
#: They are compared by shape and dtype.
UNPREDICTABLE = ("empty", "empty_strided", "rand", "randn", "randperm", "native_dropout")


def core_ops():
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        if namespace == "aten":
            op = getattr(getattr(aten, packet), overload or "default")
            if torch.Tag.core in op.tags:
                yield op


def arguments_by_op():
    """For the ops whose arguments do not follow from their schemas."""
    x, line, image, volume = randn(3, 4), randn(2, 3, 6), randn(2, 4, 6, 6), randn(1, 2, 4, 4, 4)
    rows, index = tensor([2, 0]), tensor([[1, 0], [2, 3]])
    channel, kernel, pooled = rand(4) + 1, randn(4, 4, 3, 3), randn(2, 4, 3, 3)
    window, ones, zeros, every = [2, 2], [1, 1], [0, 0], [True] * 3
    convolution = (ones, ones, ones, False, zeros, 1)
    groups = (2, 4, 36, 2)
    winners = aten.max_pool2d_with_indices(image, window)[1]
    table = {
        "_adaptive_avg_pool2d upsample_nearest2d": (image, [4, 5]),
        "_adaptive_avg_pool2d_backward": (randn(2, 4, 4, 5), image),
        "_adaptive_avg_pool3d avg_pool3d max_pool3d_with_indices": (volume, [2, 3, 2]),
        "_cdist_forward": (x, randn(2, 4), 1.5, None),
        "_embedding_bag": (x, tensor([0, 2, 1]), tensor([0, 1])),
        "_fft_c2r": (randn(3, 3, dtype=torch.complex64), [1], 0, 4),
        "_fft_r2c": (x, [1], 0, True),
        "_local_scalar_dense": (tensor(2.5),),
        "_log_softmax _softmax": (x, 1, False),
        "_native_batch_norm_legit": (image, channel, channel, rand(4), rand(4), True, 0.1, 1e-5),
        "_native_batch_norm_legit.no_stats": (image, channel, channel, True, 0.1, 1e-5),
        "_native_batch_norm_legit_no_training": (image, None, None, channel, channel, 0.1, 1e-5),
        "adaptive_avg_pool1d avg_pool1d": (line, [4]),
        "addmm": (channel, x, randn(4, 4)),
        "any.dim cumsum max min prod.dim_int squeeze.dim sym_size sym_stride unsqueeze": (x, 1),
        "arange": (1, 7, 2),
        "as_strided": (x, [2, 2], [1, 3], 1),
        "avg_pool2d max_pool2d_with_indices": (image, window),
        "avg_pool2d_backward": (pooled, image, window, window, zeros, False, True, None),
        "bmm": (line, randn(2, 6, 2)),
        "cat": ([x, x],),
        "clamp": (x, -0.5, 0.5),
        "clamp.Tensor": (x, -channel / 4, channel / 4),
        "col2im": (randn(1, 4, 4), [3, 3], window, ones, zeros, ones),
        "constant_pad_nd reflection_pad1d": (line, [1, 2]),
        "convolution": (image, kernel, channel, *convolution),
        "convolution_backward": (image, image, kernel, [4], *convolution, every),
        "embedding": (x, rows),
        "embedding_dense_backward": (x, tensor([1, 1, 0]), 5, -1, False),
        "empty rand randn": ([2, 3],),
        "empty_strided": ([2, 3], [1, 2]),
        "expand repeat": (x, [2, 3, 4]),
        "flip mean.dim squeeze.dims sum var.dim": (x, [1]),
        "full": ([2], 1.5),
        "gather": (x, 1, index),
        "grid_sampler_2d": (image, rand(2, 3, 3, 2), 0, 0, False),
        "index": (x, [None, index]),
        "index_put": (x, [rows], channel),
        "index_select": (x, 0, rows),
        "masked_scatter": (x, x > 0, randn(12)),
        "max_pool2d_with_indices_backward": (
            *(pooled, image, window, window, zeros, ones, False, winners),
        ),
        "mm": (x, randn(4, 2)),
        "native_dropout": (x, 0.5, True),
        "native_group_norm": (image, channel, channel, *groups, 1e-5),
        "native_group_norm_backward": (
            *(randn(2, 4, 6, 6), image, rand(2, 2), rand(2, 2), channel, *groups, every),
        ),
        "native_layer_norm": (x, [4], channel, channel, 1e-5),
        "native_layer_norm_backward": (x, x, [4], rand(3, 1), rand(3, 1), channel, channel, every),
        "permute": (x, [1, 0]),
        "randperm scalar_tensor": (5,),
        "reflection_pad2d replication_pad2d": (image, [1, 2, 0, 1]),
        "reflection_pad3d replication_pad3d": (volume, [1, 2, 0, 1, 1, 1]),
        "resize_ view": (x.clone(), [2, 6]),
        "scatter scatter_add": (x, 1, index, x),
        "scatter.value": (x, 1, index, 2.0),
        "scatter_reduce": (x, 1, index, x, "amax"),
        "select": (x, 1, 2),
        "select_scatter": (x, channel, 0, 1),
        "slice_scatter": (x, randn(3, 2), 1, 0, 4, 2),
        "split_with_sizes": (x, [1, 2]),
        "topk": (x, 2),
        "upsample_bilinear2d": (image, [4, 9], False, None),
        "upsample_nearest2d.vec": (image, [4, 9], None),
        "where": (x > 0, x, channel),
    }
    return {name: args for names, args in table.items() for name in names.split()}


def call(op, table):
    """The op's arguments and keywords."""
    name, required = str(op).removeprefix("aten."), {}
    for argument in op._schema.arguments:
        if str(argument.type) == "Tensor":
            required[argument] = (rand(3, 4) * 9).long() if "bitwise" in name else rand(3, 4) * 2
        elif not argument.has_default_value():
            required[argument] = "floor" if argument.name == "rounding_mode" else 3
    args = tuple(value for argument, value in required.items() if not argument.kwarg_only)
    kwargs = {argument.name: value for argument, value in required.items() if argument.kwarg_only}
    return table.get(name, table.get(name.partition(".")[0], args)), kwargs


def test_every_core_op_runs_on_the_device():
    table, actual, expected = arguments_by_op(), {}, {}
    for op in core_ops():
        args, kwargs = call(op, table)
        moved, moved_kwargs = to_device((args, kwargs))
        if any(argument.name == "device" for argument in op._schema.arguments):
            moved_kwargs["device"] = torch.device(DEVICE)
        actual[op] = op(*moved, **moved_kwargs)
        expected[op] = op(
            *torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, args), **kwargs
        )
    assert len(actual) > 180
    assert lazytpu.metrics().fallbacks == {}

    wrong = {}
    for op, want in expected.items():
        got = actual[op]
        if op.overloadpacket.__name__ in UNPREDICTABLE:
            got, want = (torch.utils._pytree.tree_map(torch.zeros_like, x) for x in (got, want))
        elif op is aten._embedding_bag.default:  # the other results differ between CPU and CUDA
            got, want = got[0], want[0]
        try:
            assert_same(got, want, rtol=1e-4, atol=1e-4)
        except AssertionError as error:
            wrong[str(op)] = str(error)
    assert wrong == {}
