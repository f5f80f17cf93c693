"""When a compiler refuses a program that has attention kernels: does without them."""

from collections.abc import Sequence
from typing import Any

from lazytpu.diagnostics import journal
from lazytpu.errors import CompileError
from lazytpu.execute import programs
from lazytpu.execute.program import Program
from lazytpu.ir.attention import Kernel, refused
from lazytpu.padding import loops
from lazytpu.passes.attention import KernelError
from lazytpu.runtime.code import Code
from lazytpu.runtime.executables import RefusedError

#: The kernels that were given up for the latest step, by what stands for that step.
_suspects: dict[object, list[Kernel]] = {}


def give_up(kernels: Sequence[Kernel], reason: str, step: object = None) -> bool:
    """Whether kernels may be to blame, so that the step is worth lowering again.

    If the same `step` is refused with no kernel, those that were given up for it are taken back.
    """
    reason = reason.strip()
    if RefusedError(reason).out_of_memory:
        return False
    if step not in _suspects:
        _suspects.clear()
    if not kernels:
        for kernel in _suspects.pop(step, ()):
            refused.discard(kernel)
            journal.kernel_taken_back(str(kernel))
        return False
    for kernel in (x for x in kernels if x not in refused):
        refused.add(kernel)
        _suspects.setdefault(step, []).append(kernel)
        journal.kernel_refused(str(kernel), reason.partition("\n")[0][:200])
    loops.forget()  # their symbolic steps have the kernels
    return True


def build(*args: Any) -> Program:
    """`programs.build` outside a barrier, without the kernels that JAX cannot write."""
    while True:
        try:
            return programs.build(*args)
        except KernelError as error:
            give_up([error.kernel], str(error))


def retry_without_kernels(code: Code, error: CompileError, step: object) -> None:
    """After a compile for absent chips. The barrier lowers the step again if that may help."""
    if give_up(code.kernels, str(error), step):
        raise KernelError(code.kernels[0], error) from None
