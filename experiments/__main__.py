"""The command line: `python -m experiments COMMAND`."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from experiments.commands import benchmark, classical, race, train
from experiments.errors import UserError

COMMANDS = {"train": train, "race": race, "classical": classical, "benchmark": benchmark}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command. Returns 0, or 1 if a run diverged, or 2 for bad input."""
    parser = _Parser(prog="python -m experiments")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    try:
        arguments = parser.parse_args(argv)
        return COMMANDS[arguments.command].run(arguments)
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
