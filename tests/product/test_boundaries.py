"""The rules between packages that the import contracts cannot state."""

import re

import pytest

from lazytpu.lowering.registry import aten
from lazytpu.record import dispatch_table
from tests.support import ROOT


@pytest.mark.parametrize(
    "pattern, homes",
    [
        (r"[.\"]_ref\b", ("record/",)),
        (r"library[.:]Library\b(?!\.)", ("patching/changes.py", "lowering/private_ops.py")),
    ],
    ids=["a tensor's ref", "kernel registration"],
)
def test_it_stays_in_its_package(pattern, homes):
    package = ROOT / "lazytpu"
    users = [
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        if re.search(pattern, path.read_text(encoding="utf-8"))
    ]
    assert users and [name for name in users if not name.startswith(homes)] == []


def test_an_op_has_one_handler():
    dispatch_table.load_handlers()
    with pytest.raises(ValueError, match="registered twice"):
        dispatch_table.handler(aten.copy_.default)(print)
