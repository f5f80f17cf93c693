import collections
import gc
import os
import signal
import tempfile

import pytest

# Before jax loads: libtpu must not look for a cloud metadata server.
os.environ.setdefault("LAZYTPU_PLATFORM", "cpu")
if os.environ["LAZYTPU_PLATFORM"] != "tpu":
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")  # for meshes; other tests use the first
# Tests count compiles, so an earlier run's executables must not serve them.
_cache = tempfile.TemporaryDirectory(prefix="lazytpu-tests-")
os.environ["LAZYTPU_CACHE_DIR"] = _cache.name
os.environ["LAZYTPU_CACHE_MB"] = "0"
os.environ.setdefault("_LAZYTPU_SELF_CHECK", "programs")

pytest.register_assert_rewrite("tests.support")

collect_ignore = ["libraries"]  # `make test-libraries` names that folder


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="treat each test as `optimized`")
    parser.addoption("--combinations", type=int, default=1, help="how many sets of features to try")


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or each full collection would walk all that the frameworks have imported


@pytest.fixture
def machine_code(request):
    """Unoptimized, since making it would take most of the suite's time, unless the test says."""
    from lazytpu.execute import programs
    from tests import support

    if request.node.get_closest_marker("optimized") or request.config.getoption("optimized"):
        programs.forget()  # they name the executables of earlier tests
        yield
    else:
        with support.compiling_quickly():
            yield


@pytest.fixture(autouse=True)
def clean_device(machine_code):
    """Each test starts with zeroed counters and a fixed seed, and must leave no error pending."""
    import torch

    import lazytpu
    from lazytpu.padding import resizing

    resizing._expected.clear()  # or an upload would wait on the host for an earlier test's padding
    lazytpu.reset_metrics()
    torch.manual_seed(0)
    yield
    lazytpu.mark_step(wait=True)


@pytest.fixture
def nothing_compiled_yet(clean_device, monkeypatch):
    """For tests that ask why a step compiled: no other test's program may serve it."""
    from lazytpu.diagnostics import journal
    from lazytpu.execute import programs
    from lazytpu.lru import LRU
    from lazytpu.runtime import compiling, executables

    compiling.forget()
    monkeypatch.setattr(executables, "_loaded", LRU(capacity=256))
    programs.forget()
    journal.new_programs.clear()
    journal.last_launch.clear()


@pytest.fixture
def poisoning(nothing_compiled_yet, monkeypatch):
    from lazytpu.execute import programs

    monkeypatch.setenv("_LAZYTPU_SELF_CHECK", "programs,padding")
    yield
    programs.forget()  # lest a later test run a poisoned one


@pytest.fixture
def cut_everywhere(clean_device, monkeypatch):
    """Every step runs in pieces of a few ops, with every body spliced in."""
    import lazytpu
    from lazytpu.execute import programs
    from lazytpu.pieces import cutting

    def choose(function, nodes, history):
        return cutting.Cuts(len(nodes), range(2, len(nodes), 5), is_long=True)

    monkeypatch.setattr(cutting, "choose", choose)
    monkeypatch.setitem(vars(cutting.POLICY), "least_expanded", 2)
    programs.forget()
    yield
    lazytpu.mark_step(wait=True)
    programs.forget()


@pytest.fixture
def squeezed(clean_device, monkeypatch):
    """Every step is planned as if there were 1 KiB of room, and then runs with no limit."""
    import lazytpu
    from lazytpu.execute import programs
    from lazytpu.execute.one_device import OneDevice

    monkeypatch.setattr(OneDevice, "memory_limit", lambda self: 2**40)
    monkeypatch.setattr(OneDevice, "free_bytes", lambda self, step: 1024)
    monkeypatch.setattr(OneDevice, "free_garbage", lambda self: None)
    programs.forget()
    yield
    lazytpu.mark_step(wait=True)
    programs.forget()


@pytest.fixture
def whole(monkeypatch):
    monkeypatch.setenv("LAZYTPU_COMPILE", "whole")


@pytest.fixture
def no_padding(monkeypatch):
    monkeypatch.setenv("LAZYTPU_PADDING", "off")


@pytest.fixture
def usual_ctrl_c():
    """A suite that is started as a background job inherits an ignored SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def relowering(monkeypatch):
    """Each hit in the cache of programs is lowered again, and must give the same text."""
    monkeypatch.setenv("_LAZYTPU_SELF_CHECK", "programs,keys")


@pytest.fixture
def tpu_lint(monkeypatch):
    """What is lowered during the test must have nothing that a TPU refuses or emulates."""
    import torch

    from lazytpu.ir.bodies import Scan
    from lazytpu.lowering.program import Lowering
    from lazytpu.lowering.target import Target
    from lazytpu.passes.tpu_lint import findings

    found, lower = [], Lowering.run

    def dtypes_in(function):
        yield from (type_.dtype for type_ in function.types.values())
        for op in {node.op for node in function.nodes}:
            for body in filter(None, [op.body, *(x.body for x in op.args if isinstance(x, Scan))]):
                yield from dtypes_in(body)

    def lower_and_lint(lowering, *rest):
        module, interface = lower(lowering, *rest)
        dtypes = set(dtypes_in(lowering.function))
        has_doubles = bool(dtypes & {torch.float64, torch.complex128})
        if findings(module, has_doubles):  # they may be only in what the CPU gets
            for_tpu, _ = lower(Lowering(lowering.function, Target("tpu")), *rest)
            found.extend(findings(for_tpu, has_doubles))
        return module, interface

    monkeypatch.setattr(Lowering, "run", lower_and_lint)
    yield
    assert found == []


def pytest_terminal_summary(terminalreporter):
    """One line for all skipped tests. `-rs` lists each."""
    skipped = terminalreporter.stats.get("skipped", ())
    reasons = collections.Counter(each.longrepr[2].removeprefix("Skipped: ") for each in skipped)
    counts = [f"{n} test{'s' * (n > 1)} ({reason})" for reason, n in reasons.most_common()]
    if counts:
        terminalreporter.write_line(f"Skipped: {', '.join(counts)}.")
