"""Time lbfgs beside optax.lbfgs, with default settings, on ten classical test functions."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_lbfgs
from experiments.commands.options import add_precision
from experiments.fits.classical import FUNCTIONS
from experiments.fits.contestants import search_step

_MOST_STEPS = 5000
_ROUNDS = 21

Solver = Callable[[jax.Array], tuple[jax.Array, jax.Array]]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--function", action="append", choices=FUNCTIONS, help="default: all")
    add_precision(parser)


def _until(target: float, tx: Any, fun: Callable[[jax.Array], jax.Array]) -> Solver:
    """optax's documented loop, until the loss is under the target."""

    def outcome(carry: Any) -> tuple[jax.Array, jax.Array]:
        return optax.tree.get(carry[1], "value"), optax.tree.get(carry[1], "count")

    def unfinished(carry: Any) -> jax.Array:
        value, steps = outcome(carry)
        return (value > target) & (steps < _MOST_STEPS)

    def solve(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        start = x, tx.init(x)
        return outcome(jax.lax.while_loop(unfinished, lambda c: search_step(tx, fun, *c), start))

    return solve


def _to_the_floor(fun: Callable[[jax.Array], jax.Array]) -> Solver:
    def solve(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        result = optax_lbfgs.minimize(fun, x, max_steps=_MOST_STEPS)
        return result.value, result.steps

    return solve


def _seconds(solve: Solver, x: jax.Array) -> float:
    began = time.perf_counter()
    jax.block_until_ready(solve(x))
    return time.perf_counter() - began


def run(arguments: argparse.Namespace) -> int:
    target = 1e-6 if arguments.float32 else 1e-12
    print(f"optax and lbfgs stop at a loss of {target:g}. minimize stops by its own rules.")
    print("| function | solver | loss | steps | ms | time over optax's | first call, s |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in arguments.function or FUNCTIONS:
        with jax.enable_x64(not arguments.float32):
            fun, x = FUNCTIONS[name][0], jnp.array(FUNCTIONS[name][1])
            solvers = {
                "optax": jax.jit(_until(target, optax.lbfgs(), fun)),
                "lbfgs": jax.jit(_until(target, optax_lbfgs.lbfgs(), fun)),
                "minimize": jax.jit(_to_the_floor(fun)),
            }
            first, *rounds = (
                {key: _seconds(s, x) for key, s in solvers.items()} for _ in range(_ROUNDS)
            )
            seconds = {key: statistics.median(times[key] for times in rounds) for key in solvers}
            for key, solve in solvers.items():
                value, steps = solve(x)
                print(
                    f"| {name} | {key} | {value:.1e} | {steps} | {seconds[key] * 1e3:.2f} "
                    f"| {seconds[key] / seconds['optax']:.2f} | {first[key]:.1f} |",
                    flush=True,
                )
    return 0
