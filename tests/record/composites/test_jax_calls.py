from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import lazytpu
from examples import pallas_kernel
from lazytpu import call_jax
from lazytpu.errors import LazyTPUError
from lazytpu.execute import barrier, programs
from lazytpu.execute.one_device import OneDevice
from lazytpu.lowering.target import Target
from lazytpu.tape.tape import state
from tests import forked
from tests.support import DEVICE, assert_matches_cpu, assert_same, to_device


def either(in_jax, in_torch):
    return lambda *args: (
        call_jax(in_jax, *args)
        if torch.utils._pytree.tree_leaves(args)[0].device.type == DEVICE
        else in_torch(*args)
    )


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def test_nested_arguments_and_gradients_in_one_program():
    def fn(library):
        def nested(parts, axis, index):
            product = library.sin(parts["x"]) @ parts["w"][0]
            return {"rows": product[index], "sums": (product.sum(axis), index + 2**40)}

        return nested

    parts = {"x": leaf(3, 4), "w": [leaf(2, 4).t().detach().requires_grad_()]}
    assert_matches_cpu(either(fn(jnp), fn(torch)), parts, 1, torch.tensor([2, 0]))
    assert lazytpu.metrics().executions == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64])
def test_dtypes_are_kept(dtype):
    def fn(x, y):
        return x * y * 0.5

    assert_matches_cpu(either(fn, fn), leaf(3, dtype=dtype), leaf(3, dtype=dtype))


def test_second_derivatives():
    def program(x):
        return torch.autograd.grad(either(jnp.tanh, torch.tanh)(x).sum(), x, create_graph=True)

    assert_matches_cpu(program, leaf(3))


def test_new_lambdas_and_new_floats_compile_nothing():
    x = torch.arange(3.0).to(DEVICE)
    for step in range(3):
        out = call_jax(lambda x, *, gain: jnp.cumsum(x) * gain, x, gain=step + 0.5)
        assert out.tolist() == [0, step + 0.5, 3 * step + 1.5]
    assert lazytpu.metrics().compiles == 1


def test_floats_that_it_branches_on_and_arrays():
    def fn(x, gain, shift):
        return (x * gain if gain > 1 else -x) + shift + np.float32([0, 10])

    x, shift = torch.ones(2).to(DEVICE), np.float32([1, 2])
    assert [call_jax(fn, x, gain, shift).tolist() for gain in (2.0, 0.5)] == [[3, 14], [0, 11]]


def test_functions_with_like_helpers_share_a_program_with_changing_sizes():
    for size in range(2, 8):
        x = torch.randn(size)
        up, down = (call_jax(lambda x, s=s: jnp.sort(x * s), x.to(DEVICE)) for s in (1, -1))
        assert_same((up, down), (x.sort()[0], (-x).sort()[0]))


def test_on_a_mesh_and_in_a_scanned_layer():
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return either(jnp.tanh, torch.tanh)(super().forward(x))

    layers, x = torch.nn.ModuleList(Layer(2, 2) for _ in range(2)), torch.randn(4, 2)

    def run(x):
        out = lazytpu.scan_layers(layers, x)
        return out, torch.autograd.grad(out.sum(), list(layers.parameters()))

    expected = run(x)
    layers.to(DEVICE)
    assert_same(
        run(lazytpu.shard(x.to(DEVICE), lazytpu.Mesh({"data": 4}), ("data", None))), expected
    )


GAIN = 2


class Scale:
    def __call__(self, x):
        return x * x * self.gain


def reading_a(kind):
    """A function that squares and multiplies by a gain, and how to set that gain."""
    cell, array, scale, options = 0, np.zeros(3, np.float32), Scale(), {}

    def assign(gain):
        nonlocal cell
        globals()["GAIN"] = cell = array[:] = scale.gain = options["gain"] = gain

    with_rule = jax.custom_vjp(lambda x: x * x * cell)
    with_rule.defvjp(lambda x: (x * x * cell, x), lambda x, grad: (2 * x * grad * cell,))
    functions = {
        "closure": lambda x: x * x * cell,
        "global": lambda x: x * x * GAIN,
        "array": lambda x: x * x * array,
        "item": jax.vmap(lambda x: x * x * options["gain"]),
        "attribute": scale,
        "rule": with_rule,
    }
    return functions[kind], assign


@pytest.mark.parametrize("kind", ["closure", "global", "array", "item", "attribute", "rule"])
def test_each_call_and_its_gradients_see_the_state_of_that_call(kind):
    (fn, assign), x = reading_a(kind), torch.ones(3).to(DEVICE).requires_grad_()
    outs = []
    for gain in (2, 3, 2, 5):
        assign(gain)
        outs.append(call_jax(fn, x).sum())
    assign(7)
    firsts = [torch.autograd.grad(out, x, create_graph=True)[0].sum() for out in outs]
    seconds = [torch.autograd.grad(first, x)[0].sum() for first in firsts]
    found = torch.stack(outs + firsts + seconds).tolist()
    assert found == [6, 9, 6, 15] + [12, 18, 12, 30] * 2


def test_a_later_target_gets_the_function_as_it_was_called():
    fn, assign = reading_a("closure")
    assign(1234)
    out = call_jax(fn, torch.ones(5).to(DEVICE))
    assign(5678)
    step = state.tape.take(False)
    text = programs.build(step.recording, step.out_spec, Target("tpu")).artifact.code.text
    assert "1.234000e+03" in text and out.tolist() == [1234] * 5


def test_a_jitted_step_follows_a_closure_that_was_traced_before():
    (fn, assign), x = reading_a("closure"), torch.ones(3).to(DEVICE)
    step = lazytpu.jit(lambda x: call_jax(fn, x))
    for gain in (2, 3):
        assign(gain)
        assert [each(x)[0].item() for each in [step.__wrapped__, *[step] * 5]] == [gain] * 6


def test_only_a_function_whose_state_is_known_and_unchanged_is_not_traced_again(monkeypatch):
    def traces(fn):
        before = made.call_count
        for _ in range(3):
            call_jax(fn, x).sum().backward()
        return made.call_count - before

    monkeypatch.setattr(jax, "make_jaxpr", made := mock.Mock(wraps=jax.make_jaxpr))
    x, calls = torch.ones(8, 128).to(DEVICE).requires_grad_(), []
    expected = 2 if jax.__version_info__ < (0, 12) else 4  # there the second call is traced too
    assert traces(lambda x: pallas_kernel.gated(x, jax.nn.relu(x) * np.sqrt(2))) == expected
    assert traces(jax.jit(lambda x: x + len(calls))) == 2
    assert traces(lambda x: x + np.random.rand()) == 6
    assert traces(lambda x: calls.append(1) or x) == 6 and len(calls) == 3


def test_an_argument_that_an_output_does_not_use_gets_no_gradient():
    def fn(x, y):
        return x * 2, (y * 0) ** 0.5

    assert_matches_cpu(lambda *args: either(fn, fn)(*args)[0], leaf(2), leaf(2))


def test_bad_calls_leave_the_tensors_usable():
    x = torch.ones(2).to(DEVICE) * 2
    for args, error, message in [
        ((jnp.add, x, torch.ones(2)), RuntimeError, "same device"),
        ((jnp.add, x, {1}), TypeError, "hashable"),
        ((x,), TypeError, "function first"),
        ((jnp.matmul, x, x[:1]), TypeError, "contracting"),
        ((lambda x: jax.debug.print("{}", x) or x, x), LazyTPUError, "calls back"),
        ((jax.jit(lambda x: jax.pure_callback(np.sin, x, x)), x), LazyTPUError, "calls back"),
    ]:
        with pytest.raises(error, match=message):
            call_jax(*args)
    assert x.tolist() == [2, 2]


def test_the_example_trains_through_its_kernel():
    x, gate = leaf(16, 128), leaf(16, 128)
    assert_matches_cpu(either(pallas_kernel.gated, lambda x, gate: x * gate.sigmoid()), x, gate)
    losses = pallas_kernel.main()
    assert losses[-1] < losses[0] / 10


def test_pallas_attention_is_a_setting_and_lowers_for_a_tpu(monkeypatch):
    def attend(*inputs):
        return F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)

    inputs = leaf(1, 2, 512, 8), leaf(1, 1, 512, 8), leaf(1, 1, 512, 8)
    monkeypatch.setattr(barrier, "executor", OneDevice())
    assert not lazytpu.graph(attend(*to_device(inputs)))._code.kernels
    monkeypatch.setenv("LAZYTPU_ATTENTION", "pallas")
    assert_matches_cpu(attend, *inputs, rtol=1e-4, atol=1e-4)
    out = attend(*to_device(inputs))
    step = state.tape.take(False)
    text = programs.build(step.recording, step.out_spec, Target("tpu")).artifact.code.text
    assert "tpu_custom_call" in text and out.shape == inputs[0].shape


def test_jax_is_left_alone_and_the_disk_cache_serves(tmp_path):
    script = """
        import jax, torch, lazytpu
        from jax._src import xla_bridge

        before = dict(jax.config.values)
        x = torch.eye(2, dtype=torch.float64).to("lazytpu")
        print(lazytpu.call_jax(lambda x: jax.numpy.linalg.inv(x * 2), x).sum().item())
        assert jax.config.values == before and not xla_bridge.backends_are_initialized()
        print(lazytpu.metrics().compiles)
    """
    cache = {"LAZYTPU_CACHE_DIR": tmp_path / "cache", "LAZYTPU_CACHE_MB": 64}
    assert [forked.output_of(script, **cache).split() for _ in range(2)] == [
        ["1.0", "1"],
        ["1.0", "0"],
    ]
