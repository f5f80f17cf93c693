"""Acts as `python -c` in a process of `tests.forked`. It must not import lazytpu."""

import atexit
import gc
import os
import sys
from types import ModuleType

import jax


def main(code, args, environment, out, err):
    gc.freeze()  # a collection would copy every page of the parent
    for path, stream in ((out, sys.stdout), (err, sys.stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), stream.fileno())
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    jax.config.update("jax_num_cpu_devices", int(environment.get("JAX_NUM_CPU_DEVICES", -1)))
    sys.argv = ["-c", *args]
    script = sys.modules["__main__"] = ModuleType("__main__")
    try:
        exec(code, vars(script))
    finally:
        atexit._run_exitfuncs()  # multiprocessing ends its processes without them
