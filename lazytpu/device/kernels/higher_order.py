"""Higher-order operators on the device, whenever and by whomever they are defined.

They have a dispatcher of their own, in Python, which knows neither this device nor its tensors.
"""

import contextlib
import functools
import sys
from typing import Any

import torch
from torch._ops import HigherOrderOperator, _compute_keyset, _get_tensors
from torch.utils._python_dispatch import _pop_mode_temporarily

from lazytpu.errors import LazyTPUError
from lazytpu.patching import AnyFunc, When, changes, patch
from lazytpu.record import rng
from lazytpu.record.composites import flex_attention
from lazytpu.record.control_flow import operators
from lazytpu.record.tensor import DEVICE_TYPE, LazyTPUTensor
from lazytpu.untraced import untraced

_Key: Any = torch._C.DispatchKey
_AUTOCAST = _Key.AutocastPrivateUse1
#: Kernels for these keys are made of other ops, and so serve any device.
_REFERENCE_KEYS = (_Key.PrivateUse1, _Key.CompositeExplicitAutograd, _Key.CPU)


def _run_and_save_rng_state(op: AnyFunc, /, *args: Any, **kwargs: Any) -> Any:
    return rng.stream.get_state(), op(*args, **kwargs)


def _run_with_rng_state(state: torch.Tensor, op: AnyFunc, /, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as stack:
        stack.callback(rng.stream.set_state, rng.stream.get_state())
        rng.stream.set_state(state)
        return op(*args, **kwargs)


def _refuse_triton(*args: Any, **kwargs: Any) -> Any:
    raise LazyTPUError(
        "lazytpu cannot run a Triton kernel, which only a GPU can. Use PyTorch's own ops, or a "
        "Pallas kernel through lazytpu.call_jax."
    )


#: By the operator's name. One that returns `NotImplemented` leaves the call to the reference.
_KERNELS: dict[str, AnyFunc] = {
    "cond": operators.cond,
    "while_loop": operators.while_loop,
    "flex_attention": flex_attention.operator,
    "flex_attention_backward": flex_attention.backward_operator,
    "run_and_save_rng_state": _run_and_save_rng_state,
    "run_with_rng_state": _run_with_rng_state,
    "triton_kernel_wrapper_functional": _refuse_triton,
    "triton_kernel_wrapper_mutation": _refuse_triton,
}


def _run_on_device(op: HigherOrderOperator, /, *args: Any, **kwargs: Any) -> Any:
    others = (x for x in _get_tensors(args, kwargs) if not isinstance(x, LazyTPUTensor))
    if any(torch._C._dispatch_keys(x).has(_Key.Python) for x in others):
        return NotImplemented  # another subclass may wrap ours, and goes first
    kernel = _KERNELS.get(op.name())
    if kernel and (result := kernel(*args, **kwargs)) is not NotImplemented:
        return result
    for key in _REFERENCE_KEYS:
        if key in op.py_kernels:
            return op.py_kernels[key](*args, **kwargs)
    raise LazyTPUError(
        f"lazytpu cannot run the higher-order operator {op.name()}, which has kernels only for "
        "other devices."
    )


def _autocast(op: HigherOrderOperator, args: Any, kwargs: Any) -> Any:
    """Applies the operator's CUDA rule. Without one, the ops in its bodies are cast singly."""
    if (rule := op.py_kernels.get(_Key.AutocastCUDA)) is not None:
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_AUTOCAST)):
            return rule(*args, **kwargs)
    op.fallthrough(_AUTOCAST)
    keys = _compute_keyset(args, kwargs, op.non_fallthrough_keys)
    return op.dispatch(keys.highestPriorityTypeId(), *args, **kwargs)


def _names_device(args: Any, kwargs: Any) -> bool:
    device = kwargs.get("device") or next((x.device for x in _get_tensors(args, kwargs)), "cpu")
    return torch.device(device).type == DEVICE_TYPE


def _dispatching(original: AnyFunc) -> AnyFunc:
    @untraced
    def dispatch(op: HigherOrderOperator, key: Any, /, *args: Any, **kwargs: Any) -> Any:
        if key == _AUTOCAST and key not in op.py_kernels:
            return _autocast(op, args, kwargs)
        if key == _Key.BackendSelect and _names_device(args, kwargs):
            return _run_on_device(op, *args, **kwargs)
        if key == _Key.AutogradPrivateUse1 and op.name() == "flex_attention":
            # PyTorch's rule traces a graph at each call, and cannot see into a closure.
            is_traced = torch._C._len_torch_dispatch_stack()
            result = NotImplemented if is_traced else flex_attention.operator(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if key != _Key.Python:
            return original(op, key, *args, **kwargs)
        ours = {type(x) for x in _get_tensors(args, kwargs) if isinstance(x, LazyTPUTensor)}
        for kind in ours - op.python_key_table.keys():
            op.python_key_table[kind] = functools.partial(_run_on_device, op)
        result = original(op, key, *args, **kwargs)
        if result is NotImplemented and ours:  # from a mode that does not know our tensors
            with _pop_mode_temporarily():
                return dispatch(op, key, *args, **kwargs)
        return result

    return dispatch


def _differentiable_loop(
    apply: Any, cls: type, test: Any, body: Any, count: int, *rest: Any
) -> Any:
    inputs, result = rest[1:], NotImplemented
    if not torch._C._len_torch_dispatch_stack():
        result = operators.while_loop(test, body, inputs[:count], inputs[count:])
    return apply(cls, test, body, count, *rest) if result is NotImplemented else result


def _validate_other_devices(validate: Any, query: torch.Tensor, *rest: torch.Tensor) -> None:
    if query.device.type != DEVICE_TYPE:
        validate(query, *rest)
    elif not torch.compiler.is_compiling():  # the warning that all scores are held is untrue here
        shown: set[str] = getattr(sys.modules[validate.__module__], "_WARNINGS_SHOWN", set())
        shown.add("flex_attention_performance")


def _block_kinds(
    convert: Any,
    mask: torch.Tensor,
    Q_BLOCK_SIZE: int = 128,
    KV_BLOCK_SIZE: int = 128,
    separate_full_blocks: bool = False,
) -> Any:
    if mask.device.type != DEVICE_TYPE or mask.dtype != torch.bool or mask.dim() != 4:
        return convert(mask, Q_BLOCK_SIZE, KV_BLOCK_SIZE, separate_full_blocks)
    some, full = flex_attention.block_kinds(mask, Q_BLOCK_SIZE, KV_BLOCK_SIZE)
    if not separate_full_blocks:
        return some.to(torch.int8), None
    return (some & ~full).to(torch.int8), full.to(torch.int8)


patch(
    When.FIRST_USE,
    changes.derive("torch._ops:HigherOrderOperator.dispatch", _dispatching),
    why="It refuses a tensor subclass, and this device's autocast. `cond`, `while_loop` and "
    "`flex_attention` become one op each, and the others get PyTorch's reference kernels",
    test="record/control_flow/test_operators.py::test_cond_reads_nothing",
)
patch(
    When.FIRST_USE,
    changes.wrap(
        "torch._higher_order_ops.while_loop:WhileLoopAutogradOp.apply", _differentiable_loop
    ),
    why="It would keep the state of every turn, whose number only the host could tell",
    test="record/control_flow/test_operators.py::test_while_loop_has_gradients_and_reads_nothing",
)
patch(
    When.FIRST_USE,
    changes.wrap("torch.nn.attention.flex_attention:_validate_device", _validate_other_devices),
    why="It refuses a device that is not on its list",
    test="device/test_torch_features.py::test_flex_attention",
    waits_for_import=True,
    dispensable=True,
)
patch(
    When.FIRST_USE,
    changes.wrap("torch.nn.attention.flex_attention:_convert_mask_to_block_mask", _block_kinds),
    why="`create_block_mask` would hold eight bytes for each score",
    test="record/composites/test_flex_attention.py::test_memory_is_linear",
    waits_for_import=True,
    dispensable=True,
)
