"""Ops that would make a nested tensor from ours."""

from typing import Any, NoReturn

from lazytpu.lowering.registry import aten
from lazytpu.record import transfers
from lazytpu.record.routes import handler


@handler(
    aten._nested_tensor_from_tensor_list,
    aten._nested_tensor_from_mask,
    aten._nested_from_padded,
    aten._nested_from_padded_tensor,
    aten._nested_view_from_buffer,
    aten._nested_view_from_jagged,
)
def refuse_nested(*_: Any, **__: Any) -> NoReturn:
    raise transfers.unsupported("nested")
