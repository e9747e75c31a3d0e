"""Networks for 32 x 32 images."""

import jax
from flax import linen as nn

from experiments.models.torch_style import batch_norm, convolution, dense


def _pool(x: jax.Array) -> jax.Array:
    count, height, width, channels = x.shape
    return x.reshape(count, height // 2, 2, width // 2, 2, channels).max((2, 4))


class VGG11(nn.Module):
    """Simonyan and Zisserman's VGG11 with batch norm: 28,149,514 parameters for 10 classes."""

    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        for stage in ((64,), (128,), (256, 256), (512, 512), (512, 512)):
            for width in stage:
                x = nn.relu(batch_norm(convolution(x, width), training))
            x = _pool(x)
        for _ in range(2):
            x = nn.Dropout(0.5, deterministic=not training)(nn.relu(dense(x, 4096)))
        return dense(x, self.classes)


class ResNet18(nn.Module):
    """He et al.'s ResNet18 in its CIFAR form: 11,220,132 parameters for 100 classes."""

    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        def layer(x: jax.Array, width: int, side: int = 3, stride: int = 1) -> jax.Array:
            return batch_norm(convolution(x, width, side, stride, bias=False), training)

        x = nn.relu(layer(x, 64))
        for width in (64, 64, 128, 128, 256, 256, 512, 512):
            stride = width // x.shape[-1]
            branch = layer(nn.relu(layer(x, width, stride=stride)), width)
            x = nn.relu(branch + (x if stride == 1 else layer(x, width, 1, stride)))
        return dense(x.mean((1, 2)), self.classes)


class SmallConvNet(nn.Module):
    """Three strided convolutions and a dense layer."""

    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        for width in (16, 32, 32):
            x = nn.relu(convolution(x, width, stride=2))
        return dense(x, self.classes)
