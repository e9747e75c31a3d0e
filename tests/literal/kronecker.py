"""Distributed Shampoo and SOAP on one real array. `step` returns the direction."""

import itertools

import numpy as np


def gram(g, axis):
    others = [i for i in range(g.ndim) if i != axis]
    return np.tensordot(g, g, (others, others))


def along(g, matrices):
    """M^T along each axis that has a matrix."""
    for axis, matrix in matrices.items():
        g = np.moveaxis(np.tensordot(matrix.T, g, (1, axis)), 0, axis)
    return g


class Shampoo:
    def __init__(self, shape, frequency, longest, fold, matrix_eps, b1=0.9, b2=0.999):
        self.frequency, self.eps, self.b1, self.b2 = frequency, matrix_eps, b1, b2
        self.shape = []
        for size in [size for size in shape if size > 1] or [1]:
            if fold and self.shape and size * self.shape[-1] <= longest:
                self.shape[-1] *= size
            else:
                self.shape.append(size)
        cuts = [[slice(i, i + longest) for i in range(0, size, longest)] for size in self.shape]
        self.blocks = [(index, {}, {}) for index in itertools.product(*cuts)]
        self.t, self.m, self.v = 0, 0.0, 0.0

    def step(self, gradient):
        g, self.t = gradient.reshape(self.shape), self.t + 1
        b1, b2, t = self.b1, self.b2, self.t
        self.m, self.v = b1 * self.m + (1 - b1) * g, b2 * self.v + (1 - b2) * g**2
        mean = self.m / (1 - b1**t)
        direction = mean / (np.sqrt(self.v / (1 - b2**t)) + 1e-8)
        for index, factors, roots in self.blocks:
            for axis in range(g.ndim):
                factors[axis] = b2 * factors.get(axis, 0) + (1 - b2) * gram(g[index], axis)
                if t % self.frequency == 0:
                    shifted = factors[axis] / (1 - b2**t) + self.eps * np.eye(len(factors[axis]))
                    values, q = np.linalg.eigh(shifted)
                    if values.min() < self.eps:
                        values += self.eps - values.min()
                    roots[axis] = q @ np.diag(values ** (-1 / (2 * g.ndim))) @ q.T
            if roots:
                u = along(mean[index], roots)
                direction[index] = u * np.linalg.norm(direction[index]) / np.linalg.norm(u)
        return direction.reshape(gradient.shape)


class Soap:
    def __init__(self, shape, frequency, longest, b1=0.95, b2=0.95):
        self.frequency, self.b1, self.b2 = frequency, b1, b2
        self.axes = [i for i, size in enumerate(shape) if size <= longest and len(shape) > 1]
        self.t, self.m, self.v = None, 0.0, 0.0

    def step(self, g):
        b1, b2 = self.b1, self.b2
        if self.t is None:
            self.t, self.factors = 0, {i: (1 - b2) * gram(g, i) for i in self.axes}
            self.q = {i: np.linalg.eigh(f)[1][:, ::-1] for i, f in self.factors.items()}
            return 0 * g
        self.t += 1
        z, back = along(g, self.q), {i: q.T for i, q in self.q.items()}
        self.m, self.v = b1 * self.m + (1 - b1) * z, b2 * self.v + (1 - b2) * z**2
        direction = along(self.m / (np.sqrt(self.v) + 1e-8), back)
        self.factors = {i: b2 * f + (1 - b2) * gram(g, i) for i, f in self.factors.items()}
        if self.t % self.frequency == 0:
            for i, f in self.factors.items():
                order = np.argsort(-np.diag(self.q[i].T @ f @ self.q[i]))
                self.v = np.take(self.v, order, i)
                self.q[i] = np.linalg.qr(f @ self.q[i][:, order])[0]
            self.m = along(along(self.m, back), self.q)
        return np.sqrt(1 - b2**self.t) / (1 - b1**self.t) * direction
