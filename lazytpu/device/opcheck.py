"""Lets `torch.library.opcheck` test an op on the device."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from lazytpu.ir.dtypes import tensor_bytes
from lazytpu.patching import AnyFunc, When, changes, patch
from lazytpu.record.dispatch import entry_for
from lazytpu.record.fallback import written_by
from lazytpu.record.tensor import LazyTPUTensor, ref_of

_AUTOGRAD_KEYS = ("AutogradPrivateUse1", "Autograd", "CompositeImplicitAutograd")


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _check_autograd_registration(original: AnyFunc, op: Any, args: Any, kwargs: Any) -> None:
    """An op without a formula must give no result that needs a gradient."""
    from torch.testing._internal.optests.autograd_registration import set_autograd_fallback_mode

    operands = _tensors((args, kwargs))
    if not _ours(operands):
        return original(op, args, kwargs)
    if any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), x) for x in _AUTOGRAD_KEYS):
        return None
    with set_autograd_fallback_mode("nothing"):
        results = _tensors(op(*args, **kwargs))
    if any(x.requires_grad and not any(x is given for given in operands) for x in results):
        raise AssertionError(
            f"{op.name()}: a result has requires_grad=True, but the operator does not have an "
            "autograd kernel. Use register_autograd, or register it as CompositeImplicitAutograd."
        )


def _also_on_the_device(mode: Any) -> type:
    """The schema's test compares only plain tensors, and asks C++ which of them share memory."""

    def check(self: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        entry, kwargs = entry_for(op), kwargs or {}
        ours, written = _ours((args, kwargs)), _ours(written_by(entry, args, kwargs))
        may_change = {ref_of(x)[0] for x in written}
        kept = [(x, _bytes(x)) for x in ours if ref_of(x)[0] not in may_change]
        result = mode.__torch_dispatch__(self, op, types, args, kwargs)
        if any(_bytes(x) != before for x, before in kept):
            raise RuntimeError(f"An argument of {op} is not defined as mutable but was mutated")
        is_shared = {ref_of(x)[0] for x in _ours(result)} & {ref_of(x)[0] for x in ours}
        if (
            is_shared
            and op.namespace != "aten"
            and not any(x.alias_info for x in op._schema.returns)
        ):
            raise RuntimeError(
                f"An argument of {op} is not defined to alias output but was aliasing"
            )
        return result

    return type(mode)(mode.__name__, (mode,), {"__torch_dispatch__": check})


def _ours(tree: Any) -> list[torch.Tensor]:
    return [x for x in _tensors(tree) if isinstance(x, LazyTPUTensor)]


def _bytes(x: torch.Tensor) -> bytes:
    return tensor_bytes(x.detach().cpu())


_TESTS = "torch.testing._internal.optests.generate_tests"

patch(
    When.IMPORT,
    "`opcheck`'s tests of an op's schema and of its autograd kernel",
    changes.derive(f"{_TESTS}:SchemaCheckMode", _also_on_the_device),
    changes.wrap(f"{_TESTS}:autograd_registration_check", _check_autograd_registration),
    why="The first would find no fault in a tensor subclass, and the second refuses the device",
    test="record/test_custom_ops.py::test_opcheck_passes",
    waits_for_import=True,
    dispensable=True,
)
