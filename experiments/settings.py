"""Each optimizer's settings on each workload. docs/experiments.md gives their source."""

from collections.abc import Mapping, Sequence
from inspect import signature
from typing import Any

from experiments.errors import UserError
from experiments.optimizers import OPTIMIZERS
from experiments.thesis import published
from experiments.training.records import Plan

# These losses soon get small, and the threshold has their units.
_SHORT_WINDOW = {"update_frequency": 25, "cautious_threshold": 1e-3}
# With more noisy pairs it jumps on some seeds, whatever the rate.
_ONE_PAIR = {"learning_rate": 0.3, "history_size": 1}

# What differs from an optimizer's own defaults and its usual rate.
_DEFAULTS: dict[str, dict[str, dict[str, Any]]] = published.SETTINGS | {
    "lin-digits": {
        "stochastic_lbfgs": {"learning_rate": 1.0} | _SHORT_WINDOW,
        "cautious_lbfgs": _ONE_PAIR,
        "online_lbfgs": {"learning_rate": 0.3},
        "sgdm": {"learning_rate": 10.0},
        "adam": {"learning_rate": 0.3},
    },
    "mlp-digits": {
        "stochastic_lbfgs": _SHORT_WINDOW,
        "cautious_lbfgs": _ONE_PAIR,
    },
}


def plans(
    workload: str,
    names: Sequence[str],
    changes: Mapping[str, Any],
    steps: int,
    batch_size: int,
    seed: int,
) -> list[Plan]:
    """A plan for each optimizer, with those changes that it has a setting for.

    A change of None is none, and `learning_rate` may be a list.
    """
    known = {name: signature(OPTIMIZERS[name].factory).parameters for name in names}
    changes = {key: value for key, value in changes.items() if value is not None}
    for key in changes:
        if not any(key in keys for keys in known.values()):
            raise UserError(f"{key} is no setting of {' or '.join(names)}: leave it out.")
        defaults = (keys[key].default for keys in known.values() if key in keys)
        if isinstance(changes[key], str) and any(isinstance(x, int | float) for x in defaults):
            raise UserError(f"{key} must be a number, got {changes[key]}.")

    def plan(name: str) -> Plan:
        options = _DEFAULTS.get(workload, {}).get(name, {})
        if name == "shampoo" and not changes.get("fold"):
            options = options | published.UNFOLDED.get(workload, {})
        options = options | {key: changes[key] for key in changes if key in known[name]}
        rate = options.pop("learning_rate", OPTIMIZERS[name].rate)
        rates = rate if isinstance(rate, list) else [rate]
        return Plan(name, rates, options, steps, batch_size, seed)

    return list(map(plan, names))
