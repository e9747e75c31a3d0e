"""The shapes of the parameter trees on which a step is timed."""

import itertools

Shapes = list[tuple[int, ...]]


def _dense(*widths: int) -> Shapes:
    return [shape for a, b in itertools.pairwise(widths) for shape in ((a, b), (b,))]


def _resnet18() -> Shapes:
    def convolution(side: int, inputs: int, outputs: int) -> Shapes:
        return [(side, side, inputs, outputs), (outputs,), (outputs,)]

    shapes = convolution(3, 3, 64)
    for inputs, width in itertools.pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512)):
        shapes += convolution(3, inputs, width) + convolution(3, width, width)
        if inputs != width:
            shapes += convolution(1, inputs, width)
    return shapes + _dense(512, 100)


def _transformer(layers: int, width: int, vocabulary: int) -> Shapes:
    norm: Shapes = [(width,), (width,)]
    block = norm + 4 * _dense(width, width) + norm + _dense(width, 4 * width, width)
    return [(vocabulary, width), (512, width), *layers * block, *norm]


TREES: dict[str, Shapes] = {
    "linear": _dense(784, 10),
    "mlp": _dense(64, 128, 128, 64, 10),
    "resnet18": _resnet18(),
    "transformer": _transformer(layers=6, width=384, vocabulary=8192),
    "200-leaves": 100 * _dense(16, 16),
    "1000-leaves": 500 * _dense(16, 16),
    "30-scalars": [() for _ in range(30)],
    "small-mlp": _dense(3, 40, 40, 40, 2),
    "large-mlp": _dense(600, 900, 900, 600, 10),
    "one-matrix": [(3200, 3200)],
    "resnet18-x10": [(*shape[:-1], 10 * shape[-1]) for shape in _resnet18()],
}
USUAL_TREES = ["linear", "mlp", "resnet18", "transformer", "200-leaves", "1000-leaves"]
