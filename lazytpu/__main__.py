"""`python -m lazytpu`"""

import argparse
import io
import sys
from pathlib import Path

import lazytpu
from lazytpu.errors import LazyTPUError


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m lazytpu", description="PyTorch on TPUs.")
    parser.add_argument("--version", action="version", version=lazytpu.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="train a small GPT and print a sample of its text")
    demo.add_argument(
        "--text", type=Path, metavar="FILE", help="UTF-8 text (default: Python's help topics)"
    )
    demo.add_argument("--steps", type=_positive, default=400, help="default: %(default)s")
    commands.add_parser("doctor", help="check the installation")
    run = commands.add_parser("run", help="run a script that was written for GPUs or PyTorch/XLA")
    run.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module's name")
    run.add_argument("--explain", action="store_true", help="print explain() at the end")
    run.add_argument(
        "--preflight",
        metavar="TOPOLOGY",
        help="size up its first steps for v5e:2x2, h100:8 or such",
    )
    run.add_argument("script", nargs=argparse.PARSER, metavar="SCRIPT", help="and its arguments")
    return parser


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    if options.command == "run":
        target = options.script[0]
        if not (options.is_module or Path(target).exists()):
            parser.error(f"can't open file {target!r}")
        from lazytpu.runner import script

        script.run(
            target, options.script[1:], options.is_module, options.explain, options.preflight
        )
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may be ASCII
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if options.command == "doctor":
            from lazytpu.inspection import doctor

            return doctor.main()
        from lazytpu.demo import training

        training.main(options.text, options.steps)
    except LazyTPUError as error:
        print(f"lazytpu: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
