"""The verdict of a TPU's or a GPU's compiler on one program."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Any, Self

from markupsafe import Markup
from rich.text import Text

from lazytpu.errors import CompileError, LazyTPUError
from lazytpu.inspection import kernels, styles, units
from lazytpu.ir import locations
from lazytpu.ir.sharding import device_count
from lazytpu.lowering.target import Target
from lazytpu.runtime import cross_compiler, executables, topologies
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
_ADVICE = "use a smaller batch or bfloat16, or shard it over a Mesh"
#: The share of a GPU's memory that XLA allocates unless it is told otherwise.
_GPU_SHARE = 0.75


def target_of(topology: str) -> Target:
    platform, kind = cross_compiler.platform(topology), cross_compiler.device_kind(topology)
    return Target(platform, kind, memory_bytes=cross_compiler.memory_bytes(topology))


@dataclass(frozen=True, repr=False)
class TargetReport:
    """Whether a program fits a TPU or a GPU, and what it costs there. All figures are for one chip.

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
    kernels: int | None = None
    """How many a step launches on a GPU."""
    moved_bytes: int | None = None
    """What those kernels read and write."""
    optimized: str | None = field(default=None, compare=False)
    """The compiler's text, if it came so far."""

    @classmethod
    def compile(cls, code: Code, topology: str) -> TargetReport:
        devices = device_count(code.mesh)
        try:
            report = cls.of_executable(cross_compiler.compile_code(code, topology), code, topology)
        except RefusedError as refusal:
            report = cls.of_refusal(refusal, code.text, topology, devices)
        return report.with_passes_of(code)

    @classmethod
    def of_executable(cls, executable: Any, code: Code, topology: str) -> TargetReport:
        sizes, devices = executable.get_compiled_memory_stats(), device_count(code.mesh)
        memory = (
            ("inputs", sizes.argument_size_in_bytes),
            ("new outputs", sizes.output_size_in_bytes - sizes.alias_size_in_bytes),
            ("temporaries", sizes.temp_size_in_bytes),
            ("code", sizes.generated_code_size_in_bytes),
        )
        peak = executables.peak_bytes(executable) + sizes.generated_code_size_in_bytes
        hbm = cross_compiler.memory_bytes(topology)
        text = executable.hlo_modules()[0].to_string()
        report = cls(topology, peak <= hbm, peak, hbm, 0.0, 0, memory, devices, optimized=text)
        if cross_compiler.platform(topology) == "cuda":  # its compiler gives no costs
            launched = kernels.launches(text)
            flops, moved = cross_compiler.count_flops(code.text) / devices, launched.nbytes
            report = replace(report, kernels=launched.total, moved_bytes=moved)
        else:
            costs = executable.cost_analysis()
            flops, moved = costs.get("flops", 0.0), int(costs.get("bytes accessed", 0))
        # A lookup reads only part of its table, so the compiler's count can be the smaller.
        held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes
        return replace(report, flops=max(0.0, flops), traffic_bytes=max(0, min(held, moved)))

    @classmethod
    def of_refusal(
        cls, refusal: RefusedError, text: str, topology: str, devices: int = 1
    ) -> TargetReport:
        """Raises `CompileError` if the reason is not the size of the chip's memory."""
        size = next(filter(None, (re.search(form, str(refusal)) for form in _NEEDED)), None)
        if size is None or not refusal.out_of_memory:
            raise CompileError(f"the compiler for {topology} refuses this program: {refusal}")
        needed = round(float(size[1]) * 1024 ** " KMGTPE".index(size[2] or " "))
        flops = cross_compiler.count_flops(text) / devices
        hbm = cross_compiler.memory_bytes(topology)
        return cls(topology, False, needed, hbm, flops, devices=devices)

    def with_passes_of(self, code: Code) -> Self:
        """XLA counts a product's flops once, whatever its precision, and a kernel's not at all."""
        self = replace(self, flops=self.flops + code.kernel_flops / self.devices)
        flops, costs = dict(code.product_flops), topologies.parse(self.topology).chip.costs
        repeated = sum((costs.get(passes, passes) - 1) * count for passes, count in flops.items())
        # The compiler may have dropped products, and then counts fewer than were written.
        whole = max(self.flops * self.devices, sum(flops.values()), 1)
        return replace(self, passes=1 + repeated / whole)

    def hlo(self) -> str:
        """The optimized program that the target's compiler made."""
        if self.optimized is None:
            raise LazyTPUError(f"this step was not compiled, since it does not fit {self.topology}")
        return self.optimized

    @property
    def min_step_seconds(self) -> float:
        """A lower bound from the chip's published peaks. Real steps are slower."""
        return max(self._bounds().values())

    def _bounds(self) -> dict[str, float]:
        chip = topologies.parse(self.topology).chip
        return {
            "peak bfloat16 arithmetic": self.flops * self.passes / chip.flops_per_second,
            "peak memory bandwidth": self.traffic_bytes / chip.bytes_per_second,
        }

    def verdict(self) -> str:
        return f"{'Fits' if self.fits else 'Does not fit'} {self.topology}"

    def rows(self) -> list[tuple[str, str]]:
        """The report, as labels and sentences."""
        topology = topologies.parse(self.topology)
        is_gpu, present = topology.chip.platform == "cuda", topology.device_count
        unit = "GPU" if is_gpu else "chip" if topology.chip.devices_per_chip == 1 else "half chip"
        used = self.peak_bytes / self.hbm_bytes
        share = f"{used:,.1%}" if used >= 0.001 else "under 0.1%"
        sizes = f"{units.size(self.peak_bytes)} of {units.size(self.hbm_bytes)}"
        rows = [("peak memory", f"{sizes} per {unit} ({share})")]
        if self.memory:
            rows.append(("", ", ".join(f"{part} {units.size(n)}" for part, n in self.memory)))
        limit = max(self._bounds(), key=self._bounds().__getitem__)
        bound = units.duration(self.min_step_seconds)
        if is_gpu and self.fits and used > _GPU_SHARE:
            rows.append(
                ("", f"XLA takes {_GPU_SHARE:.0%} unless XLA_CLIENT_MEM_FRACTION is higher")
            )
        rows.append(("arithmetic", f"{units.flops(self.flops)} per step"))
        if self.moved_bytes is not None:
            rows.append(("kernels", f"{self.kernels:,}, moving {units.size(self.moved_bytes)}"))
        rows += [
            ("step time", f"at least {bound}: a lower bound from {limit}, not a measurement"),
            ("devices", f"{self.devices} of " + ("" if is_gpu else "the slice's ") + f"{present}"),
        ]
        if self.passes >= 1.05 and is_gpu:
            text = f"a flop takes {self.passes:.1f} times as long as in bfloat16"
            if self.passes > 2:
                text += '. For tensor cores, use torch.set_float32_matmul_precision("high")'
            rows.insert(-1, ("precision", text))
        elif self.passes >= 1.05:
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
