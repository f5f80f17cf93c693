"""Functions made of random reads and writes of Python's state, which also changes between calls."""

import io
import random
import types

import pytest
import torch

import lazytpu
from tests.replay.loops import compare
from tests.support import DEVICE

CALLS = 20
PLACES = [
    "n",
    "m",
    "o.a",
    "o.b",
    "p.a",
    "Box.c",
    "d['a']",
    "d['b']",
    "l[0]",
    "l[-1]",
    "vars(o)['a']",
]
READS = [
    *PLACES,
    *PLACES,
    *("i", "len(log)", "len(d)", "d.get('c', 1)", "sum(d.values())", "max(l)", "o.c", "o.shown"),
    *("float(host)", "x[1].item()", "getattr(o, 'e', 2)", "('c' in d)", "(o is p)", "0.5", "3"),
]
EXPRESSIONS = [
    "{}",
    "{}",
    "({} + {})",
    "({} * 0.5)",
    "({} % 3)",
    "min({}, {})",
    "half({})",
    "({}, 1)[0]",
]
WRITES = [
    *("{place} = {value}", "{place} += 1", "{place} += {value}", "log.append({value})"),
    *(
        "d['c'] = {value}",
        "d.pop('c', None)",
        "d.update(a={value})",
        "l.reverse()",
        "o.e = {value}",
    ),
    *("host.add_({value})", "y = y + {value}", "total.add_({value})", "log.append(y.sum())"),
    *("print({value}, file=file)", "o.a, o.b = o.b, o.a", "log.append([{value}])"),
]
CHANGES = [
    *WRITES[:9],
    "p = o",
    "p = Box()",
    "log = []",
    "host.fill_(1)",
    "l.append(2)",
    "del Box.c; Box.c = 1",
]
SETUP = """
class Box:
    c = 1
    shown = property(lambda self: self.a)

    def __init__(self):
        self.a, self.b = 1, 2.5

def half(value):
    return value / 2

n, m, o, p, d, l, log = 0, 1.5, Box(), Box(), {"a": 1, "b": 0.25}, [1, 2.0], []
"""


def statement(chance, forms, reads=READS):
    def value():
        return chance.choice(EXPRESSIONS).format(*chance.choices(reads, k=2))

    line = chance.choice(forms).format(place=chance.choice(PLACES), value=value())
    return f"if {value()} > 2: {line}" if chance.random() < 0.2 else line


def state_of(script):
    s = types.SimpleNamespace(**script)
    log = [each.item() if torch.is_tensor(each) else each for each in s.log]
    held = s.n, s.m, vars(s.o), vars(s.p), s.Box.c, s.d, s.l, log, s.file.getvalue()
    return repr((*held, s.host.item(), s.total.item()))  # which tells 1 from 1.0, and keys' order


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_results_and_state_are_the_plain_functions(first):
    replays = 0
    for seed in range(first, first + 20):
        chance = random.Random(seed)
        body = [statement(chance, WRITES) for _ in range(chance.randint(1, 5))]
        text = "\n    ".join(["def step(x, i):", "global n, m", "y = x", *body, "return y"])
        changes = [
            statement(chance, CHANGES, PLACES) if chance.random() < 0.15 else ""
            for _ in range(CALLS)
        ]

        def loop(wrap, text=text, changes=changes):
            script = {"file": io.StringIO(), "host": torch.zeros((), dtype=torch.float64)}
            script |= {"total": torch.zeros(()).to(DEVICE), "__name__": "script"}
            exec(compile(SETUP + text, "script.py", "exec"), script)
            step, seen = wrap(script["step"]), []
            for i, change in enumerate(changes):
                exec(change, script)
                seen.append(
                    (step(torch.tensor([1.0, i % 5]).to(DEVICE), i).cpu(), state_of(script))
                )
            return seen

        try:
            compare(loop, most_runs=None, is_exact=False)
        except AssertionError as error:
            error.add_note(f"Seed {seed}:\n{text}\nBetween calls: {changes}")
            raise
        replays += lazytpu.metrics().replays
    assert replays > 20 * CALLS / 3
