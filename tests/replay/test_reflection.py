"""Attributes that a step reaches by a name in a variable are followed like any other."""

import operator

import pytest
import torch

from tests.replay.loops import compare
from tests.support import DEVICE


class Options:
    def __init__(self):
        setattr(self, NAME, 1)

    def same(self, unused):
        return self


def same(x):
    return x


def look_up(entries, name):
    return entries[name]


NAME = "".join(reversed("niag"))  # no constant in this file spells it
READS = [
    "getattr(o, name)",
    "getattr(o, name, same(0))",
    "getattr(held[0], name)",
    "getattr(held[zero], name)",
    "getattr({'a': o}['a'], name)",
    "getattr(named['a'], name)",
    "getattr(same(o), name)",
    "getattr(o.same(zero), name)",
    "getattr(o, same(name))",
    "getattr(o, head + tail)",
    "getattr(o, head and name)",
    "getattr(o, head + same(tail))",
    "sum([getattr(o, each) for each in [name]])",
    "next(getattr(o, each) for each in [name])",
    "((chosen := name) and getattr(o, chosen))",
    "(hasattr(held[0], 'real') and getattr(o, name))",
    "o.__getattribute__(name)",
    "o.__getattribute__(head + tail)",
    "object.__getattribute__(o, name)",
    "o.__dict__[name]",
    "o.__dict__.get(name)",
    "o.__dict__.get(head + tail)",
    "look_up(o.__dict__, name)",
    "vars(o)[name]",
    "o.__getstate__()[name]",
    "sum(vars(o).values())",
    "getter(o)",
    "alias(o, name)",
    "operator.attrgetter(name)(o)",
    "operator.attrgetter('real', name)(o)[1]",
]


@pytest.mark.parametrize("read", READS)
def test_a_change_is_followed(read, tmp_path):
    source = "def step(x, o, name, head, tail, same, zero):\n"
    source += f"    held, named = [o], {{'a': o}}\n    return x * {read}\n"
    (path := tmp_path / "script.py").write_text(source)
    script = {"operator": operator, "look_up": look_up}
    script |= {"getter": operator.attrgetter(NAME), "alias": getattr}
    exec(compile(source, path, "exec"), script)

    def loop(wrap):
        options, x, seen = Options(), torch.ones(2).to(DEVICE), []
        options.real = 0
        step = wrap(lambda x: script["step"](x, options, NAME, NAME[:2], NAME[2:], same, 0))
        for i in range(16):
            setattr(options, NAME, 2 + i // 11)
            seen.append(step(x).cpu())
        return seen

    compare(loop, most_runs=10)
