import runpy
import sys
import tomllib
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from lazytpu.patching import versions
from tests.support import ROOT


def install(name, version, folder, monkeypatch):
    """As pip records it. The package itself is not imported yet."""
    package = name.replace("-", "_")
    record = folder / f"{package}-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, package, raising=False)


@pytest.mark.parametrize(
    "integration, name, version",
    [
        ("keras", "keras", "3.13.2"),
        ("keras", "keras", "2.15.0"),
        ("lightning", "lightning", "2.2.0.post0"),
        ("lightning", "pytorch-lightning", "2.3.3"),
        ("transformers", "transformers", "4.55.4"),
        ("transformers", "transformers", "4.9.0"),
        ("accelerate", "accelerate", "0.34.2"),
    ],
)
def test_an_older_framework_is_refused(integration, name, version, tmp_path, monkeypatch):
    install(name, version, tmp_path, monkeypatch)
    with pytest.raises(ImportError, match=f"{version} is installed.*pip install '{name}>="):
        runpy.run_path(find_spec(f"lazytpu.integrations.{integration}").origin)


def test_the_version_that_is_imported_counts(monkeypatch):
    module = SimpleNamespace()
    monkeypatch.setitem(sys.modules, "transformers", module)
    for module.__version__ in ("4.57.0.dev0", "4.100.1", "5.0.0rc1"):
        versions.require("transformers")
    module.__version__ = "4.56.2"
    with pytest.raises(ImportError, match=r"transformers 4\.57 and later, and 4\.56\.2"):
        versions.require("transformers")


def test_extras_and_docs_state_the_same_bounds():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    bounds = {name: oldest for name, (oldest, _) in versions.TESTED.items() if name != "torch"}
    stated = [*extras["lightning"], *extras["keras"], *extras["transformers"]]
    assert dict(requirement.split(">=") for requirement in stated) == bounds
    page = (ROOT / "docs/frameworks.md").read_text(encoding="utf-8")
    assert all(f"`{name}` {bound}" in page for name, bound in bounds.items())
    page = (ROOT / "docs/patches.md").read_text(encoding="utf-8")
    assert all(f"{oldest} to {newest}" in page for oldest, newest in versions.TESTED.values())
