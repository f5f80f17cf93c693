"""Runs the `example` of every rule that has one."""

import re

import pytest
import torch

import lazytpu
from lazytpu.lowering.registry import rules
from tests.support import ROOT, assert_matches_cpu, needs_libtpu, to_device


def examples():
    targets = {}
    for target, rule in rules().items():
        if rule.example:
            targets.setdefault(id(rule), (rule.example, []))[1].append(target)
    return [pytest.param(*pair, id=str(pair[1][0])) for pair in targets.values()]


@pytest.mark.parametrize(("example", "targets"), examples())
def test_example_matches_cpu(example, targets, tpu_lint):
    assert_matches_cpu(targets[0].overloadpacket, *example())


def graph_of(example, targets):
    result = targets[0].overloadpacket(*to_device(example()))
    return lazytpu.graph(*torch.utils._pytree.tree_leaves(result))


@pytest.mark.parametrize(("example", "targets"), examples())
def test_example_reaches_its_rule(example, targets):
    text = graph_of(example, targets).stablehlo()
    assert any((rules()[target].name or str(target)) in text for target in targets)


@needs_libtpu
@pytest.mark.parametrize(("example", "targets"), examples())
def test_example_compiles_for_a_tpu(example, targets):
    assert graph_of(example, targets).compile_for("v5e:2x2").fits


def test_the_guide_quotes_real_rules():
    guide = (ROOT / "docs/adding-an-op.md").read_text()
    source = "".join(path.read_text() for path in ROOT.glob("lazytpu/lowering/ops/*.py"))
    quoted = re.findall(r"```python\n(@rule.*?)```", guide, re.DOTALL)
    assert quoted and all(code in source for code in quoted)
