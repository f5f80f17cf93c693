"""The notebooks run, and are committed with their outputs."""

import re

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import ROOT, needs_libtpu

NOTEBOOKS = [
    pytest.param(path.stem, marks=[needs_libtpu] * ("v5e:" in path.read_text(encoding="utf-8")))
    for path in sorted((ROOT / "notebooks").glob("*.ipynb"))
]


def kinds_of_output(notebook):
    cells = (cell for cell in notebook.cells if cell.cell_type == "code")
    return [{kind for out in cell.outputs for kind in out.get("data", ())} for cell in cells]


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_notebook(name):
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    committed = kinds_of_output(notebook)
    NotebookClient(notebook, timeout=600, startup_timeout=300).execute(cwd=ROOT)
    assert kinds_of_output(notebook) == committed
    assert any("text/html" in kinds for kinds in committed)
    # A cell goes by its number, and not by the temporary file that holds it.
    assert not re.search(r"ipykernel_\d+", nbformat.writes(notebook))
