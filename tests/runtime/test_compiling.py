import logging

import torch

import lazytpu
from tests.forked import output_of
from tests.support import DEVICE


def test_ctrl_c_in_compile_after_compile():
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
