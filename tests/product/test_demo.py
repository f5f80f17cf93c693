import io
import re
import subprocess
import sys
import tracemalloc

import pytest
import torch

import lazytpu
from lazytpu import __main__ as cli
from lazytpu.demo import training
from lazytpu.demo.corpus import Corpus, read_pieces
from tests.support import DEVICE, ROOT


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \n", "is empty"),
        (b"caf\xe9 " * 20, "not UTF-8"),
        (("text " * 20).encode("utf-16-le"), "not UTF-8"),
        pytest.param(b"text " * 2**18 + b"\xe9 ", "not UTF-8", id="late-bad-byte"),
        (b"short", "it needs over"),
    ],
)
def test_a_bad_file_gets_one_line(content, complaint, tmp_path, monkeypatch, capsys):
    path = tmp_path / "[bold]text.txt"
    if content is not None:
        path.write_bytes(content)
    monkeypatch.setattr(sys, "argv", ["lazytpu", "demo", "--text", str(path)])
    assert cli.main() == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert complaint in line


def test_windows_text_reads_as_any_other(tmp_path):
    (tmp_path / "text").write_bytes("\ufeffcafé\r\nnoir\r\n".encode())
    assert "".join(read_pieces(tmp_path / "text")) == "café\nnoir\n"


def test_batches_are_stretches_of_the_text_as_its_alphabet_grows():
    pieces = ["cab", "abc\U0001f600", "".join(map(chr, range(0x4E00, 0x4F10))), "zab"]
    text = "".join(pieces)
    corpus = Corpus(pieces, len(text) - 1)
    (inputs,), (targets,) = corpus.batch(1)
    assert (corpus.decode(inputs.tolist()), corpus.decode(targets.tolist())) == (
        text[:-1],
        text[1:],
    )
    assert sorted(corpus.alphabet) == sorted(set(text))


def test_a_large_text_takes_little_more_than_its_size(tmp_path):
    (tmp_path / "text").write_bytes(("words " * 165 + "\U0001f600\r\n").encode() * 32_000)
    tracemalloc.start()
    try:
        corpus = Corpus(read_pieces(tmp_path / "text"), 32)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert corpus.length == 992 * 32_000 and peak < 3 * corpus.length


def test_the_demo_learns_when_installed_from_a_wheel(tmp_path, monkeypatch):
    def python(*args):
        done = subprocess.run([sys.executable, *args], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    python("-m", "build", "--wheel", "--no-isolation", "--outdir", ".", ROOT)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", wheel)
    assert (tmp_path / "site/lazytpu/py.typed").exists()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    report = python("-m", "lazytpu", "demo", "--steps", "30")
    first, last, compiles = re.search(r"Loss (\S+) -> (\S+)\. 30 steps: (\d+)", report).groups()
    assert float(last) < 0.75 * float(first)
    assert int(compiles) <= 2 and "30 executions, 0 CPU fallbacks" in report


def printed_in_ascii(monkeypatch, action):
    with monkeypatch.context() as locale:
        locale.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
        action()
    stream.flush()
    return stream.buffer.getvalue().decode()


def test_commands_print_under_an_ascii_locale(tmp_path, monkeypatch, nothing_compiled_yet):
    def command(*words):
        monkeypatch.setattr(sys, "argv", ["lazytpu", *words])
        assert cli.main() == 0

    (text := tmp_path / "text").write_text("é" * 50, encoding="utf-8")
    monkeypatch.setattr(training, "SAMPLE_LENGTH", 2)
    monkeypatch.setattr(training, "DEVICE", "cpu")  # which saves two compiles
    demo = printed_in_ascii(monkeypatch, lambda: command("demo", f"--text={text}", "--steps=1"))
    assert r"\xe9\xe9" in demo and "1 steps" in demo
    monkeypatch.setenv("LAZYTPU_CACHE_DIR", str(tmp_path / "café"))
    assert r"caf\xe9" in printed_in_ascii(monkeypatch, lambda: command("doctor"))


def test_reports_print_under_an_ascii_locale(monkeypatch):
    moitié = torch.ones(3).to(DEVICE) / 2
    graph = lazytpu.graph(moitié)
    assert moitié.sum().item() == 1.5
    assert "div" in printed_in_ascii(monkeypatch, lambda: print(graph))
    assert r"moiti\xe9" in printed_in_ascii(monkeypatch, lambda: print(lazytpu.explain()))
