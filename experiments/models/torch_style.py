"""Layers that start as PyTorch's do, which the thesis's results depend on."""

import math
from typing import Any

import jax
from flax import linen as nn


def _uniform(fan_in: int) -> dict[str, Any]:
    def draw(key: jax.Array, shape: tuple[int, ...], dtype: jax.typing.DTypeLike) -> jax.Array:
        # Drawn flat: XLA takes seconds to compile random numbers of four axes on a CPU.
        flat = jax.random.uniform(key, (math.prod(shape),), dtype, -(fan_in**-0.5), fan_in**-0.5)
        return flat.reshape(shape)

    return {"kernel_init": draw, "bias_init": draw}


def dense(x: jax.Array, width: int) -> jax.Array:
    """`torch.nn.Linear`."""
    return nn.Dense(width, **_uniform(x.shape[-1]))(x)


def convolution(
    x: jax.Array, width: int, side: int = 3, stride: int = 1, bias: bool = True
) -> jax.Array:
    """`torch.nn.Conv2d`, padded by the same on all sides."""
    start = _uniform(side * side * x.shape[-1])
    return nn.Conv(width, (side, side), stride, side // 2, use_bias=bias, **start)(x)


def batch_norm(x: jax.Array, training: bool) -> jax.Array:
    """`torch.nn.BatchNorm2d`."""
    return nn.BatchNorm(use_running_average=not training, momentum=0.9, epsilon=1e-5)(x)
