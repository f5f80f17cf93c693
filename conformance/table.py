"""Writes docs/ops.md from the results of a full sweep."""

import importlib.metadata
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from conformance import ambiguity, comparing, distributions, entries, known, sweep, tpu
from conformance.modes import COMPILED_FOR_TPU, STANDARD, TPU
from conformance.results import ROOT, Key, Result

PATH = ROOT / "docs" / "ops.md"
RUN_MODES = [mode for mode in STANDARD if mode != TPU]
Results = Mapping[Key, Result]


def write(found: Results) -> None:
    """A check that has no result is shown as not run."""
    modes = STANDARD if _was_compiled(found) else RUN_MODES
    unrun = [key for key in sweep.checks(list(entries.checked()), modes) if key not in found]
    sections = [_summary(found), _gaps(unrun), _method(found), _known_failures()]
    sections.append(_entries(found, set(unrun)))
    PATH.write_text("\n\n".join(block for section in sections for block in section) + "\n")


def _was_compiled(found: Results) -> bool:
    return any(mode == TPU for _, mode in found)


def _prose(text: str, bullet: str = "") -> str:
    indent = " " * len(bullet)
    return textwrap.fill(
        text, 100, initial_indent=bullet, subsequent_indent=indent, break_on_hyphens=False
    )


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _counted(found: Results, mode: str) -> list[Result]:
    return [result for key, result in found.items() if key[1] == mode and result.counts]


def _summary(found: Results) -> list[str]:
    def row(mode: str) -> list[str]:
        counted = _counted(found, mode)
        right = [result for result in counted if not result.failure]
        shares = [len(right), sum(not result.fallbacks for result in right)]
        samples = sum(result.samples for result in counted)
        cells = [f"{count} ({count / max(len(counted), 1):.1%})" for count in shares]
        return [mode, str(len(counted)), f"{samples:,}", *cells]

    version = {name: importlib.metadata.version(name) for name in ("torch", "jaxlib")}
    return [
        "# Ops",
        _prose(
            "`make conformance` writes this page. It runs PyTorch's OpInfo database on lazytpu and "
            "compares each result with eager PyTorch on the CPU. These figures are from torch "
            f"{version['torch']} and jaxlib {version['jaxlib']}, with the programs run on XLA's "
            "CPU back end, not on a TPU."
        ),
        _table(["Mode", "Entries", "Samples", "Right", "Right, no fallback"], map(row, RUN_MODES)),
        _prose(_tpu_verdict(found)),
        _prose(
            "The full sweep takes an hour or two of one core. `--jobs` spreads it, `--resume` goes "
            "on after a stop, and `--help` lists further modes, such as `out`, `errors` and "
            "`promotion`, which this page does not cover. To check some entries:"
        ),
        "```sh\npython -m conformance --only add 'linalg.*' --modes float32,gradients,tpu\n```",
        _prose(
            "`python -m conformance.overruns` checks the "
            "[trials](architecture.md#checking-arguments) of each entry and its gradients for heap "
            "corruption and stray warnings. It records the samples, also with sizes of 0, of 1 and "
            "large ones, under glibc's checking allocator."
        ),
    ]


def _tpu_verdict(found: Results) -> str:
    if not _was_compiled(found):
        return (
            "The TPU compiler did not see these programs: the mode `tpu` needs libtpu. "
            "[TPUs](tpu.md#what-has-been-run) says what it last accepted."
        )
    verdicts = [_tpu_cell(name, found) for name in entries.checked()]
    accepted, refused = verdicts.count("yes"), verdicts.count("**no**")
    return (
        f"The TPU compiler (libtpu {importlib.metadata.version('libtpu')}, for {tpu.TOPOLOGY}) "
        f"accepts {accepted} of the {accepted + refused} entries that run on the device in float32 "
        "or int64. It is given the very programs that ran. Those with a 3-d convolution are "
        "compiled at a low tuning effort, because at the default `conv3d` did not finish in "
        "15 minutes."
    )


def _gaps(unrun: Sequence[Key]) -> list[str]:
    counts = ", ".join(f"{mode} {n}" for mode, n in Counter(mode for _, mode in unrun).items())
    return [_prose(f"**The figures leave out checks that were not run**: {counts}.")] * bool(unrun)


def _method(found: Results) -> list[str]:
    database = entries.everything()
    left_out = [name for name, entry in database.items() if entries.why_left_out(entry)]
    unset = [n for n, entry in entries.checked().items() if entries.leaves_memory_unset(entry)]
    excused = [f"{m} {sum(r.by_float64 for r in _counted(found, m))}" for m in RUN_MODES]
    reasons: dict[str, list[str]] = {}
    for name, (reason, _) in ambiguity.AMBIGUOUS.items():
        reasons.setdefault(reason, []).append(name)
    points = [
        f"Of the {len(database)} entries, {len(left_out)} are sparse or CUDA-only and are left "
        f"out: {_names(left_out)}. A mode counts every other entry that eager CPU runs in it.",
        f"An entry is right if all its samples are, or a seeded {entries.MOST_SAMPLES} where there "
        "are more. The device's inputs have the samples' strides and offsets. Dtypes, shapes and "
        "values are compared, and so are the arguments after the call. `gradients` compares "
        "float32 gradients for seeded output gradients.",
        "Tolerances are those of `torch.testing.assert_close`, or the entry's own overrides for "
        "CPU or CUDA. Integers and booleans must be equal.",
        "Sums run in another order than eager's, and fused ops round less often. So a sample "
        "outside those tolerances is still right if it is at most "
        f"{comparing.ROUNDING_FACTOR} times as far from eager's float64 result as eager itself "
        f"is, plus the tolerance. The samples that needed this: {', '.join(excused)}.",
        f"A sample that draws random numbers runs {distributions.DRAWS} times on each side. The "
        "draws must agree in shape, dtype and distribution, both pooled and element by element.",
        f"{_names(unset)}: The memory is unset, so only shapes and dtypes are compared.",
        *(f"{_names(names)}: {reason}" for reason, names in reasons.items()),
    ]
    return ["## What is compared", "\n".join(_prose(point, "- ") for point in points)]


def _known_failures() -> list[str]:
    def row(group: Mapping) -> list[str]:
        listed = (f"`{name}` ({', '.join(modes)})" for name, modes in group["entries"].items())
        return [", ".join(listed), " ".join(group["reason"].split())]

    return [
        "## Known failures",
        _prose(
            "They stand in `conformance/known_failures.toml`. A failure that is not there fails "
            "the run, and so does one there that passes."
        ),
        _table(["Entries", "Reason"], map(row, known.groups())),
    ]


def _cell(result: Result | None) -> str:
    if result is None or not result.counts:
        return ""
    return "**wrong**" if result.failure else "fallback" if result.fallbacks else "device"


def _tpu_cell(name: str, found: Results) -> str:
    if (name, TPU) not in found:
        return "not run"
    if found[name, TPU].failure:
        return "**no**"
    runs = [found[name, mode] for mode in COMPILED_FOR_TPU if (name, mode) in found]
    return "yes" if any(run.samples and not run.fallbacks for run in runs) else ""


def _entries(found: Results, unrun: set[Key]) -> list[str]:
    compiled = _was_compiled(found)

    def row(name: str) -> list[str]:
        runs = [found.get((name, mode)) for mode in RUN_MODES]
        on_cpu = sorted({op.split(".")[1] for run in runs if run for op in run.fallbacks})
        cells = [
            "not run" if (name, m) in unrun else _cell(found.get((name, m))) for m in RUN_MODES
        ]
        return [f"`{name}`", *cells, *[_tpu_cell(name, found)] * compiled, _names(on_cpu)]

    return [
        "## Entries",
        _prose(
            "`device` means right with no fallback. `fallback` means right, with the ops in the "
            "last column run on the CPU for at least one sample. An empty cell means that eager "
            f"CPU has no such case{' or, under TPU compiler, that it falls back' * compiled}."
        ),
        _table(
            ["Entry", *RUN_MODES, *["TPU compiler"] * compiled, "On the CPU"],
            map(row, sorted(entries.checked(), key=str.lower)),
        ),
    ]
