"""Each of PyTorch's higher-order operators gives the CPU's result, or a clear refusal."""

import importlib
import pkgutil

import pytest
import torch
import torch.nn.functional as F
from torch import _higher_order_ops as hops
from torch._ops import HigherOrderOperator
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

from lazytpu.errors import LazyTPUError
from tests.support import DEVICE, assert_matches_cpu, assert_same

pytestmark = pytest.mark.filterwarnings("ignore")
for module in pkgutil.iter_modules(hops.__path__):
    importlib.import_module(f"{hops.__name__}.{module.name}")
importlib.import_module("torch._dynamo._trace_wrapped_higher_order_op")
importlib.import_module("torch._export.wrappers")
aten, ops = torch.ops.aten, torch.ops.higher_order
OPERATORS = {
    name: op
    for name, op in torch._ops._higher_order_ops.items()
    if type(op).__module__.startswith("torch.")
}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@torch.library.custom_op("lazytpu_tests::scale_", mutates_args=["x"])
def scale_(x: torch.Tensor, by: float) -> None:
    x.mul_(by)


scale_.register_kernel(DEVICE)(lambda x, by: [x.mul_(by), None][1])


class Cube(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return grad * 5 * ctx.saved_tensors[0]


def wave(x):
    return (x @ x).sin()


def waves(x):
    return (wave(x),)


def writes(x):
    y = x.detach().clone()
    scale_(y[1:], 3.0)
    return x * y


def hooked(x):
    y = x * 2
    y.register_hook(lambda grad: grad * 3)
    return y.sin()


def attention(x):
    q = x[None, None]
    if x.is_cpu:  # which has no backward pass for flex_attention
        return F.scaled_dot_product_attention(q, q, q, scale=2 * 3**-0.5)
    return flex_attention(q, q, q, lambda score, *_: score * 2)


def loop(op, x):
    count = torch.zeros((), dtype=torch.int64, device=x.device)
    return op(lambda i, y: i < 3, lambda i, y: (i + 1, y.cos()), (count, x), ())


def quantized(x):
    small = (x.detach() * 20).to(torch.int8)
    return ops.out_dtype(aten.mm.default, torch.int32, small, small)


region = torch.compiler.nested_compile_region(wave)
quantizer = hops.InvokeQuant()

#: Functions of a matrix that reach the operator, compiled or not.
PROGRAMS = {
    "associative_scan": lambda x: hops.associative_scan(torch.mul, x, 0, combine_mode="generic"),
    "auto_functionalized_v2": writes,
    "autograd_function_apply": lambda x: Cube.apply(x),
    "cond": lambda x: torch.cond(x.sum() > 0, wave, lambda x: (x @ x).cos(), (x,)),
    "custom_function_call": lambda x: torch.vmap(Cube.apply)(x),
    "flex_attention": attention,
    "flex_gemm": lambda x: hops.flex_gemm(torch.mm, (x.detach(), x.detach() + 1), torch.sin),
    "foreach_map": lambda x: hops.foreach_map(
        torch.mul, [x.detach(), x[0].detach()], [x.detach() + 1, 2.0]
    ),
    "hints_wrapper": lambda x: x * ops.hints_wrapper(wave, (x.detach(),), {}, hints={"a": 1}),
    "invoke_quant": lambda x: quantizer(waves, x),
    "invoke_quant_packed": lambda x: hops.invoke_quant_packed(waves, x),
    "invoke_subgraph": lambda x: region(region(x)),
    "map_impl": lambda x: hops.map(lambda row, y: row.sin() @ y, x, x.cos()),
    "out_dtype": quantized,
    "register_hook": hooked,
    "scan": lambda x: hops.scan(lambda y, row: (y.sin() + row, y * row), x[0].clone(), x),
    "switch": lambda x: hops.switch(x[0].argmin(), [wave, torch.cos, torch.exp], (x,)),
    "tag_activation_checkpoint": lambda x: checkpoint(wave, x, use_reentrant=False),
    "while_loop": lambda x: loop(ops.while_loop, x),
    "while_loop_stack_output": lambda x: loop(ops.while_loop_stack_output, x.detach()),
    "with_effects": lambda x: torch.linalg.inv(x) + torch.linalg.cholesky(x @ x.T),
    "wrap": lambda x: ops.wrap(wave, x),
}
#: Calls as the graphs of AOTAutograd and `torch.export` have them.
CALLS = {
    "_export_tracepoint": lambda op, x: op(x.detach(), kind="module_call_inputs", path=""),
    "associative_scan": lambda op, x: op(lambda a, b: [a * b], [x], ()),
    "auto_functionalized": lambda op, x: op(scale_._opoverload, x=x.detach(), by=2.0),
    "dynamo_bypassing_wrapper": lambda op, x: op(lambda f: f, wave, x),
    "executorch_call_delegate": lambda op, x: op(Delegate(), x.detach()),
    "flat_apply": lambda op, x: op(
        aten.sin.default, torch.utils._pytree.tree_structure(((x,), {})), x
    ),
    "invoke_subgraph": lambda op, x: op(waves, "waves", x.detach()),
    "local_map_hop": lambda op, x: op(local_wave(), x),
    "run_const_graph": lambda op, x: op(torch.fx.symbolic_trace(wave), (x.detach(),)),
    "strict_mode": lambda op, x: op(wave, (x.detach(),)),
    "trace_wrapped": lambda op, x: op(x.detach(), fn=wave),
    "wrap_activation_checkpoint": lambda op, x: op(torch.fx.symbolic_trace(wave), x),
    "wrap_with_autocast": lambda op, x: op(
        x.device.type, torch.bfloat16, True, None, torch.mm, x.detach(), x.detach()
    ),
    "wrap_with_set_grad_enabled": lambda op, x: op(False, wave, x),
}
REFUSED = {
    "graphsafe_run_with_rng_state": lambda op, x: op(aten.rand_like.default, x),
    "inline_asm_elementwise": lambda op, x: op(x, asm_str="", constraints="=f,f", dtype=x.dtype),
    "run_dtensor_rng_op": lambda op, x: op(0, 4, aten.rand_like.default, x),
    "triton_kernel_wrapper_functional": lambda op, x: op(0, 0, [], {}, {"x": x}, []),
    "triton_kernel_wrapper_mutation": lambda op, x: op(0, 0, [], {}, {"x": x}),
}


#: Those with a test of their own, and those that hold Inductor's code, which is for other devices.
ELSEWHERE = {"call_torchbind", "invoke_leaf_function", "print", "flex_attention_backward"}
ELSEWHERE |= {"run_and_save_rng_state", "run_with_rng_state"}
ELSEWHERE |= {"aoti_call_delegate", "inductor_compiled_code", "control_deps"}


def local_wave():
    module = torch.fx.symbolic_trace(wave)
    module.meta["local_map_kwargs"] = {}
    return module


class Delegate:
    original_module = type("Program", (), {"module": lambda self: wave})()


def matrix():
    return (torch.randn(3, 3) / 4 + torch.eye(3)).requires_grad_()


def present(table):
    return [name for name in table if name in OPERATORS]


@pytest.mark.parametrize("name", present(PROGRAMS))
def test_a_program_matches_the_cpu_compiled_or_not(name):
    if name == "custom_function_call" and torch.__version__ >= "2.14":
        pytest.skip("Dynamo ignores a function's own backward under vmap, on the CPU too")
    program, compiled = PROGRAMS[name], torch.compile(PROGRAMS[name])

    def both(x):
        y = program(x)
        return y, (y if x.is_cpu else compiled(x))

    assert_matches_cpu(both, matrix(), rtol=1e-4, atol=1e-4)


def test_another_back_end_has_a_mode_that_does_not_know_device_tensors():
    program, compiled = PROGRAMS["cond"], torch.compile(PROGRAMS["cond"], backend="aot_eager")
    assert_matches_cpu(lambda x: (program if x.is_cpu else compiled)(x), matrix().detach())


@pytest.mark.parametrize("name", ["cond", "flex_attention"])
def test_autocast_reaches_an_operator_or_its_functions(name):
    def run(x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return PROGRAMS[name](x)

    assert_matches_cpu(run, matrix().detach(), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("name", present(CALLS))
def test_a_direct_call_matches_the_cpu(name):
    assert_matches_cpu(lambda x: CALLS[name](OPERATORS[name], x), matrix())


@pytest.mark.parametrize("name", present(REFUSED))
def test_what_needs_a_gpu_is_refused(name):
    refusal = pytest.raises(RuntimeError, match=r"lazytpu cannot run|only supports CUDA")
    if torch.__version__ < (2, 12) and name.startswith("triton"):  # it misses tensors in a dict
        refusal = pytest.raises(TypeError, match=f"'{name}' is not supported")
    with refusal:
        REFUSED[name](OPERATORS[name], torch.ones(2, device=DEVICE))


def test_every_operator_is_tried():
    assert OPERATORS.keys() - {*PROGRAMS, *CALLS, *REFUSED, *ELSEWHERE} == set()


def test_a_checkpoint_draws_the_same_again_and_leaves_the_stream_alone():
    def noisy(x):
        return F.dropout(x, 0.5) * x * torch.rand(64, device=x.device)

    fn = torch.compile(lambda x: checkpoint(noisy, x, use_reentrant=False))
    x = torch.ones(64, device=DEVICE, requires_grad=True)
    first, second = fn(x), fn(x)
    state = torch.lazytpu.get_rng_state()
    assert_same(
        [torch.autograd.grad(y.sum(), x) for y in (first, second)], [(2 * first,), (2 * second,)]
    )
    assert torch.equal(state, torch.lazytpu.get_rng_state()) and not torch.equal(first, second)


def test_effects_beside_a_checkpoint():
    def fn(x):
        y = checkpoint(lambda x: F.dropout(x, 0.5) * x, x, use_reentrant=False)
        return y, torch.linalg.inv(x[:2].diag())

    x = torch.ones(64, device=DEVICE, requires_grad=True)
    y, inverse = torch.compile(fn, fullgraph=True)(x)
    assert_same((inverse, *torch.autograd.grad(y.sum(), x)), (torch.eye(2), 2 * y))


@pytest.mark.skipif(torch.__version__ < (2, 12), reason="it drops the check, on the CPU too")
def test_a_singular_matrix_raises_inside_a_region():
    with pytest.raises(torch.linalg.LinAlgError):
        torch.compile(torch.linalg.inv)(torch.zeros(2, 2, device=DEVICE)).cpu()


@pytest.mark.skipif("print" not in OPERATORS, reason="this PyTorch has no such operator")
def test_print_prints_at_each_call(capsys):
    def fn(x):
        ops.print("{:.1f}", x.sum())
        return x + 1

    for run in (fn, torch.compile(fn)):
        run(run(torch.ones(2, device=DEVICE)))
        assert capsys.readouterr().out == "2.0\n4.0\n"


@pytest.mark.xfail(
    torch.__version__ < (2, 12),
    reason="it turns on the dispatch key of a mode that has been left",
    raises=RuntimeError,
)
def test_a_leaf_function_runs_at_each_call():
    factors = iter([2, 3])

    @torch._dynamo.decorators.leaf_function
    def scaled(x):
        return (x * next(factors),)

    scaled.register_fake(lambda x: (x * 1,))
    fn, x = torch.compile(lambda x: scaled(x)[0].sum()), matrix()
    found = [torch.autograd.grad(fn(x.to(DEVICE)), x)[0] for _ in range(2)]
    assert_same(found, [torch.full((3, 3), factor) for factor in (2.0, 3.0)])


def test_a_method_of_a_script_object():
    class Doubles(torch.nn.Module):
        def forward(self, x):
            return x * 2

    module = torch.jit.script(Doubles())._c
    assert_matches_cpu(lambda x: ops.call_torchbind(module, "forward", x), matrix().detach())


def test_an_operator_that_is_defined_later_and_a_subclass(monkeypatch):
    class Twice(HigherOrderOperator):
        def __call__(self, fn, x):
            return super().__call__(fn, x)

    class Marked(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

    x = torch.ones(2, device=DEVICE)
    monkeypatch.setattr(torch._ops, "_higher_order_ops", {})
    twice = Twice("twice")
    twice.fallthrough(torch._C.DispatchKey.AutogradPrivateUse1)
    with pytest.raises(LazyTPUError, match="operator twice"):
        twice(torch.sin, x)
    twice.py_impl(torch._C.DispatchKey.CompositeExplicitAutograd)(lambda fn, x: fn(fn(x)))
    for tensor in (x, x.as_subclass(Marked)):
        assert twice(lambda x: x * 3, tensor).tolist() == [9, 9]
