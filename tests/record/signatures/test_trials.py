"""A trial gives a kernel only what its caller could, and is not heard."""

import threading
import warnings

import pytest
import torch
import torch.nn.functional as F

from lazytpu.record.dispatch import entry_for
from lazytpu.record.host import silently
from lazytpu.record.signatures import miniatures, stand_ins, trials
from tests.forked import run_script
from tests.support import DEVICE, assert_matches_cpu

aten = torch.ops.aten


@pytest.fixture
def tried(monkeypatch):
    """For each trial, the op's name and its arguments, with the stand-ins among them."""
    calls, run = [], trials._run

    def spy(entry, args, kwargs, device, operands):
        if device == "cpu":
            calls.append((entry.name, args, [x.clone() for x in operands]))
        return run(entry, args, kwargs, device, operands)

    monkeypatch.setattr(trials, "_run", spy)
    return calls


POOLS = {
    "adaptive 2-d": (2, lambda x: F.adaptive_max_pool2d(x, 1)),
    "adaptive 3-d": (3, lambda x: F.adaptive_max_pool3d(x, 1)),
    "1-d": (1, lambda x: F.max_pool1d(x, 1, return_indices=True)[0]),
    "2-d": (2, lambda x: F.max_pool2d(x, 3, padding=1)),
    "3-d": (3, lambda x: F.max_pool3d(x, 1)),
    "fractional": (2, lambda x: F.fractional_max_pool2d(x, 1, 1)),
}


@pytest.mark.parametrize("name", POOLS)
def test_indices_into_one_pixel_are_in_range(name, tried):
    rank, pool = POOLS[name]
    assert_matches_cpu(pool, torch.randn(3, 13, *[1] * rank, requires_grad=True))
    indices = [x for op, _, given in tried if "backward" in op for x in given[2:]]
    assert indices and not any(x.any() for x in indices)


def test_pivots_count_from_one(tried):
    factors, pivots = torch.linalg.lu_factor(torch.randn(13, 1, 1))
    assert_matches_cpu(torch.linalg.lu_solve, factors, pivots, torch.randn(13, 1, 2))
    assert [given[1].unique().tolist() for op, _, given in tried if "lu_solve" in op] == [[1]]


def test_an_integer_operand_of_unknown_role_has_no_stand_in():
    weight, integers = torch.ones(3, 2), torch.zeros(2, dtype=torch.int64)
    assert stand_ins.exist_for(entry_for(aten.embedding.default), (weight, integers), {})
    bag = entry_for(aten._embedding_bag.default)
    assert not stand_ins.exist_for(bag, (weight, integers, integers), {})


def test_an_extension_has_no_stand_ins():
    @torch.library.custom_op("lazytpu_tests::rows_at", mutates_args=())
    def rows_at(x: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        return x[places.long()]

    entry = entry_for(torch.ops.lazytpu_tests.rows_at.default)
    assert not stand_ins.exist_for(entry, (torch.ones(1), torch.zeros(1)), {})


def test_only_kernels_that_check_their_sizes_take_any():
    checked = aten.mm, aten.linalg_qr, aten.avg_pool2d, aten.convolution, aten.native_layer_norm
    trusting = (
        aten._fft_c2r,
        aten.mkldnn_convolution,
        aten.avg_pool2d_backward,
        aten._pdist_backward,
    )
    verdicts = [miniatures.takes_any_sizes(entry_for(op.default)) for op in checked + trusting]
    assert verdicts == [True] * len(checked) + [False] * len(trusting)


def test_attention_is_not_tried_with_heads_that_do_not_divide(tried):
    q, k = torch.ones(2, 32, 40, 16, device=DEVICE), torch.ones(2, 8, 40, 16, device=DEVICE)
    F.scaled_dot_product_attention(q, k, k, enable_gqa=True)
    assert all(x[0].shape[1] % x[1].shape[1] == 0 for op, _, x in tried if "attention" in op)


def test_attention_is_tried_with_adjacent_features(tried):
    def attend(x):
        return F.scaled_dot_product_attention(x.mT, x[:, :, :1].expand_as(x).mT, x.mT)

    assert_matches_cpu(attend, torch.randn(2, 1, 13, 3, requires_grad=True), atol=1e-4, rtol=1e-4)
    strides = {x.stride(-1) for op, _, given in tried if "attention" in op for x in given[1:4]}
    assert strides == {1}


def test_a_miniature_has_no_scale_that_contradicts_its_sizes(tried):
    x = torch.ones(1, 2, 700, 900, dtype=torch.float64, device=DEVICE)
    F.interpolate(x, scale_factor=0.01, mode="bilinear", antialias=True)
    assert [args[3:] for op, args, _ in tried if "upsample" in op] == [(None, None)]


def heard(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return {str(warning.message)[:32] for warning in caught}


WARNINGS = {
    "out of a large cat that converts": lambda new: torch.cat(
        [new(9000).half(), new(11000).half()], out=new(20000)
    ),
    "out of a large chunked cat": lambda new: torch._chunk_cat(
        [new(130, 70).bfloat16(), new(130, 90).bfloat16()], 0, 2, out=new(2, 10400)
    ),
    "out that is resized": lambda new: torch.sin(new(13), out=new(3).double()),
    "correction above a miniature's size": lambda new: new(30000).var(correction=100),
    "no degrees of freedom": lambda new: new(13, 1).var(1),
    "no degrees of freedom, large": lambda new: new(30000, 1).var(1),
}


@pytest.mark.parametrize("name", WARNINGS)
def test_warnings_are_eagers(name, capfd):
    def on(device):
        return heard(lambda: WARNINGS[name](lambda *shape: torch.ones(shape, device=device)))

    assert on(DEVICE) == on("cpu")
    assert "Warning" not in capfd.readouterr().err


@pytest.mark.filterwarnings("ignore:The reduce argument")
def test_a_trial_that_warns_and_fails_raises_its_error():
    x = torch.ones(13, device=DEVICE)
    with pytest.raises(RuntimeError, match="dtype to be equal to src"):
        x.scatter(0, x.long(), x.double(), reduce="add")


def test_a_warning_that_is_given_once_is_not_used_up():
    run = run_script(
        """
        import warnings, torch, lazytpu
        warnings.simplefilter("always")
        for device, rows in (("lazytpu", 2**21), ("cpu", 1), ("lazytpu", 2)):
            x, index = torch.ones(rows, device=device), torch.zeros(1, device=device).long()
            with warnings.catch_warnings(record=True) as caught:
                x.index_reduce(0, index, x[:1], "prod")
            print(len(caught))
        """
    )
    assert run.stdout.split() == ["0", "1", "0"], run.stderr


def test_silence_leaves_other_threads_and_shown_warnings_alone():
    def once():
        warnings.warn("once", stacklevel=1)

    def trial():
        warnings.warn("trial", stacklevel=1)
        other = threading.Thread(target=warnings.warn, args=["other"])
        other.start()
        other.join()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        once()
        assert silently(trial) == (None, True)
        once()
    assert [str(warning.message) for warning in caught] == ["once", "other"]
