"""Time one step (update and apply, donated) beside Adam and optax's L-BFGS."""

import argparse
import itertools
import json
import math
import sys

import jax
import optax

from experiments.benchmarks import step
from experiments.benchmarks.interfaces import INTERFACES
from experiments.benchmarks.subjects import PEER, subjects
from experiments.benchmarks.trees import TREES, USUAL_TREES
from experiments.commands.options import devices, integer
from experiments.errors import UserError

_MOST_DENSE_WEIGHTS = 20_000


def _names(asked: list[str] | None, tree: str) -> list[str]:
    if asked and "all" in asked:
        is_small = sum(map(math.prod, TREES[tree])) <= _MOST_DENSE_WEIGHTS
        return [name for name in subjects(1, 1) if is_small or name != "bfgs"]
    if not asked and tree == "1000-leaves":
        print(f"{PEER} can take 20 GB to compile {tree}: it runs only if named.", file=sys.stderr)
        return ["adam", "stochastic_lbfgs"]
    return asked or [PEER, "adam", "stochastic_lbfgs"]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tree", action="append", choices=TREES, help="default: the first six")
    parser.add_argument(
        "--optimizer",
        action="append",
        choices=[*subjects(1, 1), "all"],
        help="default: optax's L-BFGS, adam and stochastic_lbfgs",
    )
    parser.add_argument("--interface", action="append", choices=INTERFACES, help="default: update")
    parser.add_argument("--history-size", type=integer(1, 1000), default=5)
    parser.add_argument(
        "--window",
        type=integer(1, 10_000),
        default=50,
        help="the update_frequency of methods with a window, and the steps in a round",
    )
    parser.add_argument("--rounds", type=integer(1), help="default: 3 to 41, by the tree's size")
    parser.add_argument(
        "--devices", type=integer(1, 64), default=1, help="shard over this many (on a CPU: virtual)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object per row")


def run(arguments: argparse.Namespace) -> int:
    if arguments.devices > 1:
        jax.config.update("jax_num_cpu_devices", arguments.devices)
    count, every = devices(arguments), subjects(arguments.history_size, arguments.window)
    if not arguments.json:
        print(f"jax {jax.__version__}, optax {optax.__version__}, {jax.devices()[0].device_kind}")
        print(
            "| tree | weights | interface | optimizer | step, ms | speed-up | compile, s "
            "| state, MB | temporary, MB | branches | kernels |"
        )
        print("|---|--:|---|---|" + "--:|" * 7)
    for tree, interface in itertools.product(
        arguments.tree or USUAL_TREES, arguments.interface or ["update"]
    ):
        weights = sum(map(math.prod, TREES[tree]))
        names = _names(arguments.optimizer, tree)
        chosen = {name: every[name] for name in names if interface in every[name].interfaces}
        if not chosen:
            raise UserError(f"{interface} cannot call {' or '.join(names)}: see --optimizer.")
        try:
            costs = step.measure(
                chosen,
                TREES[tree],
                INTERFACES[interface],
                steps=arguments.window,
                rounds=arguments.rounds or min(41, 3 + 10**6 // weights * 2),
                devices=count,
            )
        except ValueError as error:
            raise UserError(str(error)) from error
        for name, cost in costs.items():
            ratio = costs[PEER].step_seconds / cost.step_seconds if PEER in costs else None
            row = {"tree": tree, "weights": weights, "interface": interface, "optimizer": name}
            line = (
                f"| {tree} | {weights:,} | {interface} | {name} | {cost.step_seconds * 1e3:.3f} "
                f"| {f'{ratio:.2f}' if ratio else ''} | {cost.compile_seconds:.2f} "
                f"| {cost.state_bytes / 1e6:.2f} | {cost.temporary_bytes / 1e6:.2f} "
                f"| {cost.branches} | {cost.kernels:,} |"
            )
            row |= {"speed_up": ratio} | cost._asdict()
            print(json.dumps(row) if arguments.json else line, flush=True)
    return 0
