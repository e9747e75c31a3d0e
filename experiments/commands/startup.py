"""Time what a new process costs: importing the library, and a short run of each optimizer."""

import argparse
import subprocess
import sys
import tempfile

from experiments.errors import UserError
from experiments.optimizers import OPTIMIZERS

_KILOBYTE = 1024 if sys.platform == "darwin" else 1  # The unit of ru_maxrss.
# A child's peak memory starts at its parent's, so a small process stands between.
_WATCHER = """
import resource, subprocess, sys, time
began = time.perf_counter()
status = subprocess.run(sys.argv[1:], capture_output=True).returncode
print(status, time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--optimizer", action="append", choices=OPTIMIZERS, help="default: all")


def run(arguments: argparse.Namespace) -> int:
    if sys.platform == "win32":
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
    command = [sys.executable, "-c", _WATCHER, sys.executable, *arguments]
    status, seconds, peak = map(float, subprocess.check_output(command).split())
    cells = "failed | " if status else f"{seconds:.2f} | {peak / _KILOBYTE / 1024:.0f}"
    print(f"| {label} | {cells} |", flush=True)
