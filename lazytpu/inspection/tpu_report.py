"""The TPU compiler's verdict on one program."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from typing import Any, Self

from markupsafe import Markup
from rich.text import Text

from lazytpu.errors import CompileError
from lazytpu.inspection import styles, units
from lazytpu.ir import locations
from lazytpu.ir.sharding import device_count
from lazytpu.runtime import executables, tpu_compiler
from lazytpu.runtime.code import Code
from lazytpu.runtime.executables import RefusedError
from lazytpu.tape import precision

_SIZE = r"([\d.]+)([KMGTPE]?)"
#: The ways in which libtpu's versions say how much memory a program would take.
_NEEDED = (
    rf"\({_SIZE}i?B?\) exceeds available HBM",
    rf"Used {_SIZE}i?B? of \S+ hbm",
    r"Allocation \(size=(\d+)()\) would exceed memory(?![^\n]*space=[vs]mem)",
)
_ADVICE = "use a smaller batch, bfloat16 or activation checkpointing, or shard it over a Mesh"


@dataclass(frozen=True, repr=False)
class TPUReport:
    """Whether a program fits a TPU, and what it costs there. All figures are for one chip.

    A 7x chip is two devices with separate memories, and its figures are for one of them.
    """

    topology: str
    fits: bool
    peak_bytes: int
    hbm_bytes: int
    """The memory that a program can use, which is a little less than the chip has."""
    flops: float
    traffic_bytes: int = 0
    """The least that a step moves to and from memory: its inputs and outputs, once."""
    memory: tuple[tuple[str, int], ...] = ()
    """What `peak_bytes` is made of. The compiler tells only for a program that fits."""
    devices: int = 1
    """How many of the slice's devices the program uses."""
    passes: float = 1.0
    """How many bfloat16 passes a flop takes on average. One in full float32 takes six."""

    @classmethod
    def compile(cls, code: Code, topology: str) -> TPUReport:
        devices = device_count(code.mesh)
        try:
            report = cls.of_executable(tpu_compiler.compile_code(code, topology), topology, devices)
        except RefusedError as refusal:
            report = cls.of_refusal(refusal, code.text, topology, devices)
        return report.with_passes_of(code)

    @classmethod
    def of_executable(cls, executable: Any, topology: str, devices: int = 1) -> TPUReport:
        sizes, costs = executable.get_compiled_memory_stats(), executable.cost_analysis()
        memory = (
            ("inputs", sizes.argument_size_in_bytes),
            ("new outputs", sizes.output_size_in_bytes - sizes.alias_size_in_bytes),
            ("temporaries", sizes.temp_size_in_bytes),
            ("code", sizes.generated_code_size_in_bytes),
        )
        peak = executables.peak_bytes(executable) + sizes.generated_code_size_in_bytes
        hbm = tpu_compiler.memory_bytes(topology)
        # A lookup reads only part of its table, so the compiler's count can be the smaller.
        held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes
        traffic = max(0, min(held, int(costs.get("bytes accessed", 0))))
        flops = max(0.0, costs.get("flops", 0.0))
        return cls(topology, peak <= hbm, peak, hbm, flops, traffic, memory, devices)

    @classmethod
    def of_refusal(
        cls, refusal: RefusedError, text: str, topology: str, devices: int = 1
    ) -> TPUReport:
        """Raises `CompileError` if the reason is not the size of the chip's memory."""
        size = next(filter(None, (re.search(form, str(refusal)) for form in _NEEDED)), None)
        if size is None or not refusal.out_of_memory:
            raise CompileError(f"the compiler for {topology} refuses this program: {refusal}")
        needed = round(float(size[1]) * 1024 ** " KMGTPE".index(size[2] or " "))
        flops = tpu_compiler.count_flops(text) / devices
        hbm = tpu_compiler.memory_bytes(topology)
        return cls(topology, False, needed, hbm, flops, devices=devices)

    def with_passes_of(self, code: Code) -> Self:
        """XLA counts a product's flops once, whatever its precision."""
        flops = dict(code.product_flops)
        repeated = sum((passes - 1) * count for passes, count in flops.items())
        # The compiler may have dropped products, and then counts fewer than were written.
        whole = max(self.flops * self.devices, sum(flops.values()), 1)
        return replace(self, passes=1 + repeated / whole)

    @property
    def min_step_seconds(self) -> float:
        """A lower bound from the chip's published peaks. Real steps are slower."""
        return max(self._bounds().values())

    def _bounds(self) -> dict[str, float]:
        generation, _ = tpu_compiler.parse(self.topology)
        return {
            "peak bfloat16 arithmetic": self.flops * self.passes / generation.flops_per_second,
            "peak memory bandwidth": self.traffic_bytes / generation.bytes_per_second,
        }

    def verdict(self) -> str:
        return f"{'Fits' if self.fits else 'Does not fit'} {self.topology}"

    def rows(self) -> list[tuple[str, str]]:
        """The report, as labels and sentences."""
        generation, extent = tpu_compiler.parse(self.topology)
        unit = "chip" if generation.devices_per_chip == 1 else "half chip"
        present = math.prod(extent) * generation.devices_per_chip
        used = self.peak_bytes / self.hbm_bytes
        share = f"{used:,.1%}" if used >= 0.001 else "under 0.1%"
        sizes = f"{units.size(self.peak_bytes)} of {units.size(self.hbm_bytes)}"
        rows = [("peak memory", f"{sizes} per {unit} ({share})")]
        if self.memory:
            rows.append(("", ", ".join(f"{part} {units.size(n)}" for part, n in self.memory)))
        limit = max(self._bounds(), key=self._bounds().__getitem__)
        bound = units.duration(self.min_step_seconds)
        rows += [
            ("arithmetic", f"{units.flops(self.flops)} per step"),
            ("step time", f"at least {bound}: a lower bound from {limit}, not a measurement"),
            ("devices", f"{self.devices} of the slice's {present}"),
        ]
        if self.passes >= 1.05:
            text = f"{self.passes:.1f} bfloat16 passes for each flop, which the step time counts"
            if self.passes > 3:
                text += f". Full float32 takes six: {precision.ADVICE}"
            rows.insert(-1, ("precision", text))
        if not self.fits:
            rows.append(("to make it fit", _ADVICE))
        return rows

    def __repr__(self) -> str:
        return locations.for_stdout(self.__rich__().plain)

    def __rich__(self) -> Text:
        rows = (Text.assemble((f"  {label:<16}", "dim"), text) for label, text in self.rows())
        style = styles.TERMINAL["good" if self.fits else "bad"]
        return Text("\n").join([Text(self.verdict(), style), *rows])

    def _repr_html_(self) -> str:
        style = "good" if self.fits else "bad"
        return styles.page(
            Markup("<header><b>{}</b></header>").format(styles.span(style, self.verdict())),
            styles.bar([(min(1.0, self.peak_bytes / self.hbm_bytes), styles.HUES[style])]),
            styles.table((styles.span("comment", label), text) for label, text in self.rows()),
        )
