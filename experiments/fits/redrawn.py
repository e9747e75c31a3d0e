"""`minimize` on held batches against SOAP and Adam on a new batch at every step."""

import functools
import time
from collections.abc import Callable
from statistics import fmean, geometric_mean
from typing import Any, NamedTuple

import jax
import optax

import optax_lbfgs
from experiments import tuning
from experiments.fits.workloads import Fit
from experiments.optimizers import cosine_schedule

PEERS = {"soap": optax_lbfgs.soap, "adam": optax.adam}
_POINTS, _FRESH_POINTS = 2000, 50_000


class Entry(NamedTuple):
    """An optimizer's best settings, with its loss on fresh points and its time, over the seeds."""

    points: int
    rate: float | None
    steps: int
    loss: float
    seconds: float


def race(fit: Fit, steps: int, seeds: int) -> dict[str, Entry]:
    """Each peer gets the time of `steps` of ours, and the better of two batch sizes."""
    fresh, score = fit.draw(jax.random.key(2**30), _FRESH_POINTS), jax.jit(fit.loss)

    def outcome(solve: Callable[..., Any], seed: int, *settings: Any) -> tuple[float, float]:
        start, key = jax.random.split(jax.random.key(seed))
        params = jax.block_until_ready(fit.init(start))
        began = time.perf_counter()
        params = jax.block_until_ready(solve(params, key, *settings))
        seconds = time.perf_counter() - began
        return float(score(params, fresh)), seconds

    def over_seeds(solve: Callable[..., Any], *settings: Any) -> tuple[float, float]:
        losses, seconds = zip(*(outcome(solve, s, *settings) for s in range(seeds)), strict=True)
        return geometric_mean(losses), fmean(seconds)

    def batch(key: jax.Array, points: int, index: jax.Array) -> Any:
        return fit.draw(jax.random.fold_in(key, index), points)

    def ours(params: Any, key: jax.Array) -> Any:
        sample = functools.partial(batch, key, _POINTS)
        return optax_lbfgs.minimize(fit.loss, params, sample=sample, max_steps=steps).params

    key = jax.random.key(0)
    own = Entry(
        _POINTS, None, steps, *over_seeds(jax.jit(ours).lower(fit.init(key), key).compile())
    )

    def tuned(factory: Callable[..., Any], points: int) -> Entry:
        @jax.jit
        def solve(params: Any, key: jax.Array, rate: float, count: int) -> Any:
            tx = factory(cosine_schedule(rate, count, warm_up=0.02))

            def step(index: jax.Array, carry: Any) -> Any:
                grads = jax.grad(fit.loss)(carry[0], batch(key, points, index))
                updates, state = tx.update(grads, carry[1], carry[0])
                return optax.apply_updates(carry[0], updates), state

            return jax.lax.fori_loop(0, count, step, (params, tx.init(params)))[0]

        *_, (_, seconds) = (outcome(solve, 0, 0.01, steps // 2) for _ in range(2))
        count = round(steps // 2 * own.seconds / seconds)
        rate = tuning.rate_at(tuning.tune(lambda rate: outcome(solve, 0, rate, count)[0], 0.02))
        return Entry(points, rate, count, *over_seeds(solve, rate, count))

    return {"lbfgs": own} | {
        name: min((tuned(factory, n) for n in (_POINTS // 4, _POINTS)), key=lambda e: e.loss)
        for name, factory in PEERS.items()
    }
