"""Each optimizer's default settings on each workload. docs/experiments.md gives their source."""

from typing import Any

DEFAULTS: dict[str, dict[str, dict[str, Any]]] = {
    "lin-digits": {
        # This loss soon gets small, and the threshold has its units.
        "stochastic_lbfgs": {
            "learning_rate": 1.0,
            "update_frequency": 25,
            "cautious_threshold": 1e-3,
        },
        "cautious_lbfgs": {"learning_rate": 0.3},
        "online_lbfgs": {"learning_rate": 0.3},
        "sgdm": {"learning_rate": 10.0},
        "adam": {"learning_rate": 0.3},
    },
    "lin-mnist": {
        "stochastic_lbfgs": {"learning_rate": 1.0, "update_frequency": 500},
        "cautious_lbfgs": {"learning_rate": 0.1},
        "online_lbfgs": {"learning_rate": 1.0, "convex": True},
        "sgdm": {"learning_rate": 5.0},
        "adam": {"learning_rate": 0.05},
    },
}
