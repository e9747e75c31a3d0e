"""Runs each solver on a PINN for a fixed time, from a cold start."""

import contextlib
import functools
import importlib
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import optax_lbfgs
from experiments.errors import UserError
from experiments.fits import contestants
from experiments.fits.contestants import Runner, Snapshot
from experiments.fits.race import Curve
from experiments.fits.workloads import Fit

_CANDIDATES = 8  # For each point that is kept.
_SNAPSHOTS = 60
_MANY_POINTS = 10_000  # From here, even L-BFGS's steps are slow enough to note often.


class _TimeIsUp(Exception):
    pass


def _solve(entry: Any, fit: Fit, redraws: bool = True, **options: Any) -> Runner:
    """One call of `minimize` or `least_squares`, whose tracing counts in its time."""
    is_squares = entry is optax_lbfgs.least_squares
    residuals: Any = fit.residuals
    sample = optax_lbfgs.sample_by_residual(
        residuals, lambda key: fit.draw(key, _CANDIDATES * fit.points), fit.points
    )

    def run(params: Any, examples: Any, is_over: Callable[[int, float], bool]) -> list[Snapshot]:
        snapshots, began = [Snapshot(0, 0.0, params)], time.perf_counter()

        def note(step: Any, value: Any, params: Any) -> None:
            snapshots.append(Snapshot(int(step), time.perf_counter() - began, params))
            if is_over(*snapshots[-1][:2]):
                raise _TimeIsUp

        with contextlib.suppress(_TimeIsUp):
            entry(
                residuals if is_squares else fit.loss,
                params,
                max_steps=10**6,
                callback=note,
                callback_every=10 if is_squares or fit.points >= _MANY_POINTS else 100,
                **options | ({"sample": sample} if redraws else {"data": examples}),
            )
        return snapshots

    return run


def _peer(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UserError(f"{name} is missing: `pip install --group benchmarks`.") from error


def _ssbroyden(fit: Fit) -> Runner:
    solver = _peer("ssbroyden_optimistix").SSBroyden(rtol=0, atol=0)
    return contestants.optimistix_runner(solver, fit.loss)


def _nlls_gram(fit: Fit) -> Runner:
    solver = _peer("nlls_gram").LevenbergMarquardt(fit.residuals)
    return contestants.stepping(solver.init, lambda _, carry, z: solver.update(*carry, z)[:2])


_BROYDEN = optax_lbfgs.bfgs(method="self_scaled_broyden")
CONTESTANTS: dict[str, Callable[[Fit], Runner]] = {
    "least_squares": functools.partial(_solve, optax_lbfgs.least_squares),
    "minimize": functools.partial(_solve, optax_lbfgs.minimize),
    "broyden": functools.partial(_solve, optax_lbfgs.minimize, optimizer=_BROYDEN),
    "optax-50": lambda fit: contestants.CONTESTANTS["optax-50"](fit.loss),
    "least_squares-fixed": functools.partial(_solve, optax_lbfgs.least_squares, redraws=False),
    "minimize-fixed": functools.partial(_solve, optax_lbfgs.minimize, redraws=False),
    "ssbroyden-optimistix": _ssbroyden,
    "nlls-gram": _nlls_gram,
}


def curves(fit: Fit, name: str, seeds: int, seconds: float) -> list[Curve]:
    """One for each seed, with the loss on fresh points."""
    fresh = fit.draw(jax.random.key(2**30), 10_000)
    measure = jax.jit(lambda params: (fit.loss(params, fresh), fit.error(params)))
    starts = [
        (fit.init(key), fit.draw(other, fit.points))
        for key, other in (jax.random.split(jax.random.key(seed)) for seed in range(seeds))
    ]
    run, began = CONTESTANTS[name](fit), time.perf_counter()
    run(*starts[0], lambda steps, _: steps > 0)
    first = time.perf_counter() - began

    def curve(params: Any, examples: Any) -> Curve:
        snapshots = run(params, examples, lambda _, spent: spent >= seconds)
        times = np.linspace(0, seconds, _SNAPSHOTS + 1)
        places = np.searchsorted([x.seconds for x in snapshots], times, side="right") - 1
        steps, spent, points = zip(*(snapshots[i] for i in np.unique(places)), strict=True)
        losses, errors = np.array(list(map(measure, points))).T.tolist()
        return Curve(list(steps), list(spent), losses, errors, first)

    return [curve(*start) for start in starts]
