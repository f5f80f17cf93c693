"""What happens inside a library is told at the user's line, with advice that the user can take."""

import runpy
import threading

import pytest
import torch

import lazytpu
from lazytpu.errors import PerformanceWarning
from tests.planted import line
from tests.support import DEVICE

pytestmark = pytest.mark.usefixtures("nothing_compiled_yet")

LIBRARY = """
def fit(x):
    for _ in range(3):
        x.item()
        float(x)
"""


def findings(kind):
    return [finding for finding in lazytpu.explain().findings if finding.kind == kind]


def install(folder, name="fitting"):
    (folder / name).mkdir(parents=True)
    (folder / name / "loop.py").write_text(LIBRARY)
    return runpy.run_path(str(folder / name / "loop.py"))["fit"]


@pytest.fixture
def x():
    return torch.ones(1).to(DEVICE)


@pytest.fixture
def target(tmp_path, monkeypatch):
    """A folder as `pip install --target` leaves it."""
    (tmp_path / "fitting-1.0.dist-info").mkdir()
    (tmp_path / "fitting-1.0.dist-info" / "RECORD").write_text("fitting/loop.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


@pytest.mark.parametrize("folder", ["", "other/lib/site-packages", "usr/lib/dist-packages"])
def test_a_library_is_known_wherever_it_is_installed(target, folder, x):
    fit = install(target / folder)
    fit(x)  # here
    (finding,) = findings("host read")
    assert (finding.file, finding.line, finding.count) == (__file__, line(), 6)
    assert finding.place.endswith("inside fitting/loop.py:4 and 1 other line")
    assert "an option of fitting" in finding.advice


def test_the_users_code_beside_a_library_is_still_the_users(target, x):
    install(target, "mine")(x)
    assert sorted((f.place, f.code) for f in findings("host read")) == [
        ("loop.py:4", "x.item()"),
        ("loop.py:5", "float(x)"),
    ]


@pytest.mark.parametrize("is_command", [False, True])
def test_a_stack_with_no_line_of_the_users(target, x, is_command):
    fit, command = install(target), target / "bin" / "fit"
    command.parent.mkdir()
    command.write_text("import sys\nsys.exit(main(x))\n")
    if is_command:
        with pytest.raises(SystemExit):
            runpy.run_path(str(command), {"main": fit, "x": x})
    else:
        thread = threading.Thread(target=fit, args=(x,))
        thread.start()
        thread.join()
    (finding,) = findings("host read")
    if is_command:
        assert finding.file == __file__  # the launcher is passed over
    else:
        assert "fitting/loop.py:4 and 1 other line, which no line of yours" in finding.place
        assert (finding.code, finding.advice[:18]) == ("", "Look for an option")


@pytest.fixture
def gpt():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, n_positions=32)
    return transformers.GPT2LMHeadModel(config).eval().to(DEVICE)


def test_generate_is_told_of_the_static_cache(gpt, no_padding):
    prompt = torch.tensor([[1, 2, 3]]).to(DEVICE)
    with pytest.warns(PerformanceWarning, match='cache_implementation="static"') as caught:
        gpt.generate(prompt, max_new_tokens=7, do_sample=False, pad_token_id=0)  # here
    (warning,) = (w for w in caught if w.category is PerformanceWarning)
    explanation = lazytpu.explain()
    assert {warning.lineno, *(finding.line for finding in explanation.findings)} == {line()}
    (advice,) = (finding.advice for finding in explanation.findings if finding.advice)
    assert "static" in advice and len(explanation.findings) <= 4
    assert "more (" not in str(explanation)


def test_generate_with_a_static_cache_is_told_to_pad_its_prompts(gpt, no_padding):
    for length in (3, 4):
        prompt = torch.ones(1, length, dtype=torch.long).to(DEVICE)
        gpt.generate(prompt, max_new_tokens=1, pad_token_id=0, cache_implementation="static")
    (advice,) = (finding.advice for finding in findings("recompile") if finding.advice)
    assert "pad_to_multiple_of" in advice and "static" not in advice
