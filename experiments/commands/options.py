"""Argument types that the commands share."""

import argparse
import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from experiments.errors import UserError
from experiments.workloads import Problem


def integer(low: int, high: int = 2**31 - 1) -> Callable[[str], int]:
    """The type of an integer from `low` to `high`."""

    def whole_number(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low:,} to {high:,}, got {text}")
        return int(text)

    return whole_number


def assignment(text: str) -> tuple[str, Any]:
    """The type of NAME=VALUE, where VALUE is a number, true, false or a word."""
    name, equals, value = text.partition("=")
    if not (name and equals and value):
        raise argparse.ArgumentTypeError(f"must be NAME=VALUE, got {text}")
    for parse in (int, float, json.loads):
        with contextlib.suppress(ValueError):
            return name, parse(value.lower())
    return name, value


def add_training(parser: argparse.ArgumentParser, steps: bool = True) -> None:
    """Adds what every command that trains on mini-batches takes."""
    parser.set_defaults(steps=None)
    if steps:
        parser.add_argument("--steps", type=integer(1), help="default: the workload's")
    parser.add_argument("--batch-size", type=integer(1), help="default: the workload's")
    parser.add_argument("--seed", type=integer(0), default=0)
    parser.add_argument("--devices", type=integer(1), help="default: all that JAX sees")
    add_data_dir(parser)
    add_output_dir(parser)


def add_reduction(parser: argparse.ArgumentParser) -> None:
    """Adds the ways to make a workload smaller."""
    parser.add_argument(
        "--narrow",
        type=int,
        choices=[1, 2, 4, 8, 16, 32],
        default=1,
        help="divide the widths of VGG11 or ResNet18 by this",
    )
    parser.add_argument("--examples", type=integer(1), help="train on a balanced subset this large")


def add_settings(parser: argparse.ArgumentParser) -> None:
    """Adds `--set`."""
    parser.add_argument(
        "--set",
        action="append",
        type=assignment,
        default=[],
        metavar="NAME=VALUE",
        help="any other setting of the optimizer, such as momentum=0.5",
    )


def problem(arguments: argparse.Namespace, name: str) -> Problem:
    """The workload, as `add_reduction`'s options leave it."""
    return Problem(name, arguments.data_dir, arguments.narrow, arguments.examples)


def budget(arguments: argparse.Namespace, problem: Problem) -> tuple[int, int]:
    """The steps and the batch size."""
    usual = min(problem.workload.batch_size, problem.size)
    return arguments.steps or problem.workload.steps, arguments.batch_size or usual


def devices(arguments: argparse.Namespace) -> int:
    """How many devices to use."""
    if (arguments.devices or 0) > jax.device_count():
        raise UserError(f"JAX sees {jax.device_count()} devices: lower --devices.")
    return arguments.devices or jax.device_count()


def add_data_dir(parser: argparse.ArgumentParser) -> None:
    """Adds the place of the data."""
    parser.add_argument(
        "--data-dir",
        type=Path,
        help="a folder or file with the data (default: the folder of tensorflow-datasets)",
    )


def add_output_dir(parser: argparse.ArgumentParser) -> None:
    """Adds the folder for plots and runs."""
    parser.add_argument("--output-dir", type=Path, default=Path("runs"), help="default: runs")


def add_precision(parser: argparse.ArgumentParser) -> None:
    """Adds the switch from float64 to float32."""
    parser.add_argument("--float32", action="store_true", help="default: float64")
