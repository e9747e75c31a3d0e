"""A strongly convex sum, in JAX and in NumPy: logistic regression with a ridge."""

import jax.numpy as jnp
import numpy as np

RIDGE, SIZE = 0.02, 701
_random = np.random.default_rng(0)
INPUTS = _random.standard_normal((SIZE, 6)) * np.logspace(0.3, -0.7, 6)
SIGNS = np.sign(INPUTS.sum(1) + _random.standard_normal(SIZE))
DATA = INPUTS, SIGNS
START = np.linspace(-1, 1, 6)


def loss(x, batch):
    return jnp.mean(jnp.logaddexp(0, -batch[1] * (batch[0] @ x))) + RIDGE / 2 * x @ x


def losses(x):
    return np.logaddexp(0, -SIGNS * (INPUTS @ x)) + RIDGE / 2 * x @ x


def gradients(x):
    return (-SIGNS / (1 + np.exp(SIGNS * (INPUTS @ x))))[:, None] * INPUTS + RIDGE * x


def hessians(x):
    p = 1 / (1 + np.exp(INPUTS @ x))
    return np.einsum("n,ni,nj->nij", p * (1 - p), INPUTS, INPUTS) + RIDGE * np.eye(len(x))


def solution():
    x = np.zeros(6)
    for _ in range(20):
        x -= np.linalg.solve(hessians(x).mean(0), gradients(x).mean(0))
    return x
