"""The command line: `python -m experiments COMMAND`."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from experiments.errors import UserError

# Each is a module of `experiments.commands`, and only the one that runs is imported.
COMMANDS = {
    "train": "train a workload with one or more optimizers",
    "grid": "search learning rates and update frequencies",
    "reproduce": "rerun the thesis's tables and figure",
    "compare": "compare methods on equal numbers of examples accessed",
    "race": "race line-search optimizers on PINNs and fits",
    "redrawn-race": "race minimize against SOAP and Adam on redrawn points",
    "precision-race": "race least_squares on PINNs: the error after a fixed time",
    "minibatch-race": "race mini-batch optimizers to tuned Adam's loss",
    "cutest": "compare minimize with its peers on the CUTEst problems",
    "fits": "time minimize on many fits, with bounds, and under a gradient",
    "nist": "check fits and error bars against NIST's certified values",
    "classical": "time lbfgs on classical test functions",
    "benchmark": "time one optimizer step",
    "startup": "time imports and short runs in new processes",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command. Returns 0, or 1 if a run diverged, or 2 for bad input."""
    argv = sys.argv[1:] if argv is None else argv
    parser = _Parser(prog="python -m experiments")
    commands = parser.add_subparsers(dest="command", required=True)
    try:
        for name, summary in COMMANDS.items():
            command = commands.add_parser(name, help=summary)
            if name in argv[:1]:
                module = importlib.import_module(f"experiments.commands.{name.replace('-', '_')}")
                command.description = module.__doc__
                module.configure(command)
        arguments = parser.parse_args(argv)
        status = module.run(arguments)
        import jax  # Not at the top, so that --help is quick.

        print(f"Device: {jax.devices()[0].device_kind}, jax {jax.__version__}", file=sys.stderr)
        return status
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
