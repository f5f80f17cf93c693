"""Compiles each workload's step for a GPU, beside the same step in JAX, and compares the two.

It needs the `cuda` extra and no GPU. Nothing runs, so it counts, and measures no time.
"""

import argparse
import os
import re
from pathlib import Path

from lazytpu.inspection import kernels

MIB = 2**20
_HEADER = "| Workload | In | MiB moved | Kernels | Temporary MiB | Loops | Products | Collectives |"
_PRODUCT = re.compile(
    r"= \(?(\w+)\[.* (?:dot\(|convolution\(|custom-call\(.*target=\"__(?:cublas|cudnn\$conv))"
)
_COLLECTIVES = ("all-", "reduce-scatter", "collective-")


def product_types(hlo):
    """Of their results. A Triton fusion may round its own before it stores them."""
    return sorted({found[1] for line in hlo.splitlines() if (found := _PRODUCT.search(line))})


def collective_types(launched):
    """Each kind, by the dtype of its largest tensor. Those that move under 1 MiB are left out."""
    return sorted(
        {
            f"{x.kind.removesuffix('-start')} {_largest(x.type)}"
            for x in launched.kernels
            if x.kind.startswith(_COLLECTIVES) and x.nbytes >= MIB
        }
    )


def _largest(type_):
    return max(re.findall(r"(\w+)(\[[\d,]*\])", type_), key=lambda x: kernels.nbytes("".join(x)))[0]


def _options(names):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(names)}")
    parser.add_argument("--gpu", choices=["h100", "a100"], default="h100")
    parser.add_argument("--only", choices=["lazytpu", "JAX"], help="compile one side")
    parser.add_argument("--kernels", type=int, default=0, metavar="N", help="list the N largest")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="keep the optimized HLO")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    return options


def main():
    os.environ.setdefault("LAZYTPU_PLATFORM", "cpu")
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    from benchmarks.gpu.workloads import WORKLOADS, in_jax, in_lazytpu

    options, sides = _options(WORKLOADS), {"lazytpu": in_lazytpu, "JAX": in_jax}
    print(f"{_HEADER}\n" + "| --- " * (_HEADER.count("|") - 1) + "|")
    for name in options.names or WORKLOADS:
        for side in [options.only] if options.only else sides:
            hlo, temporaries = sides[side](WORKLOADS[name], options.gpu)
            launched = kernels.launches(hlo)
            counts = launched.nbytes / MIB, launched.total, temporaries / MIB, launched.loops
            types = product_types(hlo), collective_types(launched)
            cells = [f"`{name}`", side, *(f"{n:,.0f}" for n in counts), *map(", ".join, types)]
            print("|", " | ".join(cells), "|", flush=True)
            for x in sorted(launched.kernels, key=lambda x: -x.nbytes)[: options.kernels]:
                print(f"{x.nbytes / MIB:8,.0f} x{x.launches} {x.name} {x.type}")
            if options.save:
                options.save.mkdir(parents=True, exist_ok=True)
                (options.save / f"{name}-{side}.hlo").write_text(hlo)


if __name__ == "__main__":
    main()
