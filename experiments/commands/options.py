"""Argument types that the commands share."""

import argparse
from collections.abc import Callable
from pathlib import Path


def integer(low: int, high: int = 2**31 - 1) -> Callable[[str], int]:
    """The type of an integer from `low` to `high`."""

    def whole_number(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low:,} to {high:,}, got {text}")
        return int(text)

    return whole_number


def add_output_dir(parser: argparse.ArgumentParser) -> None:
    """Adds the folder for plots."""
    parser.add_argument("--output-dir", type=Path, default=Path("runs"), help="default: runs")


def add_precision(parser: argparse.ArgumentParser) -> None:
    """Adds the switch from float64 to float32."""
    parser.add_argument("--float32", action="store_true", help="default: float64")
