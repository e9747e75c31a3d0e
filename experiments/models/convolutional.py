"""Networks for 32 x 32 images."""

import itertools

import jax
import jax.numpy as jnp
from flax import linen as nn

from experiments.models.torch_style import batch_norm, convolution, dense


def _pool(x: jax.Array) -> jax.Array:
    count, height, width, channels = x.shape
    return x.reshape(count, height // 2, 2, width // 2, 2, channels).max((2, 4))


class VGG11(nn.Module):
    """Simonyan and Zisserman's VGG11 with batch norm: 28,149,514 parameters for 10 classes.

    Every hidden layer's width is divided by `narrowing`.
    """

    classes: int
    narrowing: int = 1

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        for stage in ((64,), (128,), (256, 256), (512, 512), (512, 512)):
            for width in stage:
                x = nn.relu(batch_norm(convolution(x, width // self.narrowing), training))
            x = _pool(x)
        x = x.reshape(len(x), -1)
        for _ in range(2):
            x = nn.relu(dense(x, 4096 // self.narrowing))
            x = nn.Dropout(0.5, deterministic=not training)(x)
        return dense(x, self.classes)


class ResNet18(nn.Module):
    """He et al.'s ResNet18 in its CIFAR form: 11,220,132 parameters for 100 classes.

    Every hidden layer's width is divided by `narrowing`.
    """

    classes: int
    narrowing: int = 1

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        def layer(x: jax.Array, width: int, side: int = 3, stride: int = 1) -> jax.Array:
            return batch_norm(convolution(x, width, side, stride, bias=False), training)

        first = 64 // self.narrowing
        x = nn.relu(layer(x, first))
        for width in (first * factor for factor in (1, 1, 2, 2, 4, 4, 8, 8)):
            stride = width // x.shape[-1]
            branch = layer(nn.relu(layer(x, width, stride=stride)), width)
            x = nn.relu(branch + (x if stride == 1 else layer(x, width, 1, stride)))
        return dense(x.mean((1, 2)), self.classes)


class SmallConvNet(nn.Module):
    """Convolutions of 4 x 4, 3 x 3 and 3 x 3 with strides 4, 1 and 2, and a dense layer.

    Each is a matrix product over patches, which at this size is several times faster on a CPU.
    """

    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        x = x.reshape(len(x), 8, 4, 8, -1).swapaxes(2, 3).reshape(len(x), 8, 8, -1)
        x = nn.relu(dense(x, 16))
        for width, stride in ((16, 1), (32, 2)):
            padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
            shifts = itertools.product(range(3), repeat=2)
            patches = [padded[:, i : i + 8 : stride, j : j + 8 : stride] for i, j in shifts]
            x = nn.relu(dense(jnp.concatenate(patches, -1), width))
        return dense(x.reshape(len(x), -1), self.classes)
