"""What a graph shows as text, and that looking changes nothing."""

import ast
import io
import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console
from torch import nn

import lazytpu
from lazytpu.diagnostics.view_text import view_text
from lazytpu.errors import LazyTPUError
from lazytpu.ir import Layout
from tests.planted import line
from tests.support import DEVICE

pytestmark = pytest.mark.usefixtures("nothing_compiled_yet")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 4), nn.ReLU())
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.body(x))


def train_step(model, optimizer, batch, barrier=False):
    optimizer.zero_grad()
    loss = F.mse_loss(model(batch), batch[:, :3])
    loss.backward()
    optimizer.step()
    if barrier:
        lazytpu.mark_step()
    return loss


def statement(text, part):
    return next(row for row in text.splitlines() if part in row and "# >>>" not in row)


def test_a_model_that_only_its_caller_holds_is_named():
    def run():
        return (model := Net().to(DEVICE))(torch.ones(2, 6).to(DEVICE)), {1: [[[model]]]}

    y, _held = run()
    assert "body.0.weight" in str(lazytpu.graph(y))


def test_a_model_of_which_only_a_part_runs_is_named():
    trainer = SimpleNamespace(models={"actor": Net().to(DEVICE)})
    y = trainer.models["actor"].body[0](torch.ones(2, 6).to(DEVICE))
    assert "body.0.weight" in str(lazytpu.graph(y))


def test_the_ir_has_types_lines_and_names():
    x = torch.ones(2, 5).to(DEVICE)
    y = x[:, 1:3].T.softmax(0) * 1.5  # here
    rows = [" ".join(row.split()) for row in str(lazytpu.graph(y)).splitlines()]
    place = f"# test_graphs.py:{line()}"
    assert rows[:3] == ["def step(", "x: f32[2, 5],", "):"]
    assert f"v0: f32[2, 2] = x[:, 1:3].T {place}" in rows
    assert f"y: f32[2, 2] = mul(v1, 1.5) {place}" in rows
    assert rows[-1] == "return y"


@pytest.mark.parametrize("launched", [False, True])
def test_a_training_step_names_its_phases_modules_and_state(launched):
    for _ in range(2):  # the second model runs the first one's programs, under its own names
        model, batch = Net().to(DEVICE), torch.rand(8, 6).to(DEVICE)
        optimizer = torch.optim.Adam(model.parameters())
        for barrier in (True, launched):
            loss = train_step(model, optimizer, batch, barrier)
        text = str(lazytpu.last_graph() if launched else lazytpu.graph())
        lazytpu.mark_step()
    assert re.findall(r"---- (\w+) ----", text) == ["forward", "backward", "optimizer"]
    assert "body_0_weight: f32[4, 6]" in statement(text, "# parameter body.0.weight")
    assert "# state head.bias.exp_avg_sq" in text and "# gradient head.weight.grad" in text
    assert "batch: f32[8, 6]" in text and f"loss: f32{list(loss.shape)} = " in text
    forward, backward = (statement(text, op) for op in ("= relu(", "= threshold_backward("))
    assert forward.endswith(" in body.1")
    assert backward.partition("#")[2] == forward.partition("#")[2]


def test_statements_that_a_notebook_compiles_one_by_one_are_told_apart():
    model = nn.Linear(2, 1).to(DEVICE)
    loss = model(torch.ones(2).to(DEVICE))
    scope = {"loss": loss, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    for part in ast.parse("loss.backward()\noptimizer.step()").body:
        exec(compile(ast.Module([part], []), "cell", "exec"), scope)
    phases = re.findall(r"---- (\w+) ----", str(lazytpu.graph()))
    assert phases == ["forward", "backward", "optimizer"]


def test_only_the_work_behind_the_given_tensors_is_shown():
    x = torch.ones(4).to(DEVICE)
    a = x.sin()
    b = x.cos()
    assert "cos(" not in str(lazytpu.graph(a)) and "sin(" not in str(lazytpu.graph(b[1:]))
    assert "f32[3] = b[1:]" in str(lazytpu.graph(b[1:]))
    assert "sin(" in str(lazytpu.graph()) and "cos(" in str(lazytpu.graph())
    assert str(lazytpu.graph(x)) == "def step():\n    return"


def test_looking_runs_nothing_and_changes_no_key():
    def step(look):
        hidden = torch.ones(3, 4).to(DEVICE).tanh()
        result = hidden[1:].sum()
        if look:
            before = lazytpu.metrics()
            for graph in (lazytpu.graph(), lazytpu.graph(hidden.T, result)):
                assert "tanh" in graph.hlo() and "tanh" in graph._repr_html_()
            assert lazytpu.metrics() == before
        del hidden
        expected = lazytpu.graph().stablehlo() if look else None
        lazytpu.mark_step()
        return expected

    assert step(look=True) == lazytpu.last_graph().stablehlo()
    assert lazytpu.metrics().compiles == 1
    step(look=False)
    assert (lazytpu.metrics().compiles, lazytpu.metrics().cache_hits) == (1, 1)


def test_a_graph_is_a_snapshot():
    x = torch.ones(3).to(DEVICE).sin()
    graph = lazytpu.graph()
    x.cos_()
    lazytpu.mark_step()
    assert "cos" not in str(graph) and "cosine" not in graph.stablehlo()


def test_misuse_gets_a_clear_error():
    with pytest.raises(LazyTPUError, match="no graph has been launched"):
        lazytpu.last_graph()
    with pytest.raises(TypeError, match="not one on cpu"):
        lazytpu.graph(torch.ones(1))
    with pytest.raises(TypeError, match="not list"):
        lazytpu.graph([])


def test_shardings_are_shown():
    x = lazytpu.shard(torch.ones(4, 6).to(DEVICE), lazytpu.Mesh({"data": 2}), ["data", None])
    y = x.exp()
    pending = lazytpu.graph(y)
    lazytpu.mark_step()
    for text in (str(pending), pending._repr_html_()):
        assert "f32[4, 6] @ [data:2, -]" in text and "Mesh(" in text
    assert "y: f32[4, 6] @ [data:2, -] = exp(x)" in str(lazytpu.last_graph())


def test_a_terminal_gets_colour_and_obeys_none_of_the_users_text():
    name = "[bold red]\x1b[2J\nlayer"
    model = nn.ModuleDict({name: nn.Linear(2, 2)}).to(DEVICE)
    graph = lazytpu.graph(model[name](torch.ones(2).to(DEVICE)))
    console = Console(file=io.StringIO(), force_terminal=True, color_system="standard", width=300)
    console.print(graph)
    shown = console.file.getvalue()
    assert "\x1b[36mf32[2, 2]" in shown and "\x1b[2J" not in shown
    assert re.sub(r"\x1b\[[\d;]*m", "", shown) == f"{graph}\n"
    assert r"[bold red]\x1b[2J\nlayer.weight" in str(graph)


VIEWS = [
    lambda x: x[1:],
    lambda x: x[..., :2],
    lambda x: x[..., 1::2],
    lambda x: x[-1],
    lambda x: x[None],
    lambda x: x.transpose(0, -1),
    lambda x: x.movedim(0, -1),
    lambda x: x.expand(2, *x.shape),
    lambda x: x.view(-1),
    lambda x: x.view(2, -1),
    lambda x: x.diagonal(),
    lambda x: x.unfold(-1, 2, 1),
]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.permutations(range(3)), st.lists(st.sampled_from(VIEWS), max_size=4))
def test_the_text_of_a_view_makes_that_view(order, steps):
    base = view = torch.arange(48.0).view(2, 4, 6).permute(order)
    for step in steps:
        try:
            view = step(view)
        except (RuntimeError, IndexError):
            break
    text = view_text(Layout.of(base), Layout.of(view), view.storage_offset())
    assert torch.equal(eval(f"base{text}"), view), text
