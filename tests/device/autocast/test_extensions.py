"""Extensions' autocast rules name the CPU or CUDA, and hold for this device too."""

import itertools

import pytest
import torch

from lazytpu.errors import LazyTPUError
from tests import forked
from tests.support import DEVICE, assert_matches_cpu, assert_same

pytestmark = pytest.mark.filterwarnings("ignore::lazytpu.errors.FallbackWarning")
library = torch.library.Library("lazytpu_autocast", "FRAGMENT")
_names = (f"op{i}" for i in itertools.count())


def strict_product():
    """An op that needs its operands in one dtype, and has a gradient that its ops would not."""

    def product(a: torch.Tensor, others: list[torch.Tensor]) -> torch.Tensor:
        return a @ others[0]

    op = torch.library.custom_op(f"lazytpu_autocast::{next(_names)}", product, mutates_args=())
    op.register_fake(product)
    op.register_autograd(lambda ctx, grad: (grad * 2, [grad * 3]))
    return op


def with_rule(key, rule, op=None):
    op = op or strict_product()

    def kernel(*args):
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
            return rule(op, *args)

    library.impl(op._opoverload, kernel, key.name)
    return op


def mixed(op, x, half=torch.bfloat16):
    with torch.autocast(x.device.type, half):
        return op(x @ x, [x])


def matrix():
    return torch.randint(-3, 4, (3, 3)).float().requires_grad_()


@pytest.mark.parametrize(
    ("rule_for", "way"),
    [("cpu", "eager"), *(("cuda", way) for way in ("eager", "compiled", "inference", "vmap"))],
)
def test_an_op_follows_its_rule(rule_for, way):
    ours, reference = strict_product(), strict_product()
    ours.register_autocast(rule_for, torch.float32)
    reference.register_autocast("cpu", torch.float32)

    def run(x):
        op = reference if x.is_cpu else ours
        if way == "vmap":
            op.register_vmap(lambda info, dims, a, others: (op(a, others), 0))
            return torch.vmap(lambda x: mixed(op, x))(x.detach()[None])
        if way == "compiled" and not x.is_cpu:
            return torch.compile(mixed, fullgraph=True)(op, x)
        with torch.inference_mode(way == "inference"):
            return mixed(op, x)

    torch.compiler.reset()
    x = matrix()
    found, expected = run(x.to(DEVICE)), run(x)
    assert_same(found, expected)
    if expected.requires_grad:
        assert_same(*(torch.autograd.grad(y.sum(), x) for y in (found, expected)))


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_a_rule_may_read_the_dtype_and_cast_the_result(half):
    def rule(op, a, others):
        lower = torch.get_autocast_dtype("cuda")
        assert a.is_cuda and a.dtype == lower
        return op(a.float(), others).to(lower) + 1

    op, x = with_rule(torch._C.DispatchKey.AutocastCUDA, rule), matrix()
    assert_same(mixed(op, x.to(DEVICE), half), (x @ x @ x).to(half) + 1)
    assert torch.get_autocast_dtype("cuda") == torch.float16 and torch.is_autocast_cache_enabled()


def test_a_rule_that_comes_after_the_first_call_counts():
    op, x = strict_product(), matrix().to(DEVICE)
    assert mixed(op, x).dtype == torch.bfloat16
    op.register_autocast("cpu", torch.float32)
    assert mixed(op, x).dtype == torch.float32


def test_a_rule_from_cpp_is_found_when_its_op_is_looked_up():
    def rule(x):
        with torch._C._ExcludeDispatchKeyGuard(keys):
            return torch.ops.lazytpu_autocast.native(x.float())

    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCUDA)
    x = torch.ones(2, dtype=torch.bfloat16, device=DEVICE)
    library.m.define("native(Tensor x) -> Tensor", "")  # which, like C++, passes `Library` by
    library.m.impl("native", "CPU", torch.neg, False)
    library.m.impl("native", "AutocastCUDA", rule, False)
    with torch.autocast(DEVICE):
        assert_same(torch.ops.lazytpu_autocast.native(x), -torch.ones(2))


def test_the_parts_of_a_composite_op_with_no_rule_are_cast():
    library.define("square(Tensor x) -> Tensor")
    library.impl("square", lambda x: x @ x, "CompositeImplicitAutograd")

    def run(x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return torch.ops.lazytpu_autocast.square(x)

    assert_matches_cpu(run, matrix().detach())


def function_for(device_type, cast_inputs):
    class Square(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type=device_type, cast_inputs=cast_inputs)
        def forward(ctx, x):
            return x @ x

        @staticmethod
        @torch.autograd.function.once_differentiable
        @torch.amp.custom_bwd(device_type=device_type)
        def backward(ctx, grad):
            return (grad.float() / 3) @ torch.ones(3, 3, device=grad.device)

    return Square


def test_a_rule_that_calls_a_function_is_refused():
    square = function_for(DEVICE, None)
    op = with_rule(torch._C.DispatchKey.AutocastCPU, lambda op, a, _: square.apply(a))
    with pytest.raises(LazyTPUError, match="rule that calls an autograd"):
        mixed(op, matrix().to(DEVICE))


@pytest.mark.parametrize("cast_inputs", [None, torch.float32])
@pytest.mark.parametrize(("device_type", "compiled"), [("cpu", False), ("cuda", True)])
def test_decorators_for_other_devices_apply(device_type, cast_inputs, compiled):
    ours, reference = function_for(device_type, cast_inputs), function_for("cpu", cast_inputs)

    def run(x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return (reference if x.is_cpu else ours).apply(x.bfloat16() if cast_inputs else x)

    torch.compiler.reset()
    on_device = torch.compile(run) if compiled else run
    assert_matches_cpu(lambda x: (run if x.is_cpu else on_device)(x), matrix())


def test_rules_from_before_the_import_count():
    code = """
        import torch

        @torch.library.custom_op("early::double", mutates_args=())
        def double(x: torch.Tensor) -> torch.Tensor:
            return x * 2

        double.register_autocast("cuda", torch.float32)

        class Square(torch.autograd.Function):
            @staticmethod
            @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
            def forward(ctx, x):
                return x @ x

        import lazytpu

        x = torch.eye(2, device="lazytpu")
        with torch.autocast("lazytpu"):
            print((x @ x).dtype, double(x @ x).dtype, Square.apply(x @ x).dtype)
    """
    assert forked.output_of(code) == "torch.bfloat16 torch.float32 torch.float32\n"
