"""The optimizers in the race, each able to run against the clock. They know no workload."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
import optax
import optimistix
import scipy.optimize
from jax.flatten_util import ravel_pytree

import optax_lbfgs

Loss = Callable[[Any, Any], jax.Array]

MARKS = (300, 1000, 3000)
_ADAM_STEPS, _ADAM_RATE = 500, 0.01


class Snapshot(NamedTuple):
    """Where a run stood."""

    steps: int
    seconds: float
    params: Any


# Takes parameters, examples and `is_over(steps, seconds)`. Its first call compiles.
Runner = Callable[[Any, Any, Callable[[int, float], bool]], list[Snapshot]]


def _stops() -> Iterator[int]:
    """The steps at which to take a snapshot: about 4% apart, and at each mark."""
    steps = 0
    while True:
        steps = min([steps + max(2, steps // 25), *(mark for mark in MARKS if mark > steps)])
        yield steps


def stepping(init: Callable[[Any, Any], Any], step: Callable[[Any, Any, Any], Any]) -> Runner:
    """Runs `step(index, (params, state), examples)` in compiled stretches."""

    @functools.partial(jax.jit, donate_argnums=0)
    def advance(carry: Any, examples: Any, start: int, stop: int) -> Any:
        return jax.lax.fori_loop(start, stop, lambda i, carry: step(i, carry, examples), carry)

    def run(params: Any, examples: Any, is_over: Callable[[int, float], bool]) -> list[Snapshot]:
        carry = jax.tree.map(
            lambda x: jax.numpy.array(x, x.dtype), (params, init(params, examples))
        )
        snapshots, stops = [Snapshot(0, 0.0, params)], _stops()
        while not is_over(*snapshots[-1][:2]):
            last, stop, began = snapshots[-1], next(stops), time.perf_counter()
            carry = jax.block_until_ready(advance(carry, examples, last.steps, stop))
            seconds = last.seconds + time.perf_counter() - began
            snapshots.append(Snapshot(stop, seconds, jax.tree.map(np.array, carry[0])))
        return snapshots

    return run


def search_step(tx: Any, loss: Callable[[Any], jax.Array], params: Any, state: Any) -> Any:
    """One step of `optax.lbfgs`'s documented loop."""
    value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
    updates, state = tx.update(grad, state, params, value=value, grad=grad, value_fn=loss)
    return optax.apply_updates(params, updates), state


def _line_search(tx: optax.GradientTransformation, loss: Loss) -> Runner:
    return stepping(
        lambda params, examples: tx.init(params),
        lambda _, carry, examples: search_step(tx, lambda p: loss(p, examples), *carry),
    )


def _adam_then_lbfgs(loss: Loss) -> Runner:
    adam = optax.adam(optax.cosine_decay_schedule(_ADAM_RATE, _ADAM_STEPS))

    def adam_step(_: Any, carry: Any, examples: Any) -> Any:
        updates, state = adam.update(jax.grad(loss)(carry[0], examples), carry[1])
        return optax.apply_updates(carry[0], updates), state

    first = stepping(lambda params, examples: adam.init(params), adam_step)
    second = _line_search(optax.lbfgs(memory_size=50), loss)

    def run(params: Any, examples: Any, is_over: Callable[[int, float], bool]) -> list[Snapshot]:
        head = first(params, examples, lambda k, t: k >= _ADAM_STEPS or is_over(k, t))
        done, spent, params = head[-1]
        tail = second(params, examples, lambda k, t: k > 0 and is_over(done + k, spent + t))
        return head + [Snapshot(done + k, spent + t, p) for k, t, p in tail[1:]]

    return run


def optimistix_runner(solver: Any, loss: Loss) -> Runner:
    """Any minimiser of Optimistix's kind."""
    static: list[Any] = []

    def fun(params: Any, examples: Any) -> tuple[jax.Array, None]:
        return loss(params, examples), None

    def init(params: Any, examples: Any) -> Any:
        value = jax.eval_shape(loss, params, examples)
        state = solver.init(fun, params, examples, {}, value, None, frozenset())
        arrays, rest = eqx.partition(state, eqx.is_array)
        static[:] = static or [rest]
        return arrays

    def step(_: Any, carry: Any, examples: Any) -> Any:
        state = eqx.combine(carry[1], static[0])
        params, state, _ = solver.step(fun, carry[0], examples, {}, state, frozenset())
        return params, eqx.filter(state, eqx.is_array)

    return stepping(init, step)


def _scipy(loss: Loss) -> Runner:
    @jax.jit
    def evaluate(x: jax.Array, like: Any, examples: Any) -> Any:
        unravel = ravel_pytree(like)[1]
        return jax.value_and_grad(lambda x: loss(unravel(x), examples))(x)

    def run(params: Any, examples: Any, is_over: Callable[[int, float], bool]) -> list[Snapshot]:
        (start, unravel), trail, stops = ravel_pytree(params), [], _stops()
        steps, stop, began = 0, next(stops), time.perf_counter()

        def fun(x: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = evaluate(x.astype(start.dtype), params, examples)
            return float(value), np.asarray(gradient, float)

        def note(x: np.ndarray) -> None:
            nonlocal steps, stop
            steps, seconds = steps + 1, time.perf_counter() - began
            if (over := is_over(steps, seconds)) or steps == stop:
                trail.append(Snapshot(steps, seconds, x.copy()))
                stop = next(stops)
            if over:
                raise StopIteration

        options = {"maxcor": 50, "ftol": 0, "gtol": 0, "maxiter": 10**9, "maxfun": 10**9}
        end = scipy.optimize.minimize(
            fun,
            np.asarray(start, float),
            jac=True,
            method="L-BFGS-B",
            callback=note,
            options=options,
        )
        trail.append(Snapshot(steps, time.perf_counter() - began, end.x))
        trees = [s._replace(params=unravel(s.params.astype(start.dtype))) for s in trail]
        return [Snapshot(0, 0.0, params), *trees]

    return run


BASELINES = ("optax-10", "optax-50")
CONTESTANTS: dict[str, Callable[[Loss], Runner]] = {
    "optax-10": functools.partial(_line_search, optax.lbfgs(memory_size=10)),
    "optax-50": functools.partial(_line_search, optax.lbfgs(memory_size=50)),
    "lbfgs": functools.partial(_line_search, optax_lbfgs.lbfgs()),
    "broyden": functools.partial(_line_search, optax_lbfgs.bfgs(method="self_scaled_broyden")),
    "adam-then-optax": _adam_then_lbfgs,
    "optimistix": functools.partial(optimistix_runner, optimistix.LBFGS(0, 0, history_length=50)),
    "scipy": _scipy,
}
