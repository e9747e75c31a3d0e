"""A rough price of a traced program, from its shapes alone, so that no choice reads a clock."""

import math
from typing import Any, NamedTuple

from jax.extend import core

from optax_lbfgs._tree.program import Program

FLOPS_PER_ENTRY = 20  # A matrix product does so many in the time that other work takes per entry.
_TRIPS = 50  # Of a loop whose length is not known.
_OVERHEAD = 100  # Entries, for each operation.


class Cost(NamedTuple):
    """The flops of a matrix product that takes as long, the entries of all values, and whether
    the program multiplies a matrix or convolves."""

    flops: float
    entries: float
    has_products: bool


def cost_of(program: Program) -> Cost:
    """That of one call."""
    return _cost(program.code.jaxpr)


def _cost(jaxpr: Any) -> Cost:
    flops, entries, has_products = 0.0, 0.0, False
    for equation in jaxpr.eqns:
        name, settings = equation.primitive.name, equation.params
        size = sum(getattr(x.aval, "size", 0) for x in equation.outvars)
        if inner := list(map(_cost, core.jaxprs_in_params(settings))):
            trips = _TRIPS if name == "while" else settings.get("length", 1)
            flops += trips * sum(x.flops for x in inner)
            entries += size + sum(x.entries for x in inner)
            has_products |= any(x.has_products for x in inner)
            continue
        terms, shape = 0, getattr(equation.invars[-1].aval, "shape", ()) if equation.invars else ()
        if name == "dot_general":
            terms = math.prod(shape[axis] for axis in settings["dimension_numbers"][0][1])
        elif name == "conv_general_dilated":
            terms = math.prod(shape) // max(shape[settings["dimension_numbers"].rhs_spec[0]], 1)
        flops += 2 * terms * size + FLOPS_PER_ENTRY * (size + _OVERHEAD)
        entries += size
        has_products |= terms > 1 and size > 1
    return Cost(flops, entries, has_products)
