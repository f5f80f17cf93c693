"""`test_utils`, with which PyTorch/XLA's MNIST and ImageNet scripts report their progress."""

import time
from collections.abc import Mapping
from typing import Any

from lazytpu.runner.xla import metrics, runtime


def now(format: str = "%H:%M:%S") -> str:
    return time.strftime(format)


def _print_update(phase: str, device: Any, **fields: Any) -> None:
    given = (f"{name}={value}" for name, value in fields.items() if value is not None)
    place = f"Device={device}/{runtime.global_ordinal()}"
    print("|", phase, place, *given, f"Time={now()}", flush=True)


def print_training_update(
    device: Any,
    step: int,
    loss: float,
    rate: float,
    global_rate: float,
    epoch: int | None = None,
    summary_writer: Any = None,
) -> None:
    rates = {"Rate": f"{rate:.2f}", "GlobalRate": f"{global_rate:.2f}"}
    _print_update("Training", device, Epoch=epoch, Step=step, Loss=f"{loss:.5f}", **rates)
    write_to_summary(
        summary_writer, None, {"examples/sec": rate, "average_examples/sec": global_rate}
    )


def print_test_update(
    device: Any, accuracy: float | None, epoch: int | None = None, step: int | None = None
) -> None:
    shown = None if accuracy is None else f"{accuracy:.2f}"
    _print_update("Test", device, Step=step, Epoch=epoch, Accuracy=shown)


def get_summary_writer(logdir: str | None) -> Any:
    if not logdir:
        return None
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(logdir)


def write_to_summary(
    summary_writer: Any,
    global_step: int | None = None,
    dict_to_write: Mapping[str, Any] | None = None,
    write_xla_metrics: bool = False,
) -> None:
    if summary_writer is None:
        return
    counts = {name: metrics.counter_value(name) for name in metrics.counter_names()}
    for name, value in {**(counts if write_xla_metrics else {}), **(dict_to_write or {})}.items():
        summary_writer.add_scalar(name, value, global_step)


def close_summary_writer(summary_writer: Any) -> None:
    if summary_writer is not None:
        summary_writer.close()
