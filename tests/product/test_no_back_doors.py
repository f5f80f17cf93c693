"""One package reaches another through its functions and options, and by no other way."""

import ast
import inspect
import pkgutil

import pytest

from tests.support import ROOT


@pytest.fixture(scope="module")
def trees():
    files = sorted((ROOT / "lazytpu").rglob("*.py"))
    return {file.relative_to(ROOT): ast.parse(file.read_text(encoding="utf-8")) for file in files}


def from_other_packages(file, tree):
    """The full path of each name that the file imports from another package of ours."""
    paths = {
        alias.asname or alias.name: f"{node.module}.{alias.name}"
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("lazytpu")
        for alias in node.names
    }
    own = file.with_suffix("").parts[1]
    return {name: path for name, path in paths.items() if path.split(".")[1] != own}


def assigned_owners(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            yield node.value
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(
            ("setattr", "delattr", "changes.assigned")
        ):
            yield node.args[0]


def patches_in(file, tree):
    imported = from_other_packages(file, tree)
    for owner in assigned_owners(tree):
        first, *rest = ast.unparse(owner).split(".")
        if first in imported and all(map(str.isidentifier, rest)):
            found = pkgutil.resolve_name(".".join([imported[first], *rest]))
            if inspect.ismodule(found) or inspect.isclass(found):
                yield f"{file}:{owner.lineno}"


def test_no_package_assigns_to_a_module_or_class_of_another(trees):
    assert [place for file, tree in trees.items() for place in patches_in(file, tree)] == []


@pytest.mark.parametrize("line", ["tensor.wrap = 1", "setattr(tensor.LazyTPUTensor, 'a', 1)"])
def test_such_an_assignment_is_found(line):
    tree = ast.parse(f"from lazytpu.record import tensor; {line}")
    assert list(patches_in((ROOT / "lazytpu/runner/x.py").relative_to(ROOT), tree))


def test_no_package_knows_a_function_of_another_by_its_code(trees):
    for file, tree in trees.items():
        imported = from_other_packages(file, tree)
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and node.attr == "__code__":
                assert ast.unparse(node).partition(".")[0] not in imported, (file, node.lineno)


def test_nothing_searches_the_heap(trees):
    names = {
        getattr(node, "attr", None) or getattr(node, "name", None)
        for tree in trees.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute | ast.alias)
    }
    assert not names & {"get_objects", "get_referrers"}


def test_one_class_is_named_step(trees):
    homes = [
        file.as_posix()
        for file, tree in trees.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef) and node.name == "Step"
    ]
    assert homes == ["lazytpu/tape/step.py"]
