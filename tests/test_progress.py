"""A long wait for the compiler is shown."""

import io
import itertools
import os
import re
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from lazytpu import progress
from lazytpu.runtime import compiling, executables
from tests.support import DEVICE


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def fileno(self):
        return 2


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.fixture(autouse=True)
def slow_compiler(nothing_compiled_yet, monkeypatch):
    """Each compile lasts for three polls, and each poll counts as three seconds."""
    readings, times, fetch = threading.Semaphore(0), itertools.count(0, 3), executables._fetch

    def monotonic():
        readings.release()
        return next(times)

    def slow_fetch(*args):
        assert all(readings.acquire(timeout=60) for _ in range(6))
        return fetch(*args)

    monkeypatch.setattr(compiling, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(compiling, "time", SimpleNamespace(monotonic=monotonic))
    monkeypatch.setattr(executables, "_fetch", slow_fetch)
    monkeypatch.setattr(os, "get_terminal_size", lambda _: os.terminal_size((50, 24)))


def shown_on(stream, monkeypatch, file="train.py"):
    monkeypatch.setattr(sys, "stderr", stream)
    x = torch.ones(3).to(DEVICE)
    for _ in range(2):  # the second step compiles nothing
        exec(compile("\nassert (x + x).neg().cpu()[0] == -2", file, "exec"), {"x": x})
    return stream.getvalue() if stream and not stream.closed else None


def test_a_log_gets_one_line_of_plain_text(monkeypatch):
    assert shown_on(io.StringIO(), monkeypatch, "a\x1b[2J\n.py") == (
        "lazytpu: 6 s at a\\x1b[2J\\n.py:2 compiling a step of 2 ops, and still going\n"
    )


@pytest.mark.parametrize("kind", [Terminal, Notebook])
def test_a_live_line_is_rewritten_and_closed(kind, monkeypatch):
    _, *live, last = shown_on(kind(), monkeypatch).split("\r")
    assert [line[:24] for line in live[:2]] == [f"lazytpu: {n} s at train.py" for n in (6, 9)]
    assert (max(map(len, live)) < 50) == (kind is Terminal)
    assert "\n" not in "".join(live)
    assert re.fullmatch(r"lazytpu: \d+ s at train.py:2 compiling a step of 2 ops\n", last)


def test_a_rank_names_itself_and_rewrites_nothing(monkeypatch):
    torch.ones(1).to(DEVICE)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert re.fullmatch(r"lazytpu \(rank 1\): 6 s [^\r]*\n", shown_on(Terminal(), monkeypatch))


@pytest.mark.parametrize("is_missing", [True, False])
def test_a_step_runs_without_stderr(is_missing, monkeypatch):
    stream = io.StringIO()
    stream.close()
    assert shown_on(None if is_missing else stream, monkeypatch) is None


def test_one_wait_spans_a_steps_programs(capsys):
    with progress.Wait(lambda: "some pieces"):
        compiling.start("first", list)
        while not compiling._jobs["first"].is_done:
            os.sched_yield()
        torch.ones(3).to(DEVICE).neg().cpu()
    assert "compiling some pieces (1 of 2 programs)" in capsys.readouterr().err
