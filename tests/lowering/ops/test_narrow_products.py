import re

import pytest
import torch
import torch.nn.functional as F

import lazytpu
from lazytpu.execute import programs
from lazytpu.lowering.private_ops import nibble_values
from lazytpu.lowering.registry import rules
from lazytpu.lowering.target import Target
from lazytpu.tape.tape import state
from tests.support import DEVICE, assert_matches_cpu, assert_same, to_device

pytestmark = pytest.mark.usefixtures("tpu_lint")
E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
FLOAT4, Recipe = torch.float4_e2m1fn_x2, F.ScalingType
needs_cpu_kernels = pytest.mark.skipif(
    torch.__version__ < (2, 12), reason="this PyTorch has no F.scaled_mm on the CPU"
)
SUMS = {"rtol": 1e-5, "atol": 1e-4}


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def narrow(rows, width, dtype):
    """A matrix, and its values."""
    if dtype != FLOAT4:
        x = torch.randn(rows, width).to(dtype)
        return x, x.float()
    pairs, sizes = random_bytes(rows, width // 2), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(1).long()
    return pairs.view(FLOAT4), torch.cat([sizes, -sizes])[codes]


def spread(scales, like, rows, width):
    wide = scales.float().repeat_interleave(rows, 0).repeat_interleave(width, 1)
    return wide[: like.shape[0], : like.shape[1]]


def swizzled(scales):
    """By the formula of cuBLAS's manual."""
    across = -(-scales.shape[1] // 4)
    out = torch.zeros(-(-len(scales) // 128) * across * 512, dtype=torch.uint8)
    i, j = torch.arange(len(scales))[:, None], torch.arange(scales.shape[1])
    places = 512 * (i // 128 * across + j // 4) + i % 32 * 16 + i % 128 // 32 * 4 + j % 4
    out[places] = scales.view(torch.uint8)
    return out.view(scales.dtype)


@needs_cpu_kernels
@pytest.mark.parametrize(
    ("left", "right", "by_rows", "dtype"),
    [
        (E4M3, E4M3, False, torch.float32),
        (E5M2, E4M3, True, torch.bfloat16),
        (E4M3, E5M2, True, None),
        (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, True, torch.float16),
    ],
)
def test_scales_for_a_tensor_or_a_row(left, right, by_rows, dtype, poisoning):
    x, y = narrow(6, 32, left)[0], narrow(16, 32, right)[0].T
    scales = (torch.rand(6, 1), torch.rand(1, 16)) if by_rows else (torch.rand(()), torch.rand(1))
    recipe = Recipe.RowWise if by_rows else Recipe.TensorWise

    def both(x, y, a, b, bias):
        old = torch._scaled_mm(x, y, a, b, bias, out_dtype=dtype)
        return old, F.scaled_mm(x, y, a, recipe, b, recipe, bias=bias, output_dtype=dtype)

    with torch.backends.mkldnn.flags(enabled=False):
        assert_matches_cpu(both, x, y, *scales, torch.randn(16).to(dtype or torch.bfloat16))


def test_a_result_in_float8_is_scaled_and_written_to_out():
    def run(x, half):
        out = torch.empty(0, dtype=E4M3, device=x.device)
        return torch._scaled_mm(x, x.T, half, half, None, half, E4M3, out=out)

    assert_matches_cpu(run, narrow(16, 16, E4M3)[0], torch.tensor(0.5))


@pytest.mark.parametrize(
    ("rows", "x_rows", "y_rows"), [(130, 1, 1), (130, 1, 128), (130, 128, 1), (260, 1, 128)]
)
def test_float32_scales_for_blocks(rows, x_rows, y_rows, poisoning):
    (x, left), (y, right) = narrow(rows, 272, E4M3), narrow(272, 272, E4M3)
    a, b = torch.rand(-(-rows // x_rows), 3), torch.rand(-(-272 // y_rows), 3)
    expected = (left * spread(a, left, x_rows, 128)) @ (right * spread(b, right, y_rows, 128)).T
    x, y, a, b = to_device((x, y, a, b))

    def with_recipe(scales, rows):
        if rows == 1:
            return scales, Recipe.BlockWise1x128
        return F.pad(scales, (0, 1)).T, Recipe.BlockWise128x128

    old = torch._scaled_mm(x, y.T, a, b.T, out_dtype=torch.float32)
    recipes = *with_recipe(a, x_rows), *with_recipe(b, y_rows)
    new = F.scaled_mm(x, y.T, *recipes, output_dtype=torch.float32)
    assert_same([old, new], [expected] * 2, **SUMS)


@pytest.mark.parametrize(("dtype", "scale_dtype"), [(E4M3, E8M0), (FLOAT4, E8M0), (FLOAT4, E4M3)])
def test_microscaling_and_nvfp4(dtype, scale_dtype, poisoning):
    block, recipe = (
        (32, Recipe.BlockWise1x32) if scale_dtype == E8M0 else (16, Recipe.BlockWise1x16)
    )
    (x, left), (y, right) = narrow(130, 160, dtype), narrow(40, 160, dtype)
    a, b = ((torch.rand(rows, 160 // block) + 0.1).to(scale_dtype) for rows in (130, 40))
    expected = (left * spread(a, left, 1, block)) @ (right * spread(b, right, 1, block)).T
    x, y, a, b, c, d, two = to_device((x, y, a, b, swizzled(a), swizzled(b), torch.tensor([2.0])))
    tiles, recipes = [F.SwizzleType.SWIZZLE_32_4_4] * 2, [recipe, Recipe.TensorWise]
    actual = [
        torch._scaled_mm(x, y.T, c, d, out_dtype=torch.float32),
        F.scaled_mm(x, y.T, a, recipe, b, recipe, output_dtype=torch.float32),
        F.scaled_mm(x, y.T, [c, two], recipes, [d, two], recipes, *tiles, None, torch.float32) / 4,
    ]
    assert_same(actual, [expected] * 3, **SUMS)


@needs_cpu_kernels
@pytest.mark.parametrize(
    "call",
    [
        lambda x, one: torch._scaled_mm(x, x, one, one),
        lambda x, one: torch._scaled_mm(x.float(), x.T, one, one),
        lambda x, one: torch._scaled_mm(x, x.T, one.double(), one),
        lambda x, one: torch._scaled_mm(x, x.T, one.expand(3, 1), one.expand(1, 16)),
        lambda x, one: torch._scaled_mm(x, x.T, one, one, one.expand(3)),
        lambda x, one: F.scaled_mm(x, x.T, *[one.view(1, 1), Recipe.RowWise] * 2),
        lambda x, one: F.scaled_mm(x, x.T, one, Recipe.BlockWise1x32, one, Recipe.BlockWise1x32),
    ],
)
def test_bad_scaled_products_are_refused_as_on_the_cpu(call):
    args = narrow(16, 32, E4M3)[0], torch.ones(())
    with torch.backends.mkldnn.flags(enabled=False), pytest.raises(Exception) as expected:
        call(*args)
    with pytest.raises(expected.type):
        call(*to_device(args))


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_products_take_narrow_operands(platform):
    x, one = to_device((narrow(16, 32, E4M3)[0], torch.ones(())))
    codes = x.view(torch.int8)
    _held = torch._scaled_mm(x, x.T.to(E5M2), one, one), torch._int_mm(codes, codes.T)
    step = state.tape.take(False)
    text = programs.build(step.recording, step.out_spec, Target(platform)).artifact.code.text
    found = re.findall(r"dot_general.*x(\w+)>, .*x(\w+)>\) -> .*x(\w+)>", text)
    assert found == [("f8E4M3FN", "f8E5M2", "f32"), ("i8", "i8", "i32")]


def test_unsigned_times_signed_bytes(poisoning):
    x, y = random_bytes(20, 32), random_bytes(32, 8).view(torch.int8)
    if torch.__version__ < (2, 12):
        pytest.skip("this release of PyTorch takes only signed bytes")
    assert_same(torch._int_mm(*to_device((x, y))), x.int() @ y.int())


def test_int8_weights_with_halves(poisoning):
    x, weights = torch.randn(5, 32).bfloat16(), random_bytes(8, 32).view(torch.int8)
    assert_matches_cpu(torch._weight_int8pack_mm, x, weights, torch.rand(8).bfloat16())


@pytest.mark.parametrize(("inner_tiles", "group"), [(2, 32), (8, 64)])
def test_int4_weights_have_cudas_layout(inner_tiles, group, poisoning):
    codes, x, both = (
        random_bytes(16, 256) & 15,
        torch.randn(3, 256),
        torch.rand(256 // group, 16, 2),
    )
    pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).to(DEVICE)
    words = torch.ops.aten._convert_weight_to_int4pack(pairs, inner_tiles)
    first = 16 * inner_tiles + 2 * 3  # of the second outer tile, for lane 3
    elements = codes[8 + 5, [first + k for k in (0, 8, 16, 24, 1, 9, 17, 25)]].tolist()
    assert words[1, 1, 4 * 5 + 3, 0].item() % 2**32 == sum(
        v << 4 * i for i, v in enumerate(elements)
    )
    scales, zeros = (spread(each.T, codes, 1, group) for each in both.unbind(2))
    actual = torch._weight_int4pack_mm(x.to(DEVICE), words, group, both.to(DEVICE))
    assert_same(actual, x @ ((codes.float() - 8) * scales + zeros).T, **SUMS)
    with pytest.raises(RuntimeError, match="take 256 features"):
        torch._weight_int4pack_mm(x[:, :128].to(DEVICE), words, group, both.to(DEVICE))


def test_a_tpu_decodes_nibbles_by_choices(nothing_compiled_yet, monkeypatch):
    by_platform = rules()[nibble_values].by_platform
    monkeypatch.setitem(by_platform, "cpu", by_platform["tpu"])
    assert_matches_cpu(nibble_values, torch.arange(256).byte(), torch.randn(16))
    assert "gather" not in lazytpu.last_graph().stablehlo()


@pytest.mark.parametrize("dtype", [E8M0, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz])
def test_conversions_give_the_cpus_bits(dtype):
    def convert(halves, codes):
        x = halves.view(torch.bfloat16).float()
        narrowed = torch.cat([x, x * 1.001, x * 0.999]).to(dtype)
        return narrowed.view(torch.uint8), codes.view(dtype).float(), codes.view(dtype).bfloat16()

    halves = torch.arange(-(2**15), 2**15).short()
    is_normal = (halves & 0x7FFF > 0x100) | (halves & 0x7FFF == 0)  # XLA flushes the others
    assert_matches_cpu(convert, halves[is_normal], torch.arange(256).byte(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [E8M0, FLOAT4])
def test_microscaling_dtypes_move_as_bytes(dtype, poisoning, tmp_path):
    def move(x):
        out = torch.zeros(6, 4, dtype=dtype, device=x.device)
        out[1:5] = torch.cat([x, x]).T.contiguous()
        return out.view(torch.uint8)

    x = random_bytes(2, 4).view(dtype)
    assert_matches_cpu(move, x)
    torch.save(x.to(DEVICE), tmp_path / "x.pt")
    assert_same(torch.load(tmp_path / "x.pt").cpu().view(torch.uint8), x.view(torch.uint8))


def test_float4_has_no_arithmetic():
    x = random_bytes(4).view(FLOAT4).to(DEVICE)
    for call in (x.float, lambda: x + x, lambda: torch.ones(2, device=DEVICE).to(FLOAT4)):
        with pytest.raises(RuntimeError, match=r"(?i)float4"):
            call()
