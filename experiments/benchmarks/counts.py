"""What an ordinary step launches, read from its compiled program."""

import re
from typing import NamedTuple

_KERNELS = ("fusion", "custom-call", "dot", "convolution", "copy", "reduce", "concatenate", "sort")


class Counts(NamedTuple):
    """Of a step that takes none of its branches.

    Attributes:
        branches: The loops and conditionals whose flag an accelerator's host would have to read.
        kernels: All else that runs. A loop of known length counts once for each trip.
    """

    branches: int
    kernels: int


def counts_of(text: str) -> Counts:
    """From the `as_text` of a compiled function."""
    bodies = dict(
        re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*{\n(.*?)^}", text, re.DOTALL | re.MULTILINE)
    )

    def of(name: str) -> Counts:
        branches = kernels = 0
        for operation, rest in re.findall(r" = .*? ([a-z-]+)\((.*)", bodies[name]):
            trips = re.search(r'known_trip_count":{"n":"(\d+)', rest)
            if operation == "call" or (operation == "while" and trips):
                (callee,) = re.findall(r"(?:to_apply|body)=%([\w.-]+)", rest)
                inner, times = of(callee), int(trips[1]) if trips else 1
                branches += times * inner.branches
                kernels += times * inner.kernels
            else:
                branches += operation in ("while", "conditional")
                kernels += operation in _KERNELS
        return Counts(branches, kernels)

    (entry,) = re.findall(r"^ENTRY %(\S+)", text, re.MULTILINE)
    return of(entry)
