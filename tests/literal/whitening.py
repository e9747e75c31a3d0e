"""`whitened_lbfgs` as docs/algorithms.md states it, with dense matrices and eigenvectors."""

import numpy as np


def inverse_root(matrix):
    values, vectors = np.linalg.eigh(matrix)
    return vectors / np.sqrt(values + 0.015) @ vectors.conj().T


def rms(matrix):
    return np.sqrt(np.mean(np.abs(matrix) ** 2))


class Side:
    """It keeps a dense Gram matrix even for a long axis, where a refresh cuts it to its rank."""

    def __init__(self, length, rank):
        self.gram, self.diagonal = np.zeros((length, length)), np.zeros(length)
        self.root, self.basis = np.eye(length), None
        if length > 9 * rank:
            places, frequencies = np.arange(length) + 0.5, 1 + length // rank * np.arange(rank)
            self.basis = np.linalg.qr(np.cos(np.pi * np.outer(places, frequencies) / length))[0]

    def add(self, columns, eps, size):
        gram = columns @ columns.conj().T + columns.shape[1] * eps**2 * np.eye(len(columns))
        gram /= size**2 + eps**2
        self.gram, self.diagonal = self.gram + gram, self.diagonal + np.diag(gram).real

    def refresh(self):
        unit, length = self.diagonal.mean(), len(self.gram)
        if self.basis is None:
            self.root = inverse_root(self.gram / unit)
        else:
            image = (self.gram / unit + (1e-4 + 1e-6 * length) * np.eye(length)) @ self.basis
            leading = image @ np.linalg.inv(self.basis.conj().T @ image) @ image.conj().T
            self.gram, self.basis = unit * leading, np.linalg.qr(image)[0]
            inside = self.basis @ self.basis.conj().T
            outside = np.eye(length) - inside
            rest = np.maximum(self.diagonal / unit - np.diag(leading).real, 0)
            rest *= length / np.trace(outside).real
            tail = np.diag((rest + 0.3 * rest.mean() + 0.015) ** -0.5)
            self.root = inside @ inverse_root(leading) @ inside + outside @ tail @ outside
        self.gram, self.diagonal = 0.4 * self.gram, 0.4 * self.diagonal


class Peaks:
    """Of the rows of a matrix."""

    def __init__(self, length):
        self.peaks = np.zeros(length)

    def see(self, matrix, eps):
        squares = np.mean(np.abs(matrix) ** 2, 1) + eps**2
        self.peaks = np.maximum(0.999 * self.peaks, squares / squares.mean())

    def gains(self):
        return np.diag(np.maximum(0.1 * self.peaks.mean() / self.peaks, 1) ** 0.5)


class Whitening:
    """On a list of layers, each a matrix."""

    def __init__(self, shapes, rank, window, eps):
        self.eps = eps
        self.sides = [[Side(length, rank) for length in shape] for shape in shapes]
        self.peaks = [[Peaks(length) for length in shape] for shape in shapes]
        self.averages, self.log_scales = [0] * len(shapes), np.zeros(len(shapes))
        self.window, self.steps, self.due, self.anchor = window, 0, 1, None

    def direction(self, xs, gs):
        if self.steps % self.window == 0:
            if self.anchor:
                moves = [x - old for x, old in zip(xs, self.anchor[0], strict=True)]
                before, after = (
                    np.array([np.vdot(s, g).real for s, g in zip(moves, ends, strict=True)])
                    for ends in (self.anchor[1], gs)
                )
                room = -after / (np.abs(after) + np.abs(before))
                self.log_scales = np.clip(self.log_scales + 0.35 * (room - room.mean()), -0.8, 0.8)
            self.anchor = xs, gs

        self.steps += 1
        directions = []
        for i, (g, (rows, columns)) in enumerate(zip(gs, self.sides, strict=True)):
            first, second = self.peaks[i]
            first.see(g, self.eps)
            second.see((first.gains() @ g).T, self.eps)
            lifted = first.gains() @ g @ second.gains()
            if (self.due - self.steps) % np.clip(self.steps // 16, 1, 4) == 0:
                rows.add(lifted @ columns.root, self.eps, rms(lifted))
                columns.add((rows.root @ lifted).conj().T, self.eps, rms(lifted))
            if self.steps == self.due:
                rows.refresh()
                columns.refresh()
            self.averages[i] = 0.85 * self.averages[i] + 0.15 * g
            ahead = 0.85**2 * self.averages[i] + (1 - 0.85**2) * g
            r = rows.root @ first.gains() @ ahead @ second.gains() @ columns.root
            directions.append(0.4 * np.exp(self.log_scales[i]) * r / (rms(r) + self.eps))
        if self.steps == self.due:
            self.due += np.clip(self.steps // 8, 2, 200)
        return directions
