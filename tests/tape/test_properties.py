"""Random programs of views, writes, dropped references and barriers, against eager CPU."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lazytpu
from tests.support import DEVICE, assert_same

seeded = settings(derandomize=True, database=None, deadline=None)
small = st.integers(0, 11)


def _slice(x, a, b):
    dim = a % x.dim()
    return x[(slice(None),) * dim + (slice(b % 3, None, 1 + a % 2),)]


def _diagonal(x, a, b):
    return x.diagonal(b % 3 - 1, a % x.dim(), (a + 1) % x.dim())


#: Each takes a tensor, another, and two small numbers. It may return a tensor to keep.
ACTIONS = {
    "slice": lambda x, y, a, b: _slice(x, a, b),
    "select": lambda x, y, a, b: x.select(a % x.dim(), b % x.shape[a % x.dim()]),
    "transpose": lambda x, y, a, b: x.transpose(a % x.dim(), b % x.dim()),
    "diagonal": lambda x, y, a, b: _diagonal(x, a, b),
    "reshape": lambda x, y, a, b: x.reshape(1 + a % 4, -1),
    "flatten": lambda x, y, a, b: x.flatten(),
    "expand": lambda x, y, a, b: x.expand(2, *x.shape),
    "chunk": lambda x, y, a, b: x.chunk(2, a % x.dim())[-1],
    "detach": lambda x, y, a, b: x.detach(),
    "transpose_": lambda x, y, a, b: x.transpose_(0, -1),
    "clone": lambda x, y, a, b: x.clone(),
    "contiguous": lambda x, y, a, b: x.contiguous(),
    "compute": lambda x, y, a, b: x * 2 - y.sum(),
    "windows": lambda x, y, a, b: x.unfold(-1, 2, 1).sum(-1),
    "fill_": lambda x, y, a, b: x.fill_(a),
    "add_": lambda x, y, a, b: x.add_(b),
    "copy_": lambda x, y, a, b: x.copy_(x.flip(0) + y.sum()),
    "upload": lambda x, y, a, b: x.copy_(torch.arange(x.numel()).view(x.shape)),
    "out": lambda x, y, a, b: torch.neg(x.clone(), out=x),
    "bytes": lambda x, y, a, b: x.view(torch.int16)[..., a % 2 :: 2].add_(1) is None,
    "foreach": lambda x, y, a, b: torch._foreach_add_([x, y], [a, b]),
    "read": lambda x, y, a, b: x.tolist(),
}
programs = st.lists(
    st.tuples(st.sampled_from([*ACTIONS, "drop", "barrier"]), small, small, small, small),
    min_size=8,
    max_size=25,
)


def run(program, device):
    pool = [torch.arange(n, dtype=torch.int32).view(-1, 3, 4).to(device) for n in (24, 36)]
    seen = []
    for name, first, second, a, b in program:
        if name == "barrier":
            lazytpu.mark_step()
        elif name == "drop":
            del pool[first % len(pool) : first % len(pool) + (len(pool) > 1)]
        else:
            try:
                result = ACTIONS[name](pool[-1 - first % len(pool)], pool[second % len(pool)], a, b)
            except (RuntimeError, IndexError, ZeroDivisionError) as error:
                result = type(error).__name__
            (pool if isinstance(result, torch.Tensor) else seen).append(result)
    return pool, [(x.storage_offset(), x.is_contiguous()) for x in pool if x.numel()], seen


@settings(seeded, max_examples=60)
@given(programs)
def test_programs_of_views_and_writes(program):
    assert_same(run(program, DEVICE), run(program, "cpu"))
    assert lazytpu.metrics().fallbacks == {}


layouts = st.lists(st.tuples(st.integers(1, 4), st.integers(0, 13)), max_size=3)


@settings(seeded, max_examples=15)
@given(st.lists(st.tuples(layouts, small), min_size=6, max_size=6))
def test_any_strides_read_and_write_at_moving_offsets(windows):
    def program(device, shift):
        results = []
        for layout, offset in windows:
            shape, strides = [size for size, _ in layout], [stride for _, stride in layout]
            base = torch.arange(144.0).view(4, 6, 6).to(device)
            view = base.as_strided(shape, strides, offset + shift)
            results += [view.clone(), base]
            if torch.arange(144).as_strided(shape, strides).unique().numel() == view.numel():
                view.copy_(-view)
        return results

    for shift in (0, 1, 7):
        assert_same(program(DEVICE, shift), program("cpu", shift))
