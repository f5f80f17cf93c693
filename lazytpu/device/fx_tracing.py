"""Lets `make_fx`, `torch.export` and fake tensors take a device tensor for a plain one.

They pass an op on to any subclass that they do not know, and so would leave it out of their graph.
"""

from typing import Any

from lazytpu.device import libraries
from lazytpu.record.tensor import LazyTPUTensor


def patch() -> None:
    libraries.amend("torch.fx.experimental.proxy_tensor", _accept_in_proxy_mode)
    libraries.amend("torch._subclasses.fake_tensor", _accept_in_fake_mode)


def _accept_in_proxy_mode(module: Any) -> None:
    module.HANDLED_TYPES += (LazyTPUTensor,)


def _accept_in_fake_mode(module: Any) -> None:
    is_subclass = module._check_for_subclass_arg
    module._check_for_subclass_arg = lambda x: type(x) is not LazyTPUTensor and is_subclass(x)

    # The mode computes with a fake tensor's constant under `no_dispatch`, where ours cannot.
    def set_constant(fake: Any, value: Any) -> None:
        vars(fake)["constant"] = None if isinstance(value, LazyTPUTensor) else value

    module.FakeTensor.constant = property(lambda fake: vars(fake)["constant"], set_constant)
