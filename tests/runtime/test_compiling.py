import logging
import subprocess
import sys
import textwrap
import threading

import pytest
import torch

import lazytpu
from lazytpu.runtime import compiling, executables, shutdown
from lazytpu.runtime.code import Code
from tests.forked import output_of
from tests.support import DEVICE, child_environment


def test_ctrl_c_in_compile_after_compile(whole):
    """Each signal is sent once XLA has the program. The last compile is taken up again."""
    output = output_of("""
        import os, signal, threading, torch, lazytpu
        from lazytpu.runtime import client
        signal.signal(signal.SIGINT, signal.default_int_handler)
        backend, interrupted = client.get().backend, threading.Semaphore(0)

        class Backend:
            __getattr__ = staticmethod(lambda name: getattr(backend, name))

            def compile_and_load(self, *args):
                threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT)).start()
                executable = backend.compile_and_load(*args)
                interrupted.acquire(timeout=10)
                return executable

        vars(client.get())["backend"] = Backend()
        x = torch.ones(8, 8).to("lazytpu")
        for turn in range(4):
            for i in range(4):
                x = torch.softmax(x @ x + i, i % 2)
            try:
                lazytpu.mark_step()
            except KeyboardInterrupt:
                print("interrupted")
        interrupted.release(4)
        print(round(x.cpu().sum().item(), 4))
    """)
    assert output.split() == ["interrupted"] * 4 + ["8.0"]


def test_a_compile_logs_nothing_at_level_info(caplog, nothing_compiled_yet):
    with caplog.at_level(logging.INFO):
        torch.ones(3).to(DEVICE).sinh().cpu()
    assert lazytpu.metrics().compiles == 1
    assert caplog.records == []


def code_of(result):
    body = f"%0 = stablehlo.constant dense<{result}> : tensor<f32>\nreturn %0 : tensor<f32>"
    code = Code(f"func.func @main() -> tensor<f32> {{\n{body}\n}}")
    return executables.key_of(code), code


def test_a_prefetched_program_is_compiled_once_and_kept(nothing_compiled_yet):
    executables.prefetch(*code_of(9.0), background=True)
    for result in (1.0, 2.0, 3.0, 1.0, "wrong"):
        executables.prefetch(*code_of(result))
    for result in (3.0, 1.0, 2.0, 9.0):
        executable, was_loaded = executables.get(*code_of(result))
        assert (executable.execute([])[0].item(), was_loaded) == (result, False)
        executables.prefetch(*code_of(result))
    with pytest.raises(executables.RefusedError):
        executables.get(*code_of("wrong"))
    assert lazytpu.metrics().compiles + lazytpu.metrics().disk_hits == 5
    assert not compiling._jobs


def test_jobs_run_together_and_no_queue_holds_up_a_wait(nothing_compiled_yet, monkeypatch):
    monkeypatch.setattr(compiling, "_foreground", compiling._Lane(2, kept=2))
    meeting, release = threading.Barrier(3, timeout=60), threading.Event()
    for key in range(4):
        compiling.start(("whole", key), lambda: release.wait(60), background=True)
    for key in range(2):
        compiling.start(key, lambda: (meeting.wait(), release.wait(60))[1])
    compiling.start("queued", lambda: "its result")
    meeting.wait()
    assert compiling.run("queued", list) == "its result"
    release.set()
    assert compiling.run(0, list) is compiling.run(("whole", 3), list) is True


def test_results_that_nobody_takes_are_bounded(nothing_compiled_yet, monkeypatch):
    monkeypatch.setattr(compiling, "_foreground", compiling._Lane(1, kept=2))
    compiling.start("whole", lambda: "kept", background=True)
    for key in range(9):
        compiling.start(key, list)
        compiling._jobs[key].wait()
    assert len(compiling._jobs) <= 4
    assert compiling.run("whole", list) == "kept"


@pytest.mark.skipif(not shutdown.CAN_ABANDON, reason="it needs glibc")
@pytest.mark.parametrize("status", [3, 5], ids=["its own status", "an exit handler's"])
def test_a_script_forks_and_ends_during_a_compile(tmp_path, status):
    """Without the shutdown's care, the process aborts."""
    (tmp_path / "script.py").write_text(
        textwrap.dedent("""
            import atexit, ctypes, sys, time, torch, lazytpu
            from lazytpu.runtime import compiling, executables, shutdown
            x = torch.ones(8, 8, device="lazytpu")
            for i in range(200):  # of different widths, so that XLA can share no kernel
                x = (x @ x.new_ones(x.shape[1], 8 + i)).softmax(i % 2)
            code = lazytpu.graph(x)._code
            executables.prefetch(executables.key_of(code), code, background=True)
            while not lazytpu.metrics().compiles:
                time.sleep(0.1)
            print(sum(torch.utils.data.DataLoader(range(4), num_workers=1)).item(), flush=True)
            log = open("log", "w")
            log.write("buffered")
            libc = ctypes.CDLL(None)
            libc.printf(b"from C")

            class LateStatic:  # as one of LLVM's, which XLA first uses while Python shuts down
                def __del__(self, register=libc["__cxa_atexit"], destructor=libc.abort):
                    register(destructor, None, None)

            static = LateStatic()
            atexit.register(print, "handler")
            if sys.argv[1] == "5":
                atexit.register(shutdown.set_status, 5)
            sys.exit(3 if not all(job.is_done for job in compiling._jobs.values()) else 4)
        """)
    )
    environment = child_environment(LAZYTPU_CACHE_DIR=tmp_path, LAZYTPU_CACHE_MB=100)
    command = [sys.executable, "script.py", str(status)]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (status, "")
    assert all(part in result.stdout for part in ("6\n", "handler", "from C"))
    assert (tmp_path / "log").read_text() == "buffered"
    assert not [*(tmp_path / "executables").iterdir()]
