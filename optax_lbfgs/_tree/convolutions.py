"""Keeps convolutions fast inside a compiled loop on a CPU.

XLA's fast kernel needs channels last. It rearranges other convolutions, such as those of any
gradient, only outside loops: inside, they take 10 to 40 times as long.
"""

import functools
from typing import Any

import jax
import numpy as np


def with_channels_last(value: Any) -> Any:
    """A jaxpr, or a setting of one of its equations, with every convolution in that layout."""
    if type(value) is tuple:
        return tuple(map(with_channels_last, value))
    if not hasattr(value, "eqns"):
        return value
    if (inner := getattr(value, "jaxpr", value)) is not value:
        return value.replace(jaxpr=with_channels_last(inner))
    return value.replace(eqns=list(map(_equation, value.eqns)))


def _equation(old: Any) -> Any:
    if old.primitive.name != "conv_general_dilated":
        return old.replace(params={k: with_channels_last(v) for k, v in old.params.items()})
    call = jax.jit(functools.partial(_convolve, old.primitive, old.params))
    (new,) = jax.make_jaxpr(call)(*(x.aval for x in old.invars)).eqns
    return new.replace(invars=old.invars, outvars=old.outvars)


def _convolve(primitive: Any, settings: dict[str, Any], x: jax.Array, w: jax.Array) -> jax.Array:
    inputs, kernel, outputs = settings["dimension_numbers"]
    last = x.ndim - 1
    image = 0, last, *range(1, last)
    numbers = jax.lax.ConvDimensionNumbers(image, (last, last - 1, *range(last - 1)), image)
    x = x.transpose(inputs[0], *inputs[2:], inputs[1])
    w = w.transpose(*kernel[2:], kernel[1], kernel[0])
    # Without the barriers, XLA would fold the transposes back in.
    barrier = jax.lax.optimization_barrier
    y = barrier(primitive.bind(*barrier((x, w)), **settings | {"dimension_numbers": numbers}))
    return y.transpose(np.argsort([outputs[0], *outputs[2:], outputs[1]]).tolist())
