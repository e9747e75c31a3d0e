"""The thesis's algorithms as printed: NumPy lists, the whole window, a dense matrix."""

from fractions import Fraction

import numpy as np


def dense_matrix(pairs, size, shape=None):
    """H by eqs. 3.2 and 3.5, from a multiple of `shape` (by default, of the identity)."""
    if not pairs:
        return np.eye(size)
    s, y = pairs[-1]
    identity = np.eye(size, dtype=s.dtype)
    shape = identity if shape is None else shape
    matrix = (y @ s) / (y @ shape @ y) * shape
    for s, y in pairs:
        v = identity - np.outer(y, s) / (y @ s)
        matrix = v.T @ matrix @ v + np.outer(s, s) / (y @ s)
    return matrix


def is_positive_definite(pairs, size):
    """Whether every pivot of H is positive, in exact arithmetic."""
    exact = np.vectorize(Fraction, otypes=[object])
    matrix = dense_matrix([(exact(s), exact(y)) for s, y in pairs], size)
    while len(matrix) and matrix[0, 0] > 0:
        matrix = (matrix - np.outer(matrix[0], matrix[0]) / matrix[0, 0])[1:, 1:]
    return not len(matrix)


def two_loops(pairs, vector):
    """Algorithm 1."""
    if not pairs:
        return vector
    q, alphas = vector, []
    for s, y in reversed(pairs):
        alphas.append((s @ q) / (y @ s))
        q = q - alphas[-1] * y
    s, y = pairs[-1]
    r = (y @ s) / (y @ y) * q
    for (s, y), alpha in zip(pairs, reversed(alphas), strict=True):
        r = r + s * (alpha - (y @ r) / (y @ s))
    return r


class Method:
    """`direction(x, gradient)` takes a step's iterate and its batch's gradient function."""

    def __init__(self, history_size, threshold=0.01):
        self.history_size, self.threshold = history_size, threshold
        self.pairs, self.rejected, self.xs, self.gs = [], 0, [], []

    def offer(self, s, y):
        if y @ s > self.threshold * (s @ s):
            self.pairs.append((s, y))
        else:
            self.rejected += 1

    def direction(self, x, gradient):
        self.xs.append(x)
        self.gs.append(gradient(x))
        vector = self.learn(len(self.xs), gradient)
        return dense_matrix(self.pairs[-self.history_size :], len(x)) @ vector


class Algorithm3(Method):
    def learn(self, t, gradient):
        if t > 1:
            self.offer(self.xs[-1] - self.xs[-2], self.gs[-1] - self.gs[-2])
        return self.gs[-1]


class Algorithm7(Method):
    def learn(self, t, gradient):
        if t > 1:
            self.offer(self.xs[-1] - self.xs[-2], self.gs[-1] - gradient(self.xs[-2]))
        return self.gs[-1]


class Algorithm4(Method):
    def __init__(self, history_size, window, momentum):
        super().__init__(history_size)
        self.window, self.momentum, self.anchor = window, momentum, 0

    def learn(self, t, gradient):
        x, g, a = self.xs, self.gs, self.anchor
        if t % self.window == 0:
            j = max(range(t - self.window, t), key=lambda j: (x[j] - x[a]) @ (g[j] - g[a]))
            self.offer(x[j] - x[a], g[j] - g[a])
            self.anchor = j
        self.m = g[0] if t == 1 else self.momentum * self.m + (1 - self.momentum) * g[-1]
        return self.m
