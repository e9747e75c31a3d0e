"""Time what a new process costs: importing the library, and a short run of each optimizer."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

from experiments.errors import UserError
from experiments.optimizers import OPTIMIZERS

_KILOBYTE = 1024 if sys.platform == "darwin" else 1  # The unit of ru_maxrss.


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--optimizer", action="append", choices=OPTIMIZERS, help="default: all")


def run(arguments: argparse.Namespace) -> int:
    if not hasattr(os, "wait4"):
        raise UserError("this system cannot report a process's peak memory.")
    print("| process | seconds | peak memory, MB |\n|---|--:|--:|")
    for module in ("optax", "optax_lbfgs"):
        _measure(f"import {module}", "-c", f"import {module}")
    for name in arguments.optimizer or OPTIMIZERS:
        with tempfile.TemporaryDirectory() as folder:
            line = f"-m experiments train mlp-digits --steps 200 --optimizer {name} --output-dir"
            _measure(f"train, {name}", *line.split(), folder)
    return 0


def _measure(label: str, *arguments: str) -> None:
    began, quiet = time.perf_counter(), subprocess.DEVNULL
    with subprocess.Popen([sys.executable, *arguments], stdout=quiet, stderr=quiet) as process:
        _, status, usage = os.wait4(process.pid, 0)
    cells = f"{time.perf_counter() - began:.2f} | {usage.ru_maxrss / _KILOBYTE / 1024:.0f}"
    print(f"| {label} | {'failed | ' if status else cells} |", flush=True)
