"""`python -m lazytpu`"""

import argparse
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
    return parser


def main() -> int:
    options = _parser().parse_args()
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
