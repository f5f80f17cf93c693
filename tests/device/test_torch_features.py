"""Parts of PyTorch that know only some devices, or hold tensors outside Python."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import lazytpu
from tests.support import DEVICE, assert_matches_cpu, assert_same, to_device

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def trained(model, x):
    model(x).sin().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return model(x), list(model.state_dict().values())


def tied_layers():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("way", ["to", "map_location"])
def test_a_torchscript_module_moves_with_its_ties(way):
    model, x, file = tied_layers(), torch.randn(4, 3), io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    file.seek(0)
    loaded = torch.jit.load(file).to(DEVICE) if way == "to" else torch.jit.load(file, DEVICE)
    expected = trained(model, x)
    assert_same(trained(loaded, x.to(DEVICE)), expected)
    assert_same(loaded.cpu()(x), expected[0])


def test_data_parallel_calls_its_module():
    model, x = tied_layers(), torch.randn(4, 3)
    wrapped = nn.DataParallel(copy.deepcopy(model).to(DEVICE))
    assert_same(trained(wrapped, x.to(DEVICE)), trained(nn.DataParallel(model), x))


def test_torch_compile_needs_no_back_end_named():
    model, x = tied_layers(), torch.randn(4, 3)
    actual = trained(torch.compile(copy.deepcopy(model).to(DEVICE)), x.to(DEVICE))
    assert_same(actual, trained(model, x))
    assert "compiled.backward" in str(lazytpu.last_graph())


def test_flex_attention():
    def attend(q):
        if q.is_cpu:
            return F.scaled_dot_product_attention(q, q, q, is_causal=True)
        causal = create_block_mask(lambda b, h, i, j: i >= j, None, None, 8, 8, device=DEVICE)
        return flex_attention(q, q, q, block_mask=causal)

    assert_matches_cpu(attend, torch.randn(1, 2, 8, 16, requires_grad=True), rtol=1e-4, atol=1e-4)


def test_dtypes_that_only_cuda_takes():
    counts, mask = torch.tensor([0, 3, 3, 1, 7], dtype=torch.int32), torch.eye(2, dtype=torch.bool)
    waves = torch.tensor([1j, torch.nan, 2])
    moved = to_device((counts, mask, waves))
    assert_same(
        (moved[0].histc(4, 0, 3), moved[1].abs(), moved[1].trace(), moved[2].nansum()),
        (counts.new_tensor([1, 1, 0, 2]), mask, torch.tensor(2), torch.tensor(2 + 1j)),
    )
    assert not lazytpu.metrics().fallbacks
