"""Counting kernels in optimized HLO. XLA's CPU compiler writes the same syntax as its GPU one."""

import pytest
import torch

import lazytpu
from lazytpu.inspection import kernels
from tests.support import DEVICE

ROWS, ROW_BYTES = 4096, 4 * 64


def moved(*tensors):
    return kernels.launches(lazytpu.graph(*tensors).hlo()).nbytes


@pytest.fixture
def table():
    return torch.ones(ROWS, 64).to(DEVICE)


def test_a_fusion_reads_each_operand_once_and_writes_its_result(table):
    result = table.sin() * table + table
    assert moved(result) == pytest.approx(2 * table.nbytes, abs=64)


def test_a_slice_reads_only_its_part(table):
    assert moved(table[:8].sin()) == pytest.approx(2 * 8 * ROW_BYTES, abs=64)


def test_an_update_in_place_writes_only_its_part(table):
    table[5:13] = torch.ones(8, 64).to(DEVICE)
    assert moved() == pytest.approx(2 * 8 * ROW_BYTES, abs=64)


def test_loops_libraries_and_collectives():
    text = """HloModule m

%body (p: (s32[], bf16[8,8])) -> (s32[], bf16[8,8]) {
  %p = (s32[], bf16[8,8]{1,0}) parameter(0)
  %x = bf16[8,8]{1,0} get-tuple-element(%p), index=1
  %gemm = (bf16[8,8]{1,0}, s8[4096]{0}) custom-call(%x, %x), custom_call_target="__cublas$gemm"
  ROOT %t = (s32[], bf16[8,8]{1,0}) tuple(%p, %gemm)
}

ENTRY %main (a: (s32[], bf16[8,8]), b: f8e4m3fn[16]) -> f8e4m3fn[32] {
  %a = (s32[], bf16[8,8]{1,0}) parameter(0)
  %b = f8e4m3fn[16]{0} parameter(1)
  %w = (s32[], bf16[8,8]) while(%a), body=%body, backend_config={"known_trip_count":{"n":"5"}}
  %start = (f8e4m3fn[16]{0}, f8e4m3fn[32]{0}) all-gather-start(%b), dimensions={0}
  ROOT %done = f8e4m3fn[32]{0} all-gather-done(%start)
}
"""
    found = kernels.launches(text)
    assert [kernel.kind for kernel in found.kernels] == ["__cublas$gemm", "all-gather-start"]
    assert (found.loops, found.total, found.nbytes) == (1, 6, 5 * 2 * 128 + 48)
