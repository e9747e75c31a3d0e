"""The optimizers that the benchmark times."""

from typing import Any, NamedTuple

import optax

import optax_lbfgs

PEER = "optax_scale_by_lbfgs"
_RATE = 1e-3
_STEPWISE = ("update", "linen", "nnx")


class Subject(NamedTuple):
    """An optimizer, whether it evaluates the loss, and the interfaces that can call it."""

    optimizer: Any
    needs_loss: bool = False
    interfaces: tuple[str, ...] = _STEPWISE


def subjects(history: int, window: int) -> dict[str, Subject]:
    """The thesis's methods and optax's get this history. The rest keep their own defaults, but
    every window of steps is `window` long."""
    descend = optax.scale_by_learning_rate(_RATE)
    windowed: dict[str, Any] = {"update_frequency": window}
    ours: dict[str, Any] = windowed | {"history_size": history}

    def searching(optimizer: Any) -> Subject:
        return Subject(optimizer, True, (*_STEPWISE, "minimize"))

    def sampling(optimizer: Any) -> Subject:
        return Subject(optimizer, True, ("minimize",))

    return {
        PEER: Subject(optax.chain(optax.ema(0.9), optax.scale_by_lbfgs(history), descend)),
        "adam": Subject(optax.adam(_RATE)),
        "stochastic_lbfgs": Subject(optax_lbfgs.stochastic_lbfgs(_RATE, **ours)),
        "stochastic_lbfgs_bfloat16": Subject(
            optax_lbfgs.stochastic_lbfgs(_RATE, history_dtype="bfloat16", **ours)
        ),
        "cautious_lbfgs": Subject(optax_lbfgs.cautious_lbfgs(_RATE, history_size=history)),
        "online_lbfgs": Subject(optax_lbfgs.online_lbfgs(_RATE, history_size=history), True),
        "sqn": Subject(optax_lbfgs.sqn(_RATE, **windowed), True),
        "momentum_lbfgs": Subject(optax_lbfgs.momentum_lbfgs(_RATE, **windowed)),
        "whitened_lbfgs": Subject(optax_lbfgs.whitened_lbfgs(_RATE, **windowed)),
        "shampoo": Subject(optax_lbfgs.shampoo(_RATE)),
        "soap": Subject(optax_lbfgs.soap(_RATE)),
        "lbfgs": searching(optax_lbfgs.lbfgs()),
        "bfgs": searching(optax_lbfgs.bfgs()),
        "nonlinear_cg": searching(optax_lbfgs.nonlinear_cg()),
        "svrg_lbfgs": sampling(optax_lbfgs.svrg_lbfgs(_RATE)),
        "progressive_sgd": sampling(optax_lbfgs.progressive_sgd(_RATE)),
        "progressive_lbfgs": sampling(optax_lbfgs.progressive_lbfgs()),
        "newton_cg": sampling(optax_lbfgs.newton_cg()),
    }
