"""The mechanism that applies and undoes patches, and the table's own upkeep."""

import ast
import importlib
import sys
import warnings
from types import ModuleType

import pytest
import torch

from lazytpu.errors import LazyTPUWarning
from lazytpu.patching import changes, table, versions
from lazytpu.patching.table import When, patch
from scripts import patches
from tests.support import DEVICE, ROOT, output_of

SOURCE = """
def plain(x):
    return x

class Base:
    def inherited(self):
        return "base"

class Thing(Base):
    @classmethod
    def of_class(cls):
        return cls.__name__

    @staticmethod
    def static(x):
        return x

items, entries = [], {"old": 1}
"""


def bracket(original, *args):
    return [original(*args)]


@pytest.fixture
def declare(monkeypatch):
    monkeypatch.setattr(table, "rows", {})
    yield lambda *made, **options: patch(When.FIRST_USE, "it", *made, why="", test="", **options)
    for row in table.rows.values():
        row.undo()


@pytest.fixture
def library(monkeypatch):
    module = ModuleType("library")
    exec(SOURCE, vars(module))
    monkeypatch.setitem(sys.modules, "library", module)
    return module


def test_changes_are_made_once_and_undone_whole(declare, library):
    def state():
        return dict(vars(library)), dict(vars(library.Thing)), [*library.items], {**library.entries}

    before = state()
    names = ("plain", "Thing.inherited", "Thing.of_class", "Thing.static")
    row = declare(
        *(changes.wrap(f"library:{name}", bracket) for name in names),
        changes.add("library:Thing.new", 1),
        changes.append("library:items", 2),
        changes.put("library:entries", "old", 3),
        changes.put("library:entries", "new", 4),
    )
    with row.applied():
        table.apply(When.FIRST_USE)
        thing = type("Child", (library.Thing,), {})()
        answers = library.plain(1), thing.inherited(), thing.of_class(), thing.static(2), thing.new
        assert answers == ([1], ["base"], ["Child"], [2], 1)
        assert (library.items, library.entries) == ([2], {"old": 3, "new": 4})
    assert state() == before


def test_a_class_method_written_in_c_gets_its_class(declare, library):
    library.Table = type("Table", (dict,), {})
    child = type("Child", (library.Table,), {})
    with declare(
        changes.wrap("library:Table.fromkeys", lambda f, cls, x: (cls, f(cls, x)))
    ).applied():
        assert child.fromkeys("a") == (child, {"a": None})


MISSING = ["library:gone", "library:Gone.f", "library.gone:f"]


@pytest.mark.parametrize("target", [*MISSING, "gone:f"])
def test_a_missing_target_is_named(target, declare, library):
    with pytest.raises(ImportError, match=f"lazytpu needs {target.replace(':', '.')}, which"):
        declare(changes.replace(target, 1)).apply()


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("target", MISSING)
def test_a_target_may_be_missing_only_from_the_releases_named(target, waits, declare, library):
    row = declare(changes.replace(target, 1).since("1.2").before("1.10.1"), waits_for_import=waits)
    for library.__version__ in ("0.9", "1.1.9", "1.10.1", "2.0.0rc1"):
        row.apply()
    for library.__version__ in ("1.2.0.dev0", "1.9+cpu", "1.10.0"):
        with pytest.raises(ImportError, match="which library 1"):
            row.apply()
    assert not hasattr(library, "gone")


def test_an_untested_release_may_lack_what_is_dispensable(declare, library, monkeypatch):
    monkeypatch.setitem(versions.TESTED, "library", ("1.2", "1.10"))
    made = changes.replace("library:gone", 1), changes.wrap("library:plain", bracket)
    row, library.__version__ = declare(*made, dispensable=True), "1.10.3"
    with pytest.raises(ImportError, match=r"library\.gone"):
        row.apply()
    library.__version__ = "1.11.0"
    with pytest.warns(LazyTPUWarning, match=r"library\.gone, which library 1\.11\.0 does not"):
        row.apply()
    assert library.plain(1) == [1]


def test_a_module_that_has_moved_is_missed_when_its_package_loads(declare, tmp_path, monkeypatch):
    (tmp_path / "moving/inner").mkdir(parents=True)
    (tmp_path / "moving/__init__.py").write_text("__version__ = '2.0'")
    (tmp_path / "moving/inner/here.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    made = [changes.wrap(f"moving.inner.{name}:plain", bracket) for name in ("here", "gone")]
    declare(*made, waits_for_import=True, dispensable=True).apply()
    with pytest.warns(LazyTPUWarning, match=r"moving\.inner\.gone\.plain") as caught:
        importlib.import_module("moving")
    assert len(caught) == 1 and "moving.inner" not in sys.modules
    assert importlib.import_module("moving.inner.here").plain(1) == [1]


def test_a_kernel_for_a_missing_op_is_refused_and_leaves_none_behind(declare):
    row = declare(changes.kernels("AutocastPrivateUse1", {"sin": abs, "no_such_op": abs}))
    for _ in range(2):
        with pytest.raises(ImportError, match=r"needs torch\.ops\.aten\.no_such_op, which torch 2"):
            row.apply()
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::sin", "AutocastPrivateUse1")


def test_a_module_that_is_imported_again_does_not_patch_twice(declare, library):
    for _ in range(2):
        declare(changes.wrap("library:plain", bracket)).apply()
    assert library.plain(1) == [1]


def test_a_patch_can_wait_for_its_module(declare, tmp_path, monkeypatch):
    (tmp_path / "late_library.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    with declare(changes.wrap("late_library:plain", bracket), waits_for_import=True).applied():
        assert "late_library" not in sys.modules
        module = importlib.import_module("late_library")
        assert module.plain(1) == importlib.reload(module).plain(1) == [1]
    assert module.plain(1) == importlib.reload(module).plain(1) == 1
    del sys.modules["late_library"]


def test_each_way_to_a_first_tensor_fails_until_its_patches_are_in():
    code = f"""
        import torch, lazytpu
        from lazytpu import parallel
        from torch.optim import swa_utils
        from torch.optim.optimizer import _foreach_supported_types, _global_optimizer_pre_hooks

        name, x, mesh = "_get_foreach_kernels_supported_devices", torch.ones(2), {{"data": 2}}
        hidden = vars(swa_utils).pop(name)
        ways = [
            lambda: x.to("{DEVICE}"),
            lambda: x.to("{DEVICE}"),
            lambda: torch.ones(2, device="{DEVICE}"),
            lambda: torch.hann_window(2, device="{DEVICE}"),
            lambda: torch.UntypedStorage(2, device="{DEVICE}"),
            lambda: torch.lazytpu.set_device(0),
            lambda: next(iter(lazytpu.DeviceLoader([x]))),
            lambda: parallel.shard_batch(x, lazytpu.Mesh(mesh)),
            lambda: parallel.data_parallel(torch.nn.Linear(2, 2), lazytpu.Mesh(mesh)),
        ]
        for way in ways:
            try:
                way()
            except ImportError as error:
                print(f"lazytpu needs torch.optim.swa_utils.{{name}}, which torch 2" in str(error))
        print(torch.lazytpu.is_available())
        setattr(swa_utils, name, hidden)
        for way in ways:
            way()
        print(_foreach_supported_types.count(lazytpu.LazyTPUTensor))
        print(len(_global_optimizer_pre_hooks))
    """
    assert output_of(code).split() == [*["True"] * 9, "False", "1", "1"]


@pytest.fixture
def rows():
    return patches.all_rows()


def test_the_page_is_current(rows):
    page = patches.PAGE.read_text(encoding="utf-8")
    assert page == patches.current_page(), "run `make patches`"
    assert all(f"| {row.what} |" in page for row in rows)


def test_the_installed_releases_have_each_target_that_is_expected_of_them(rows):
    """Rows that wait for an import, or for a run, would otherwise go unchecked."""
    for change in (change for row in rows for change in row.changes):
        if not change.is_new and importlib.util.find_spec(change.package):
            try:
                changes.find(change.target)
            except changes.MissingTargetError:
                with warnings.catch_warnings(action="error"):
                    change.report_missing()
            except ImportError:
                assert change.package == "kernels"  # it refuses to load beside an old transformers


def test_no_row_patches_lazytpu_itself(rows):
    assert [x.target for row in rows for x in row.changes if x.package == "lazytpu"] == []


def test_each_row_names_a_test(rows):
    """`make patches ARGS=--check` shows that each fails without its patch."""
    for row in rows:
        file, _, name = row.test.partition("::")
        tree = ast.parse((ROOT / "tests" / file).read_text(encoding="utf-8"))
        assert name in [node.name for node in tree.body if isinstance(node, ast.FunctionDef)], row
