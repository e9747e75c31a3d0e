"""Time one step (update and apply, donated) beside Adam and optax's L-BFGS."""

import argparse
import json
import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_lbfgs
from experiments.benchmarks import step
from experiments.benchmarks.interfaces import INTERFACES
from experiments.benchmarks.trees import TREES, USUAL_TREES
from experiments.commands.options import integer
from experiments.errors import UserError

_PEER = "optax_scale_by_lbfgs"
_RATE = 1e-3


def _optimizers(history: int, window: int) -> dict[str, optax.GradientTransformation]:
    descend = optax.scale_by_learning_rate(_RATE)
    ours: dict[str, Any] = {"history_size": history, "update_frequency": window}
    return {
        _PEER: optax.chain(optax.ema(0.9), optax.scale_by_lbfgs(history), descend),
        "adam": optax.adam(_RATE),
        "stochastic_lbfgs": optax_lbfgs.stochastic_lbfgs(_RATE, **ours),
        "stochastic_lbfgs_bfloat16": optax_lbfgs.stochastic_lbfgs(
            _RATE, history_dtype=jnp.bfloat16, **ours
        ),
        "cautious_lbfgs": optax_lbfgs.cautious_lbfgs(_RATE, history_size=history),
    }


def _usual_optimizers(tree: str) -> list[str]:
    if tree == "1000-leaves":
        print(f"{_PEER} can take 20 GB to compile {tree}: it runs only if named.", file=sys.stderr)
        return ["adam", "stochastic_lbfgs"]
    return [_PEER, "adam", "stochastic_lbfgs"]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tree", action="append", choices=TREES, help="default: the first six")
    parser.add_argument(
        "--optimizer",
        action="append",
        choices=_optimizers(1, 1),
        help="default: optax's L-BFGS, adam and stochastic_lbfgs",
    )
    parser.add_argument("--interface", choices=INTERFACES, default="update")
    parser.add_argument("--history-size", type=integer(1, 1000), default=5)
    parser.add_argument(
        "--window",
        type=integer(1, 10_000),
        default=50,
        help="stochastic_lbfgs's update_frequency, and the steps in a round (default: 50)",
    )
    parser.add_argument("--rounds", type=integer(1), help="default: 3 to 41, by the tree's size")
    parser.add_argument(
        "--devices", type=integer(1, 64), default=1, help="shard over this many (on a CPU: virtual)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object per row")


def run(arguments: argparse.Namespace) -> int:
    if arguments.devices > 1:
        jax.config.update("jax_num_cpu_devices", arguments.devices)
    if jax.device_count() < arguments.devices:
        raise UserError(f"JAX sees {jax.device_count()} devices: lower --devices.")
    every = _optimizers(arguments.history_size, arguments.window)
    if not arguments.json:
        print(f"jax {jax.__version__}, optax {optax.__version__}, {jax.devices()[0].device_kind}")
        print(
            "| tree | weights | optimizer | step, ms | speed-up | compile, s "
            "| state, MB | temporary, MB |"
        )
        print("|---|--:|---|--:|--:|--:|--:|--:|")
    for tree in arguments.tree or USUAL_TREES:
        weights = sum(map(math.prod, TREES[tree]))
        costs = step.measure(
            {name: every[name] for name in arguments.optimizer or _usual_optimizers(tree)},
            TREES[tree],
            INTERFACES[arguments.interface],
            steps=arguments.window,
            rounds=arguments.rounds or min(41, 3 + 10**6 // weights * 2),
            devices=arguments.devices,
        )
        for name, cost in costs.items():
            ratio = costs[_PEER].step_seconds / cost.step_seconds if _PEER in costs else None
            row = {"tree": tree, "weights": weights, "optimizer": name, "speed_up": ratio}
            line = (
                f"| {tree} | {weights:,} | {name} | {cost.step_seconds * 1e3:.3f} "
                f"| {f'{ratio:.2f}' if ratio else ''} | {cost.compile_seconds:.2f} "
                f"| {cost.state_bytes / 1e6:.2f} | {cost.temporary_bytes / 1e6:.2f} |"
            )
            print(json.dumps(row | cost._asdict()) if arguments.json else line, flush=True)
    return 0
