"""SQN, mL-BFGS, the safeguards, and the methods that choose their own samples.

A problem has `losses`, `gradients` and `hessians`: functions of x with a row for each example.
"""

import numpy as np

from tests.literal.thesis import dense_matrix


def powell(s, y, matrix, damping):
    yhy = y @ matrix @ y
    theta = (1 - damping) * yhy / (yhy - s @ y) if s @ y < damping * yhy else 1
    return theta * s + (1 - theta) * matrix @ y, y


def bounded(s, y, low=0.01, high=1.5, tau=0.99):
    mu, t = s @ y / (s @ s), 1
    if mu < low:
        t = (1 - low) / (1 - mu)
    elif mu > high:
        t = (high - 1) / (mu - 1)
    return s, min(t, tau) * y + (1 - min(t, tau)) * s


class Sqn:
    def __init__(self, history_size, window):
        self.history_size, self.window, self.xs, self.pairs = history_size, window, [], []

    def direction(self, x, g, hessian):
        self.xs.append(x)
        n = self.window
        if len(self.xs) % n == 0 and len(self.xs) > n:
            mean = np.mean(self.xs[-n:], 0)
            s = mean - np.mean(self.xs[-2 * n : -n], 0)
            self.pairs.append((s, hessian(mean) @ s))
        return dense_matrix(self.pairs[-self.history_size :], len(x)) @ g


class MomentumLbfgs:
    def __init__(self, history_size, window, smoothing):
        self.history_size, self.window, self.smoothing = history_size, window, smoothing
        self.averages, self.pairs, self.ball = [], [], 0

    def direction(self, x, g, hessian):
        last = self.averages[-1] if self.averages else np.array([x, g])
        self.averages.append(self.smoothing * last + (1 - self.smoothing) * np.array([x, g]))
        if len(self.averages) % self.window == 0 and len(self.averages) > self.window:
            self.pairs.append(bounded(*self.averages[-1] - self.averages[-1 - self.window]))
        self.ball = 0.9 * self.ball + dense_matrix(self.pairs[-self.history_size :], len(x)) @ g
        return self.ball


class Ring:
    """The examples in a fixed order, cut into samples."""

    def __init__(self, problem, order):
        self.problem, self.order = problem, np.asarray(order)

    def rows(self, start, size):
        return self.order[(start + np.arange(size)) % len(self.order)]

    def mean(self, name, x, start, size):
        return getattr(self.problem, name)(x)[self.rows(start, size)].mean(0)

    def noise(self, x, start, size, subset):
        g, each = self.mean("gradients", x, start, size), self.problem.gradients(x)
        return np.sum((each[self.rows(start, subset)] - g) ** 2) / (subset - 1) / (g @ g)

    def grown(self, x, start, size, test, theta, subset, least, matrix):
        subset = min(subset, size)
        if test == "norm":
            ratio = self.noise(x, start, size, subset)
        else:
            u = matrix @ self.mean("gradients", x, start, size)
            slopes = self.problem.gradients(x)[self.rows(start, subset)] @ matrix @ u
            ratio = np.sum((slopes - u @ u) ** 2) / (subset - 1) / (u @ u) ** 2
        wanted = max(least * size, min(ratio / theta**2, 5 * size))
        return min(len(self.order), int(np.ceil(wanted)))

    def backtrack(self, x, p, length, start, size):
        value = self.mean("losses", x, start, size)
        slope = self.mean("gradients", x, start, size) @ p
        while (
            rise := self.mean("losses", x + length * p, start, size) - value
        ) >= 1e-4 * length * slope:
            length *= np.clip(-length * slope / (2 * (rise - length * slope)), 0.1, 0.5)
        return x + length * p


def progressive_sgd(ring, x, steps, rate, size, **growth):
    start = 0
    for _ in range(steps):
        size = ring.grown(x, start, size, matrix=np.eye(len(x)), **growth)
        x, start = x - rate * ring.mean("gradients", x, start, size), start + size
    return x, size


def progressive_lbfgs(ring, x, steps, size, history_size, overlap, **growth):
    start, pairs, total = 0, [], len(ring.order)
    for _ in range(steps):
        matrix, drawn = dense_matrix(pairs[-history_size:], len(x)), size
        size = ring.grown(x, start, size, matrix=matrix, **growth)
        p = -matrix @ ring.mean("gradients", x, start, size)
        noise = ring.noise(x, start, size, min(size, growth["subset"])) if size < total else 0
        first = 1 / (1 + noise / size) / (1 if pairs else np.linalg.norm(p))
        new = ring.backtrack(x, p, first, start, size)
        if overlap == 1:
            shared, start = (start, size), start + size
        else:
            count = total if drawn == total else int(overlap * drawn)
            start += drawn - count
            shared = start, count
        pairs.append(
            (new - x, ring.mean("gradients", new, *shared) - ring.mean("gradients", x, *shared))
        )
        x = new
    return x, size


def svrg_lbfgs(ring, x, steps, rate, size, hessian_size, epoch, window, history_size):
    sqn = Sqn(history_size, window)
    for step in range(steps):
        if step % epoch == 0:
            anchor, mu = x, ring.problem.gradients(x).mean(0)
        start = step * size
        v = (
            ring.mean("gradients", x, start, size)
            - ring.mean("gradients", anchor, start, size)
            + mu
        )
        x = x - rate * sqn.direction(
            x, v, lambda u, i=start + size: ring.mean("hessians", u, i, hessian_size)
        )
    return x


def newton_cg(ring, x, steps, size, few, products, damping):
    """CG's k-th iterate is the least point of the model in the k-th Krylov space."""
    for start in range(0, steps * size, size):
        g = ring.mean("gradients", x, start, size)
        matrix = ring.mean("hessians", x, start, few) + damping * np.eye(len(x))
        powers = [np.linalg.matrix_power(matrix, k) @ g for k in range(products)]
        basis = np.linalg.qr(np.transpose(powers))[0]
        p = -basis @ np.linalg.solve(basis.T @ matrix @ basis, basis.T @ g)
        x = ring.backtrack(x, p, 1.0, start, size)
    return x
