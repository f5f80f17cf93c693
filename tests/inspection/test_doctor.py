import pytest

from lazytpu.inspection import doctor
from lazytpu.runtime import client, platforms


def report(capsys):
    status = doctor.main()
    rows = capsys.readouterr().out.splitlines()
    return status, {row[6:20].strip(): (row[:6].strip(), row[20:]) for row in rows}


def test_a_sound_installation(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("LAZYTPU_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("LAZYTPU_CACHE_MB", "8")
    status, rows = report(capsys)
    assert status == 0
    assert "torch 2." in rows["versions"][1] and "LAZYTPU_PLATFORM asks" in rows["platform"][1]
    assert rows["cache"] == ("ok", f"{tmp_path}/executables: 0 programs, 0 B of 8.00 MiB")
    assert rows["test step"][0] == "ok" and rows["test step"][1].startswith("compiled in")


def test_an_unusable_cache_is_only_a_note(capsys, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LAZYTPU_CACHE_DIR", str(tmp_path / "file"))
    monkeypatch.setenv("LAZYTPU_CACHE_MB", "8")
    status, rows = report(capsys)
    assert (status, rows["cache"][0]) == (0, "note")


def test_an_absent_platform_fails_with_advice(capsys, monkeypatch):
    if platforms.has_tpu_chips():
        pytest.skip("this machine has a TPU")
    monkeypatch.setattr(client, "_client", None)
    monkeypatch.setenv("LAZYTPU_PLATFORM", "tpu")
    status, rows = report(capsys)
    assert status == 1 and rows["versions"][0] == "ok"
    assert rows["platform"][0] == "FAIL" and "no TPU was found" in rows["platform"][1]
