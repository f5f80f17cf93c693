"""The exceptions and warnings that are lazytpu's own."""

import torch


class LazyTPUError(RuntimeError):
    """Base of the errors that eager PyTorch has no counterpart for."""


class PlatformError(LazyTPUError):
    """The requested platform cannot be used."""


class CompileError(LazyTPUError):
    """XLA refused a program, or the program needs more memory than there is."""


class OutOfMemoryError(CompileError, torch.OutOfMemoryError):
    """A step or an upload does not fit in the device's memory."""


class ExecutionError(LazyTPUError):
    """A compiled program failed while it ran."""


class FallbackError(LazyTPUError):
    """An op would run on the CPU, and `LAZYTPU_STRICT` forbids that."""


class LazyTPUWarning(UserWarning):
    """Base of lazytpu's warnings."""


class FallbackWarning(LazyTPUWarning):
    """An op ran on the CPU."""


class PerformanceWarning(LazyTPUWarning):
    """The program is right, but slower than it need be."""
