"""The thesis's settings (appendix B) and final training objectives (chapter 6)."""

from typing import Any

WORKLOADS = ("lin-mnist", "vgg11-cifar10", "resnet18-cifar100")
THRESHOLD = {"cautious_threshold": 0.01}


def _settings(
    sgdm: float, adam: float, shampoo: tuple[float, int], ours: tuple[float, int], convex: bool
) -> dict[str, dict[str, Any]]:
    return {
        "sgdm": {"learning_rate": sgdm},
        "adam": {"learning_rate": adam},
        "shampoo": {"learning_rate": shampoo[0], "update_frequency": shampoo[1]},
        "online_lbfgs": {"learning_rate": 1.0, "convex": convex} | THRESHOLD,
        "stochastic_lbfgs": {"learning_rate": ours[0], "update_frequency": ours[1]} | THRESHOLD,
    }


SETTINGS = {
    "lin-mnist": _settings(5.0, 0.05, (0.25, 500), (1.0, 500), convex=True),
    "vgg11-cifar10": _settings(0.25, 0.0025, (0.001, 100), (0.5, 2500), convex=False),
    "resnet18-cifar100": _settings(5.0, 0.001, (0.001, 250), (2.5, 500), convex=False),
}
FOLDED = {"fold": True, "max_preconditioner_dim": 8192}
# Not the thesis's: without folding, its rate of 0.25 is too high for Lin.
UNFOLDED = {"lin-mnist": {"learning_rate": 0.025}}

# For each table and row, an objective per workload.
OBJECTIVES: dict[str, dict[Any, tuple[float, float, float]]] = {
    "6.1": {
        10000: (0.205, 5.03e-6, 2.59e-4),
        5000: (0.205, 1.86e-6, 2.62e-4),
        2500: (0.204, 1.12e-6, 2.67e-4),
        1000: (0.204, 1.76e-5, 2.68e-4),
        500: (0.204, 1.19e-4, 2.46e-4),
        250: (0.205, 5.15e-4, 2.72e-4),
        100: (0.208, 4.00e-3, 3.73e-4),
        50: (0.213, 1.03e-2, 1.10e-3),
        25: (0.220, 2.22e-1, 6.90e-3),
        10: (0.228, 7.50e-1, 2.74e-1),
    },
    "6.2": {
        10000: (0.208, 5.76e-7, 2.67e-4),
        5000: (0.206, 2.03e-6, 2.68e-4),
        2500: (0.206, 3.99e-5, 2.92e-4),
        1000: (0.205, 2.44e-5, 3.17e-4),
        500: (0.205, 1.03e-4, 4.67e-4),
        250: (0.205, 4.00e-4, 4.97e-4),
        100: (0.208, 1.41e-3, 9.63e-4),
        50: (0.215, 1.38e-2, 3.30e-3),
        25: (0.226, 2.62e-2, 3.46e-3),
        10: (0.245, 2.80e-1, 3.02e-3),
    },
    "6.3": {"with momentum": (0.204, 1.12e-6, 2.46e-4), "without": (0.205, 5.76e-7, 2.67e-4)},
    "6.4": {
        1000: (0.200, 1.74e-7, 2.42e-4),
        500: (0.200, 2.32e-7, 2.45e-4),
        250: (0.200, 1.75e-7, 2.42e-4),
        100: (0.200, 1.57e-7, 2.42e-4),
    },
    "6.5": {"cautious_lbfgs": (0.553, 2.01, 207.0), "online_lbfgs": (0.215, 0.396, 1.14)},
    "6.6": {
        "sgdm": (0.203, 4.82e-7, 2.69e-4),
        "adam": (0.202, 2.92e-9, 2.46e-4),
        "shampoo": (0.200, 1.57e-7, 2.42e-4),
        "online_lbfgs": (0.215, 0.396, 1.14),
        "stochastic_lbfgs": (0.204, 1.12e-6, 2.46e-4),
    },
}
TITLES = {
    "6.1": "the update frequency of Algorithm 4, with momentum",
    "6.2": "the update frequency of Algorithm 4, without momentum",
    "6.3": "Algorithm 4 with and without momentum",
    "6.4": "the update frequency of Shampoo",
    "6.5": "cLBFGS and oLBFGS",
    "6.6": "all optimizers",
}
