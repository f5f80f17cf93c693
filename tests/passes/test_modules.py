"""The builder, the printer, the verifier and the TPU lint, on modules made by hand."""

import numpy as np
import pytest
import torch

from lazytpu import hlo
from lazytpu.hlo.builder import Builder
from lazytpu.ir import TensorType
from lazytpu.passes import pipeline, tpu_lint
from lazytpu.passes.verifier import MalformedError, verify
from lazytpu.runtime import buffers, executables

VECTOR = TensorType((3,), torch.float32)


def module_of(body, type_=VECTOR):
    b = Builder()
    x = b.fresh(type_)
    return b.module([x], [body(b, x)])


def test_a_location_stays_text():
    def square(b, x):
        b.location = 'a "square"\n'
        return x * x

    code = pipeline.to_code(module_of(square))
    (result,) = executables.compile_code(code).execute([buffers.put(np.float32([1, 2, 3]))])
    assert result.tolist() == [1, 4, 9]


def test_equal_instructions_are_merged_unless_they_have_an_effect():
    def body(b, x):
        for _ in range(2):
            hlo.exp(x)
            b.add("stablehlo.custom_call", [x], [x.type], has_effect=True, target="log")
        return x

    names = [x.name for x in module_of(body).walk()]
    assert names == ["stablehlo.exponential", *["stablehlo.custom_call"] * 2]


def _hidden_effect(b, x):
    def step(i, y):
        return b.add("stablehlo.custom_call", [y], [y.type], has_effect=True, target="log")

    return hlo.for_loop(2, step, [x])[0]


MALFORMED = {
    "not in scope": lambda b, x: hlo.reduce([x], [0], [0], lambda p, q: p + hlo.sum(x, [0]))[0],
    "cannot take": lambda b, x: b.emit("stablehlo.add", [x, x.to(torch.int32)], x.type),
    "hides an effect": _hidden_effect,
    "a return uses": lambda b, x: b.fresh(x.type),
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_the_verifier_names_a_fault(fault):
    with pytest.raises(MalformedError, match=fault):
        verify(module_of(MALFORMED[fault]))


def _long_product(b, x):
    dims = {"batch": ((), ()), "contract": ((0,), (0,)), "precision": "DEFAULT"}
    return b.emit("stablehlo.dot_general", [x.to(torch.int64)] * 2, x.type, **dims)


UNFIT_FOR_A_TPU = {
    "custom call": lambda b, x: b.add("stablehlo.custom_call", [x], [x.type], target="lapack")[0],
    "dynamic shape": lambda b, x: b.emit("stablehlo.dynamic_reshape", [x, x], x.type),
    "64-bit integers": _long_product,
    "float64": lambda b, x: hlo.reduce([x], [0], [0], lambda p, q: p.to(torch.float64))[0],
}


@pytest.mark.parametrize("fault", UNFIT_FOR_A_TPU)
def test_the_tpu_lint_flags(fault):
    (finding,) = tpu_lint.findings(module_of(UNFIT_FOR_A_TPU[fault]))
    assert fault in finding


def test_the_tpu_lint_lets_a_float64_model_and_a_moving_slice_pass():
    module = module_of(lambda b, x: hlo.slice_at(x.to(torch.float64), [hlo.sum(x, [0])], [1]))
    assert tpu_lint.findings(module, model_has_doubles=True) == []
