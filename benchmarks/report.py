"""The tables and the chart of docs/performance.md."""

import os
import platform
import re
from importlib.metadata import version

RIVAL = "JAX by hand"
MEASURES = {
    "ms": ("Milliseconds per step", ".1f"),
    "warm_up": ("Seconds for the first four steps, with cold caches", ".1f"),
    "peak_mb": ("Peak resident memory of the process, in MiB", ",.0f"),
}


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def tables(results):
    runtimes, parts = list(next(iter(results.values()))), []
    for key, (title, spec) in MEASURES.items():
        rows = [[n, *(format(r[key], spec) for r in by.values())] for n, by in results.items()]
        parts += [f"{title}:", _table(["", *runtimes], rows)]
    if RIVAL in runtimes:
        rows = [
            [name, *(f"{r['ms'] / by[RIVAL]['ms']:.2f}" for r in by.values())]
            for name, by in results.items()
        ]
        parts += [f"Step times as multiples of {RIVAL}:", _table(["", *runtimes], rows)]
    parts.append(
        f"Measured on {os.cpu_count()} {platform.machine()} cores with Python "
        f"{platform.python_version()}, torch {version('torch')} and jax {version('jax')}, "
        f"with `LAZYTPU_PLATFORM={os.environ.get('LAZYTPU_PLATFORM', 'cpu')}`."
    )
    return "\n\n".join(parts)


def write(results, docs):
    page = docs / "performance.md"
    section = re.compile(r"(?<=<!-- bench -->\n).*(?=<!-- /bench -->)", re.DOTALL)
    page.write_text(section.sub(lambda _: tables(results) + "\n", page.read_text()))
    _chart(results, docs / "images/performance.png")


def _chart(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 2.6), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True)
    for panel, (name, by_runtime) in zip(panels, results.items(), strict=True):
        colours = [
            "#1a73e8" if runtime.startswith("lazytpu") else "#9aa0a6" for runtime in by_runtime
        ]
        bars = panel.barh(list(by_runtime), [r["ms"] for r in by_runtime.values()], color=colours)
        panel.bar_label(bars, fmt="%.1f", padding=2)
        panel.set(title=name, xlabel="ms per step")
        panel.margins(x=0.22)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100)
