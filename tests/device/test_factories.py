"""Every factory that PyTorch has a schema for, and every overload of it."""

import functools
import warnings

import pytest
import torch

import lazytpu
from lazytpu.device import factories
from tests.support import DEVICE, assert_same

#: A value for each argument that has no default, by its name.
VALUES = {
    **dict.fromkeys(["n", "window_length", "steps", "row", "end", "high"], 5),
    **dict.fromkeys(["start", "low", "s", "fill_value"], 2),
    **dict.fromkeys(["m", "col"], 3),
    **{"size": [2, 3], "stride": [1, 2], "physical_layout": [1, 0], "step": 0.5, "generator": None},
    **{"periodic": False, "alpha": 0.4, "beta": 3.0, "mean": 1.0, "std": 2.0, "data": [1, 2]},
    **{"self": torch.ones(2), "filename": __file__},
}
FUNCTIONS = list(factories.functions("device"))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def arguments(schema):
    return [VALUES[x.name] for x in schema.arguments if not (x.kwarg_only or x.has_default_value())]


def assert_like_cpu(name, make, device):
    found, expected = make(device=device), make(device="cpu")
    assert isinstance(found, lazytpu.LazyTPUTensor), name
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), name
    if not any(word in name for word in ("empty", "rand", "normal")):
        assert_same(found, expected, rtol=1e-5, atol=1e-6)


def check_function(name, device):
    function = functools.reduce(getattr, name.split("."), torch)
    if any(word in name for word in ("sparse", "quantized", "cudnn", "token", "nested", "file")):
        assert function is not getattr(torch._C._VariableFunctions, name) or device == DEVICE
        return
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name.replace('.', '_')}")
    required = [
        [x for x in s.arguments if not x.has_default_value()] for s in schemas if "Device" in str(s)
    ]
    names = min(
        ([x.name for x in xs] for xs in required if all(x.name in VALUES for x in xs)), key=len
    )
    with warnings.catch_warnings(action="ignore"):
        assert_like_cpu(name, functools.partial(function, *map(VALUES.get, names)), device)


def check_methods(device):
    more = {"new_full": [2], "new_empty_strided": [[3, 1]]}
    for name in factories.methods():
        method = getattr(torch.ones(1), name)
        assert_like_cpu(name, functools.partial(method, [2, 3], *more.get(name, ())), device)


def test_the_schemas_give_the_known_factories():
    assert {"zeros", "rand_like", "tensor", "fft.fftfreq", "kaiser_window"} <= set(FUNCTIONS)


@pytest.mark.parametrize("name", [x for x in factories.overloads() if "from_file" not in x])
def test_each_overload_matches_the_cpu(name):
    op = functools.reduce(getattr, name.split("."), torch.ops.aten)
    options = {
        x.name: None
        for x in op._schema.arguments
        if x.name in ("generator", "names") and x.kwarg_only
    }
    assert_like_cpu(name, functools.partial(op, *arguments(op._schema), **options), DEVICE)
    assert lazytpu.metrics().fallbacks == {}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_kaiser_windows(dtype):
    def windows(device):
        cases = [(length, periodic) for length in (0, 1, 2, 9) for periodic in (False, True)]
        return [torch.kaiser_window(*case, 6.5, dtype=dtype, device=device) for case in cases]

    assert_same(windows(DEVICE), windows("cpu"))


@pytest.mark.parametrize(
    "options", [{"window_length": -1}, {"window_length": 3, "dtype": torch.int32}]
)
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name.endswith("_window")])
def test_a_bad_window_is_refused(name, options):
    with pytest.raises(RuntimeError, match="window"):
        getattr(torch, name)(**options, device=DEVICE)
