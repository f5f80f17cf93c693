"""A rule can differ by platform."""

import pytest
import torch

import lazytpu
from lazytpu import hlo
from lazytpu.execute import programs
from lazytpu.lowering.registry import aten, override, rules
from lazytpu.lowering.target import Target
from lazytpu.runtime import cross_compiler
from lazytpu.tape.tape import state
from tests.support import DEVICE


@pytest.fixture
def tanh_of_vectors_is_a_cosine_on_a_tpu():
    @override("tpu", aten.tanh.default)
    def cosine(b, x):
        return hlo.cos(x) if x.rank == 1 else NotImplemented

    yield
    del rules()[aten.tanh.default].by_platform["tpu"]
    programs.forget()


pytestmark = pytest.mark.usefixtures("tanh_of_vectors_is_a_cosine_on_a_tpu")


@pytest.mark.parametrize(
    "platform, shape, op", [("tpu", [3], "cosine"), ("tpu", [3, 1], "tanh"), ("cpu", [3], "tanh")]
)
def test_an_override_serves_its_platform_unless_it_declines(platform, shape, op):
    y = torch.ones(shape).to(DEVICE).tanh()
    step = state.tape.take(with_shardings=False)
    programs.find(step, Target("cuda"))  # another target's program must not be found
    program, _ = programs.find(step, Target(platform))
    assert f"stablehlo.{op} " in program.artifact.code.text
    del y


def test_compile_for_lowers_for_the_tpu_that_it_names(monkeypatch):
    class CompiledError(Exception):
        pass

    def compile_code(code, topology, *_):
        raise CompiledError(code.text)

    monkeypatch.setattr(cross_compiler, "device_kind", lambda topology: "TPU v5 lite")
    monkeypatch.setattr(cross_compiler, "memory_bytes", lambda topology: 2**34)
    monkeypatch.setattr(cross_compiler, "compile_code", compile_code)
    graph = lazytpu.graph(torch.ones(3).to(DEVICE).tanh())
    with pytest.raises(CompiledError, match=r"stablehlo\.cosine"):
        graph.compile_for("v5e:2x2")
