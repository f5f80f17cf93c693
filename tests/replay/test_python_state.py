"""Ways to read and write Python's state in a step. Each gives what the plain function gives.

A case is `setup | the step's statements | what changes in the middle`, with `;` for a new line. The
step multiplies by `k`, and `seen` is evaluated after each call.
"""

# ruff: noqa: E501
import random
import textwrap

import numpy as np
import pytest
import torch

import lazytpu
from tests.replay.loops import compare, reasons, runs
from tests.support import DEVICE

CALLS, CHANGE = 14, 8
PRELUDE = """
import abc, array, bisect, collections, contextlib, contextvars, copy, ctypes, dataclasses, datetime
import decimal, enum, fractions, functools, heapq, io, itertools, json, logging, math, operator, os
import pathlib, pickle, queue, random, re, struct, sys, threading, time, types, warnings, weakref
import numpy as np, torch
from types import SimpleNamespace as NS

class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)

o, d, l, n, seen = Box(a=2, b=3), {"a": 2, "b": 3}, [2, 3], 2, lambda: (vars(o), d, l, n)
"""

REPLAYED = """
 | k = o.a | o.a = 5
 | k = d["a"] + d.get("c", 1) | d["c"] = 4
 | k = l[0] + l[-1] | l.append(7)
 | k = n | n = 2.5
 | k = sum(l) | l[1] = 9
 | k = sum(d.values()) | del d["a"]
 | k = len(d) + ("c" in d) | d["c"] = 1
 | k = [*d.values()][0] | d["a"] = d.pop("a")
 | k = 2 if l else 3 | l.clear()
 | k = 2 if hasattr(o, "c") else 3 | o.c = None
 | k = getattr(o, "c", 1) | Box.c = 4
 | k = o.a | Box.a = property(lambda self: 7)
 | k = o.a | o.__class__ = type("Other", (), {"a": property(lambda self: 7)})
 | k = 2 if o else 3 | Box.__bool__ = lambda self: False
 | k = 2 if o.a is None else 3 | o.a = None
 | k = 2 if o.a is True else 3 | o.a = True
 | k = 2 if type(n) is int else 3 | n = 2.0
 | k = 2 if isinstance(n, float) else 3 | n = 2.0
 | k = abs(-2) | abs = lambda x: 5
 | k = globals()["n"] | n = 5
 | k = step.__globals__["n"] | n = 5
 | k = sys.modules["math"].floor(n) | n = 5.5
 | k = int("{0.a}".format(o)) | o.a = 5
 | k = int("%(a)d" % d) | d["a"] = 5
 | k = len(f"{l}{d!r}") | l.append(100)
 | k = len(json.dumps(d)) | d["long"] = [1]
 | k = copy.copy(o).a + copy.deepcopy(o).b | o.b = 5
 | k = dict(**d)["a"] + max(*l) | d["a"] = 5
 | a, b = l; k = a - b | l.reverse()
 | k = sorted(d, key=d.get).index("a") | d["a"] = 5
 | k = functools.reduce(operator.mul, l) | l[0] = 5
 | k = operator.itemgetter("a")(d) | d["a"] = 5
 | k = operator.methodcaller("get", "a")(d) | d["a"] = 5
 | k = int(np.array(l).sum()) | l[0] = 5
 | k = torch.tensor(l).sum().item() | l[0] = 5
 | k = 2 if 5 in l else 3 | l[0] = 5
 | k = bisect.bisect(l, 2) | l[1] = 2
 | try:;  k = d["c"];except KeyError:;  k = 1 | d["c"] = 5
 | match o:;  case Box(a=2): k = 1;  case _: k = 4 | o.a = 5
 | import math as m; k = getattr(m, "_boost", 1) | math._boost = 2
a, b = NS(x=1), NS(x=1) | k = 2 if a == b else 3 | b.x = 2
a = NS(x=1) | k = len(repr(a)) | a.x = 100
a, b = Box(), Box() | k = 2 if a is b else 3 | b = a
a, b = [], [] | a.append(1); k = len(b); a.pop() | b = a
s = {1, 2} | k = len(s & {1, 5}) | s.add(5)
t = (1, [2]) | k = t[1][0] | t[1][0] = 5
t = collections.namedtuple("T", "x y")(1, 2) | k = t.y | t = t._replace(y=5)
q = collections.deque([1, 2], 2) | k = q[0] | q.append(5)
c = collections.ChainMap({}, d) | k = c["a"] | c.maps[0]["a"] = 5
c = collections.UserDict(a=2) | k = c["a"] | c["a"] = 5
c = types.MappingProxyType(d) | k = c["a"] | d["a"] = 5
v = d.values() | k = sum(v) | d["a"] = 5
r = range(3) | k = sum(r) | r = range(4)
p = re.compile("a+") | k = len(p.match("aab")[0]) | p = re.compile("a+b")
p = pathlib.PurePosixPath("a/b") | k = len(p.name) | p = p / "long"
p = fractions.Fraction(1, 2) | k = float(p * 2) | p = fractions.Fraction(3, 2)
p = np.float32(2) | k = float(p) | p = np.float32(5)
p = np.arange(3) | k = int(p[1]) | p[1] = 5
p = torch.tensor(2.0) | k = math.sqrt(p) | p.fill_(9)
p = torch.tensor([2.0, 3.0]) | k = max(p.tolist()) | p[0] = 9
p = torch.tensor([2.0, 3.0]) | k = float(sum(p)) | p[0] = 9
p = torch.tensor([2.0, 3.0]) | k = float(p.numpy()[0]) | p[0] = 9
p = torch.tensor(1) | k = l[p] | p.zero_()
p = torch.tensor(1) | k = 2 if p else 3 | p.zero_()
p = torch.zeros(2); p.gain = 2 | k = p.gain | p.gain = 5
E = enum.Enum("E", "A B"); e = E.A | k = {E.A: 2, E.B: 5}[e] + e.value | e = E.B
D = dataclasses.make_dataclass("D", ["x"], slots=True); p = D(2) | k = dataclasses.astuple(p)[0] | p.x = 5
D = dataclasses.make_dataclass("D", ["x"], frozen=True); p = D(2); t = {D(2): 1, D(3): 4} | k = t[p] | p = D(3)
w = weakref.ref(o) | k = w().a | o.a = 5
w = weakref.proxy(o) | k = w.a | o.a = 5
w = weakref.WeakKeyDictionary({o: 2}) | k = w[o] | w[o] = 5
w = {id(o): 2} | k = w.get(id(o), 5) | keep = o; o = Box(a=2, b=3)
t = threading.local(); t.a = 2 | k = t.a | t.a = 5
v = contextvars.ContextVar("v", default=2) | k = v.get() | v.set(5)
lock = threading.Lock() | with lock: k = o.a | o.a = 5
f = lambda by=2: by | k = f() | f.__defaults__ = (5,)
f = lambda: 2 | k = f() | f.__code__ = (lambda: 5).__code__
f = lambda: f.a; f.a = 2 | k = f() | f.a = 5
f = functools.partial(max, 1, 2) | k = f() | f = functools.partial(max, 1, 5)
f = d.get | k = f("a") | d["a"] = 5
f = functools.cache(lambda: n) | k = f() | n = 5; f.cache_clear()
f = functools.singledispatch(lambda x: 2) | k = f(1) | f.register(int, lambda x: 5)
f = contextlib.contextmanager(lambda: (yield o.a)) | with f() as k: pass | o.a = 5
Box.c = functools.cached_property(lambda self: n); Box.c.__set_name__(Box, "c") | k = o.c | n = 5; del o.c
Box.__getattr__ = lambda self, name: d[name[0]] | k = o.apple | d["a"] = 5
Box.f = classmethod(lambda cls: cls.c); Box.c = 2 | k = o.f() | Box.c = 5
A = abc.ABCMeta("A", (), {}) | k = 2 if isinstance(o, A) else 3 | A.register(Box)
 | k = int(os.environ.get("_TEST_GAIN", "2")) | os.environ["_TEST_GAIN"] = "5"
 | k = torch.get_num_threads() * 0 + (torch.get_default_dtype() == torch.float32) | n = 1
log = logging.getLogger("step"); log.setLevel(30) | log.debug("x"); k = log.getEffectiveLevel() | log.setLevel(40)
 | n += 1 | n = 100
 | o.a += 1; d["a"] -= 2; l[0] = l[0] + 1 | o.a = 0
 | Box.count = getattr(Box, "count", 0) + 1; o.a = Box.count | Box.count = 100
 | d["c"] = d.get("c", 0) + 1 | d.clear()
d = collections.Counter() | d["c"] += 1 | d["c"] = 100
d = collections.defaultdict(list) | d["c"].append(x.sum().item()) | d.clear()
 | d.setdefault("c", []).append(i) | del d["c"]
 | n += 1; k = 2 if n % 7 == 0 else 3 | n = 0
 | n += 1; k = 1 / n | n = 100
 | n += 1; k = n | n = 20
 | n += 1; o.a += (x.sum().item() - o.a) / n | o.a = 0.0
 | o.a = 0.9 * o.a + 0.1 * float(x.sum()) | o.a = 0.0
 | o.a = min(o.a * 1.5, 1e9); k = o.a | o.a = 3.0
o.a = 0.0 | o.a = max(o.a, x.sum().item()) | o.a = 1e3
 | n += int((x > 4).sum()) | n = 0
 | l.append(i); k = len(l) | l.clear()
 | l.append(f"step {i}: {x.sum().item():.1f}") | l.clear()
 | l.append({"loss": x.sum().item(), "kind": "train"}) | l.clear()
 | n += 1; l.append({"step": n, "loss": x.sum().item()}); l.append((n, "train")) | l.clear()
 | r = [i, 0]; l.append(r); y = x.sum().item(); l.append(r) | l.clear()
 | r = {"step": i % 2}; l.append(r); r["loss"] = x.sum().item(); r["step"] = 7 | l.clear()
 | l.append([i % 2, *d]); l.append({"a": i % 2, **d}); l.append((i % 2, *d, 1)) | d["c"] = 1
 | f = lambda by=i % 2, *, plus=n: by + plus; k = f() | n = 5
 | try:;  l.append((i % 2, 1 // (i % 2)));except ZeroDivisionError as e:;  l.append(e.args) | n = 1
 | l.append(i % 2); x.sum().item(); k = l.pop() | n = 1
 | l.extend([1, 2]); l += [3] | l = []
l = collections.deque([0.0] * 2, 2) | l.append(x.sum().item()); o.a = sum(l) / len(l) | l[0] = 9.0
 | o.a, o.b = o.b, o.a; k = o.a | o.a = 7
 | l.reverse(); k = l[0] | l[0] = 7
 | o.a = 2; d["a"] = 2; l[0] = 2 | o.a = d["a"] = l[0] = 5
 | d.update(a=2); o.__dict__.update(a=2) | o.a = d["a"] = 5
 | d.pop("c", None); vars(o).pop("c", None) | d["c"] = o.c = 1
 | o.c = [1]; o.c.append(x.sum().item()); o.c.append(2) | o.c.clear()
 | o.c = 1; k = o.c; del o.c | o.c = 5
 | o.a = not o.a; k = 2 if o.a else 3 | o.a = 0
 | o.a = "odd" if i % 2 else "even" | o.a = None
s = set(); seen = lambda: sorted(s) | s.add(i % 2) | s.clear()
p = torch.zeros(()); seen = p.item | p.add_(1); k = p.item() | p.fill_(100)
p = torch.zeros(3); seen = p.tolist | p.add_(x.cpu()) | p.zero_()
f = io.StringIO(); seen = f.getvalue | f.write(f"{x.argmax().item()} {i}\\n") | f = io.StringIO(); seen = f.getvalue
f = io.StringIO(); seen = f.getvalue | print("step", i, x.sum().item(), file=f, flush=True) | n = 1
 | warnings.warn(f"call {i}") | n = 1
 | k = float("%.0f" % (i / 20)) + 1 | n = 1
 | k = 2 if float(torch.rand(1)) < 0.2 else 3 | torch.manual_seed(1)
"""

#: With what `explain()` names.
RUN = """
 | k = random.random() < 0.2 | n = 1 | random.Random.random
f = functools.partial(random.random) | k = f() < 0.2 | n = 1 | random.Random.random
f = iter(random.random, None) | k = next(f) < 0.2 | n = 1 | iterator `f`
 | k = next(iter(random.random, None)) < 0.2 | n = 1 | random.Random.random
 | k = next(map(random.Random.random, [random._inst])) < 0.2 | n = 1 | random.Random
 | k = collections.defaultdict(random.random)[0] < 0.2 | n = 1 | random.Random.random
 | k = np.random.rand() < 0.2 | n = 1 | numpy.random
g = np.random.default_rng(0) | k = bool(g.random() < 0.2) | n = 1 | numpy.random
 | k = time.time() > 0 | n = 1 | time.time
 | k = datetime.datetime.now().year > 0 | n = 1 | datetime.now
 | k = os.path.exists(path) | open(path, "w").close() | posix.stat
seen = pathlib.Path(path).read_text | with open(path, "a") as f: f.write("x") | n = 1 | open
f = io.StringIO("2" * 8 + "5" * 9) | k = int(f.read(1)) | n = 1 | read
c = itertools.count() | k = next(c) >= 8 | n = 1 | iterator `c`
c = [itertools.count()] | k = list(map(next, c))[0] >= 8 | n = 1 | iterator `c[0]`
c = (j // 8 for j in range(99)) | for k in c: break | n = 1 | iterator `c`
b = bytearray([2]) | k = b[0] | b[0] = 5 | `b`
b = memoryview(bytearray([2])) | k = b[0] | b[0] = 5 | `b`
b = array.array("i", [2]) | k = sum(b) | b[0] = 5 | `b`
c = ctypes.c_int(2); b = ctypes.pointer(c) | k = b[0] | c.value = 5 | `b`
q = queue.SimpleQueue(); seen = q.qsize | q.put(1) | n = 1 | queue
p = np.zeros(2); seen = p.tolist | p[0] += 1 | n = 1 | `p`
p = np.zeros(2); seen = p.tolist | np.add(p, 1, out=p) | n = 1 | `p`
p = decimal.Decimal(2) | k = float(p) | p = decimal.Decimal(5) | `p`
p = torch.ones(2); seen = lambda: p.add_(1).tolist() | list(map(torch.Tensor.zero_, [p])) | n = 1 | writes to `p`
p = torch.zeros(3).to("lazytpu"); w = p.clone().requires_grad_() | p.add_(w) | n = 1 | history
from torch.utils.flop_counter import FlopCounterMode; m = FlopCounterMode(display=False) | with m: x @ x | n = 1 | it
import jax | k = float(jax.numpy.sum(2.0)) | n = 1 | jax
 | k = torch.lazytpu.memory_allocated() >= 0 | n = 1 | memory
p = torch.zeros(2); seen = p.tolist | p.numpy()[0] += 1 | n = 1 | NumPy
 | l.append(l[-1] + 1); k = l[-1] | n = 1 | `l.__len__()` changed
 | heapq.heappush(l, i) | n = 1 | `
 | n += 1; k = len(range(n)) | n = 50 | `n`
 | k = datetime.timedelta(seconds=i / 9).seconds | n = 1 | timedelta
 | torch.cov(x[:1]) | n = 1 | warning
 | k = eval("n") | n = 5 | eval
 | k = locals()["i"] // 8 | n = 1 | locals
 | k = sys._getframe().f_globals["n"] | n = 5 | _getframe
 | k = len(Box.__subclasses__()) | Sub = type("Sub", (Box,), {}) | __subclasses__
 | k = lazytpu.metrics().executions >= 8 | n = 1 | metrics
 | k = int(torch.get_rng_state().sum()) % 5 | torch.manual_seed(1) | random state
 | k = torch.initial_seed() % 5 | torch.manual_seed(1) | seed
 | torch.set_num_threads(1) | n = 1 | set_num_threads
 | t = threading.Thread(target=l.append, args=[1]); t.start(); t.join() | n = 1 | it
f = io.StringIO(); seen = f.getvalue | print(x, file=f) | n = 1 | prints
log = logging.Logger("s"); f = io.StringIO(); log.addHandler(logging.StreamHandler(f)); seen = f.getvalue | log.info("x") | n = 1 | Logger.info
"""


def cases(table):
    return [[part.strip() for part in line.split(" | ")] for line in table.strip("\n").splitlines()]


def loop_of(setup, statements, change, path):
    body = textwrap.indent(statements.replace("; ", "\n").replace(";", "\n"), "    ")
    step = f"def step(x, i):\n    global n, l\n    k = 1\n{body}\n    return x * k"

    def loop(wrap):
        random.seed(0), np.random.seed(0), path.unlink(missing_ok=True)
        script, seen = {"__name__": "script", "path": path, "lazytpu": lazytpu}, []
        exec(compile(f"{PRELUDE}\n{setup}\n{step}", "script.py", "exec"), script)
        wrapped = wrap(script["step"])
        with script["warnings"].catch_warnings(record=True, action="always") as caught:
            for i in range(CALLS):
                if i == CHANGE:
                    exec(change, script)
                result = wrapped((torch.arange(3.0) + i).to(DEVICE), i)
                seen.append((result.cpu(), repr(script["seen"]())))
        script["os"].environ.pop("_TEST_GAIN", None), vars(script["math"]).pop("_boost", None)
        return seen, [(str(each.message), each.filename, each.lineno) for each in caught]

    return loop


@pytest.mark.parametrize("case", cases(REPLAYED), ids=" | ".join)
def test_it_replays(case, tmp_path):
    compare(loop_of(*case, tmp_path / "file"), most_runs=CALLS - 5)


@pytest.mark.parametrize("case", cases(RUN), ids=" | ".join)
def test_it_runs_and_says_why(case, tmp_path):
    compare(loop_of(*case[:3], tmp_path / "file"), most_runs=None)
    assert runs() == CALLS and case[3] in reasons(), reasons()
