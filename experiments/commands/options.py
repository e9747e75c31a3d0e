"""Argument types that the commands share."""

import argparse
from collections.abc import Callable


def integer(low: int, high: int = 2**31 - 1) -> Callable[[str], int]:
    """The type of an integer from `low` to `high`."""

    def whole_number(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low:,} to {high:,}, got {text}")
        return int(text)

    return whole_number
