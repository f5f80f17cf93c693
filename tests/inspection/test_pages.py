"""The notebook views: self-contained, escaped, and small however large the graph."""

import re
import sys
import tomllib
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lazytpu
from benchmarks import workloads
from lazytpu.inspection import drawing, memory_plot
from lazytpu.tape.tape import state
from tests.support import DEVICE, ROOT

pytestmark = [
    pytest.mark.usefixtures("nothing_compiled_yet"),
    pytest.mark.filterwarnings("ignore::lazytpu.errors.PerformanceWarning"),
]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)
        drawings = map(ElementTree.fromstring, re.findall(r"<svg.*?</svg>", html, re.DOTALL))
        #: The titles of each drawing's boxes.
        self.drawings = [[text.text for text in svg.iter("text")][::2] for svg in drawings]

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_a_small_graph_is_drawn_op_by_op():
    x = torch.ones(3, 3).to(DEVICE)
    y = (x @ x).relu()
    html = lazytpu.graph(y)._repr_html_()
    page = Page(html)
    assert [title.split()[0] for title in page.drawings[0]] == ["mm", "relu", "x"]
    for part in ("y: f32[3, 3] = relu(v0)", "stablehlo.dot_general", "y = (x @ x).relu()"):
        assert part in page.text
    assert html.isascii() and "http" not in html and "url(" not in html


@pytest.mark.parametrize("graphlay", ["missing", "too new"])
def test_without_graphlay_the_page_has_the_listing_and_says_what_to_install(graphlay, monkeypatch):
    if graphlay == "missing":
        monkeypatch.setitem(sys.modules, "graphlay", None)
    else:
        monkeypatch.setattr(drawing.metadata, "version", lambda _: "0.4.0")
    y = torch.ones(2).to(DEVICE)
    for _ in range(100):
        y = y.sin()
    html = lazytpu.graph(y)._repr_html_()
    page = Page(html)
    assert not page.drawings and "<details open><summary>IR" in html
    assert "y: f32[2] = sin(v98)" in page.text and "stablehlo.sine" in page.text
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (requirement,) = project["optional-dependencies"]["notebook"]
    assert f'pip install "{requirement}"' in page.text


def test_a_transformer_step_folds_by_module():
    model, x, y = (part.to(DEVICE) for part in workloads.build("deep"))
    optimizer = torch.optim.AdamW(model.parameters())
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    step, block, backward, *_ = Page(lazytpu.graph()._repr_html_()).drawings
    assert {"blocks.0..11 (12 alike)", "backward", "optimizer", "x", "y"} <= set(step)
    assert {"layer_norm · ln1", "linear · qkv"} <= set(block)
    assert "blocks.11..0 (12 alike)" in backward
    optimizer.zero_grad()
    del model, optimizer


def test_live_bytes_are_plotted_by_module():
    def block():
        return nn.Sequential(nn.Linear(4, 256, bias=False), nn.Linear(256, 4, bias=False))

    model, x = nn.Sequential(block(), block(), block()).to(DEVICE), torch.ones(1024, 4).to(DEVICE)
    model(x).sum().backward()
    graph = lazytpu.graph()
    inputs, wide, *others = memory_plot.bands(graph._listing, graph._lowered.out_spec.donors)
    assert set(inputs.live) == {x.nbytes + sum(p.nbytes for p in model.parameters())}
    # Each block's wide activation waits for backward, and only the gradients are left at the end.
    assert wide.name == "model.*.0" and 3 * 2**20 <= wide.live.max() < 3.1 * 2**20
    assert wide.live[0] == 0 and wide.live[-1] // model[0][0].weight.nbytes == 3
    html = graph._repr_html_()
    assert html.count("clip-path:polygon") == 2 + len(others)
    assert re.search(r"about 4\.\d+ MiB live at the peak", Page(html).text)
    assert "model(x).sum().backward()`), in backward" in Page(html).text


def one_line(x):
    for _ in range(2500):
        x = x.sin() + x
    return x


def many_lines(x):
    scope = {"x": x, "first": x}
    exec(compile("x = x.sin() + first\n" * 2500, "generated.py", "exec"), scope)
    return scope["x"]


def many_modules(x):
    layers = (layer for _ in range(2500) for layer in (nn.Tanh(), nn.Sigmoid()))
    many_modules.model = nn.Sequential(*layers)
    return many_modules.model(x)


@pytest.mark.parametrize("build", [one_line, many_lines, many_modules])
def test_5000_ops_fold_into_a_few_small_drawings(build):
    state.tape.review_at = 10**6  # or the graph would be cut as one with no barrier
    html = lazytpu.graph(build(torch.ones(2).to(DEVICE)))._repr_html_()
    page = Page(html)
    assert "forward 5,000 ops" in page.text and "cut after 1,000 lines" in page.text
    assert 1 <= len(page.drawings) <= 8
    assert all(2 <= len(boxes) <= 40 for boxes in page.drawings)
    assert len(html) < 1_000_000


def test_an_empty_graph_has_a_page():
    assert "0 outputs" in Page(lazytpu.graph()._repr_html_()).text


def test_users_text_stays_text(tmp_path):
    hostile = "<img src=x onerror=alert(1)>\"'&{0}"
    script = tmp_path / f"{hostile}.py"
    script.write_text("y = model[name](x).sum().item()  # </pre><script>alert(1)</script>\n")
    model = nn.ModuleDict({hostile: nn.Linear(2, 2)}).to(DEVICE)
    for size in (3, 5):
        scope = {"model": model, "name": hostile, "x": torch.ones(size, 2).to(DEVICE)}
        exec(compile(script.read_text(), script, "exec"), scope)
    for view in (lazytpu.last_graph(), lazytpu.explain()):
        page = Page(view._repr_html_())
        assert f"{hostile}.py:1" in page.text and "<script>alert(1)</script>" in page.text
        assert not page.tags & {"img", "script"} and not page.attributes & {"src", "onerror"}
