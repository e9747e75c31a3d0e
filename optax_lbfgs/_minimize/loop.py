"""The one loop of every solve.

Under `jit` or `vmap` it is compiled whole. Otherwise Python runs its outer level, in compiled
segments of under a second: so Ctrl-C works, and a probe is compiled only if one is needed.
"""

import contextlib
import enum
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_lbfgs._checks import MAX_COUNT
from optax_lbfgs._minimize import newton
from optax_lbfgs._minimize.objective import Objective
from optax_lbfgs._minimize.probe import Phase, Probe
from optax_lbfgs._minimize.result import Result, Status
from optax_lbfgs._minimize.solver import Candidate, Solver, SolveState
from optax_lbfgs._minimize.stopping import Limits, Stopping
from optax_lbfgs._minimize.watcher import Watcher
from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.kernel import fused
from optax_lbfgs._tree.program import compiled, is_traced

_LONGEST_HISTORY = 1_000_000
_SEGMENT_SECONDS = 0.5
_SHARED_TURNS = 20


class Problem(NamedTuple):
    """All that stays the same throughout a call."""

    objective: Objective
    solver: Solver
    limits: Limits


class Task(enum.IntEnum):
    """What the loop does next."""

    STEP = 0
    REPORT = 1
    CHECK = 2
    PROBE = 3
    END = 4


class Run(NamedTuple):
    """The loop's carry.

    Attributes:
        work: What the solver keeps of a step that is under way.
        refresh: Whether the next turn only evaluates the loss at `state.params`.
        is_between: Whether no step is under way.
        is_done: Whether the solver has stalled, or with a sampler met a tolerance.
        began: The steps before this call.
        reported: The step of the last report.
    """

    state: SolveState
    work: Any
    status: jax.Array
    task: jax.Array
    refresh: jax.Array
    is_between: jax.Array
    is_done: jax.Array
    began: jax.Array
    reported: jax.Array
    history: Any


def solve(problem: Problem, params: Tree, state: SolveState | None, watcher: Watcher) -> Result:
    """Takes up to `max_steps` steps from `params`, with what `state` has learned."""
    length = min(int(problem.limits.max_steps), _LONGEST_HISTORY) + 1
    # Outside `jit`, calls with other budgets can share their compiled segments.
    capacity = length if is_traced((problem, params, state)) else 1 << max(length.bit_length(), 12)
    run = _begin(problem, params, state, capacity)
    if is_traced((problem, run)):
        run = _run_traced(problem, run, watcher)
    else:
        with contextlib.closing(watcher):
            run = _run(problem, run, watcher)
    result = _finish(problem, run, length)
    if not is_traced(result.status) and result.status == Status.NOT_A_MEAN.value:
        raise ValueError(Status.NOT_A_MEAN.message)
    return result


def _run(problem: Problem, run: Run, watcher: Watcher) -> Run:
    def has(run: Run, task: Task) -> Any:
        return run.task == task.value if is_traced(run.task) else int(run.task) == task

    def report(run: Run) -> Run:
        watcher.report(has(run, Task.REPORT), run.began, run.state)
        return _reported(problem, run)

    def probe(run: Run) -> Run:
        probe = _repeat(functools.partial(_probe, problem, run), _first_probe(problem, run))
        return _judged(problem, run, probe)

    def show(run: Run) -> None:
        if watcher.length is not None:
            watcher.show(int(run.state.steps) - int(run.began), run.state.here.loss)

    def round_(run: Run) -> Run:
        run = _repeat(functools.partial(_steps, problem), run, show)
        if problem.limits.callback_every is not None:
            run = _when(has(run, Task.REPORT), report, run)
        # With max_steps=0 the history has one place, and no test need be compiled.
        if problem.objective.draw is None and len(run.history) > 1:
            if newton.applies(run.state.params):
                run = _when(has(run, Task.CHECK), functools.partial(_checked, problem), run)
            run = _when(has(run, Task.PROBE), probe, run)
        return run

    if is_traced(run.task):
        run = jax.lax.while_loop(lambda run: algebra.in_any_lane(~has(run, Task.END)), round_, run)
        if watcher.length is not None:
            jax.debug.callback(watcher.finish, run.state.steps - run.began, run.state.here.loss)
        return run
    while not has(run, Task.END):
        run = round_(run)
    return run


_run_traced = compiled(_run)


def _when(flag: Any, change: Callable[[Run], Run], run: Run) -> Run:
    """`algebra.when`, which also records any step that the change takes.

    Under `vmap` a branch copies all that passes through it, so the history stays outside.
    """
    if not (is_traced(flag) or flag):
        return run
    new = algebra.when(flag, change, run._replace(history=None))
    return new._replace(history=_recorded(run.history, flag & run.refresh, run.state.steps, new))


@compiled
def _recorded(history: jax.Array, is_refreshed: jax.Array, steps: jax.Array, run: Run) -> jax.Array:
    is_news = is_refreshed | (run.state.steps > steps)
    place = run.state.steps - run.began
    loss = jnp.where(is_news & (place < len(history)), run.state.here.loss, history[place])
    return jax.lax.dynamic_update_index_in_dim(history, loss, place, 0)


def _repeat(segment: Callable[..., Any], carry: Any, show: Callable[[Any], None] = id) -> Any:  # type: ignore[assignment]
    """Calls `segment(carry, turns)` until it says that it has no more to do."""
    if is_traced(carry):
        return segment(carry, np.int32(MAX_COUNT))[0]
    turns = 2
    more: Any = True
    while more:
        began = time.perf_counter()
        carry, more = jax.block_until_ready(segment(carry, np.int32(turns)))
        ratio = _SEGMENT_SECONDS / (time.perf_counter() - began)
        turns = int(np.clip(turns * min(ratio, 30), 1, MAX_COUNT))
        if not more.is_fully_addressable:  # Processes must agree, and their clocks do not.
            turns = _SHARED_TURNS
        show(carry)
    return carry


def first_state(problem: Problem, params: Tree) -> SolveState:
    """The state before the first evaluation."""
    objective, solver, limits = problem
    here = algebra.zeros(objective.evaluate.shapes)
    here, zero = here._replace(gradient=algebra.zeros(params)), jnp.zeros((), jnp.int32)
    state = SolveState(
        params=params,
        here=here,
        optimizer=solver.init(objective, params, limits),
        batch=objective.draw and objective.draw(zero, params),
        best=None,
        samples=zero + 1,
        held=zero,
        steps=zero,
        evaluations=zero,
        stopping=Stopping.none(here.loss),
    ).unevaluated()
    if objective.validate or not (solver.is_monotone or objective.draw):
        state = state._replace(best=Candidate(params, state.here.loss, here.extras))
    return algebra.strong(state)


@compiled
@fused
def _begin(problem: Problem, params: Tree, state: SolveState | None, capacity: int) -> Run:
    objective, solver, _ = problem
    params = objective.box.clip(params)
    if state is None:
        state = first_state(problem, params)
    else:
        state = _fitted(state, jax.eval_shape(lambda: first_state(problem, params)))
        goes_on = algebra.equal(params, state.params)
        if state.best is not None:
            goes_on |= algebra.equal(params, state.best.params)
        goes_on &= algebra.equal(objective.box.clip(state.params), state.params)
        best = state.best and state.best._replace(value=state.unevaluated().here.loss)
        moved = state.unevaluated()._replace(params=params, best=best)
        state = algebra.where(goes_on, state, moved)
        if objective.validate is not None and state.best is not None:
            score = objective.validate(state.best.params).astype(state.here.loss.dtype)
            is_inside = algebra.equal(objective.box.clip(state.best.params), state.best.params)
            score = jnp.where(jnp.isnan(state.best.value) | ~is_inside, jnp.nan, score)
            state = state._replace(best=state.best._replace(value=score))
    status = _code(~objective.is_mean(state.params, state.batch), Status.NOT_A_MEAN)
    status = _code(~objective.box.is_valid(), Status.BAD_BOUNDS, status)
    history, yes = jnp.full(capacity, jnp.nan, state.here.loss.dtype), jnp.asarray(True)
    work = solver.idle(objective, state)
    run = Run(state, work, status, status, yes, yes, ~yes, state.steps, state.steps, history)
    return _planned(problem, run)


def _fitted(state: SolveState, fresh: SolveState) -> SolveState:
    """A stored state, with the extras and the types of this solve's."""

    def layout(state: SolveState) -> Any:
        return jax.tree.structure(state.optimizer), state.batch is None

    if layout(state) != layout(fresh):
        raise ValueError(
            "state was made by another optimizer, or with sample in place of data. To change "
            "those, pass the last result's params and no state."
        )
    state = state._replace(here=state.here._replace(extras=algebra.zeros(fresh.here.extras)))
    if not (state.best and fresh.best) or _shapes(state.best) != _shapes(fresh.best):
        best = fresh.best and Candidate(state.params, state.here.loss * jnp.nan, state.here.extras)
        state = state._replace(best=best)
    return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), state, fresh)


def _shapes(tree: Tree) -> Tree:
    return jax.tree.map(jnp.shape, tree)


def _planned(problem: Problem, run: Run) -> Run:
    """With its next task."""
    limits, steps = problem.limits, run.state.steps
    has_budget = (steps - run.began < limits.max_steps) & _has_passes(problem, run.state)
    is_running = run.status == Status.RUNNING.value
    is_busy = is_running & (run.refresh | ~run.is_between)
    test = Task.CHECK if newton.applies(run.state.params) else Task.PROBE
    task = jnp.where(run.is_done & (problem.objective.draw is None), test.value, Task.STEP.value)
    task = jnp.where(is_running & has_budget, task, Task.END.value)
    if limits.callback_every is not None:
        is_due = (steps % limits.callback_every == 0) & (steps > run.reported)
        task = jnp.where(is_due, Task.REPORT.value, task)
    return run._replace(task=jnp.where(is_busy, Task.STEP.value, task).astype(jnp.int32))


def _has_passes(problem: Problem, state: SolveState) -> jax.Array:
    if problem.limits.max_passes is None:
        return jnp.asarray(True)
    passes = problem.solver.passes(state).astype(state.here.loss.dtype)
    return passes < algebra.setting(problem.limits.max_passes, passes)


@compiled
@fused
def _steps(problem: Problem, run: Run, turns: jax.Array) -> tuple[Run, jax.Array]:
    def is_active(run: Run) -> jax.Array:
        return run.task == Task.STEP.value

    def body(carry: tuple[Run, jax.Array]) -> tuple[Run, jax.Array]:
        return _when(is_active(carry[0]), functools.partial(_turn, problem), carry[0]), carry[1] - 1

    run, _ = jax.lax.while_loop(
        lambda carry: algebra.in_any_lane(is_active(carry[0])) & (carry[1] > 0), body, (run, turns)
    )
    return run, is_active(run)


def _turn(problem: Problem, run: Run) -> Run:
    """One call of the solver, and what follows from it."""
    (objective, solver, limits), old, refresh = problem, run.state, run.refresh
    if objective.draw is not None and solver.is_monotone:
        is_spent = (old.held >= limits.steps_per_sample) | (run.is_done & (old.held > 0))
        is_due = is_spent & run.is_between & ~refresh
        old, refresh = old.redrawn_if(is_due, objective), refresh | is_due
    turn = solver.step(objective, limits, old, run.work, refresh)
    state, here = turn.state, turn.state.here

    # The solver goes on as it was only if the loss and gradient are the very ones it stored.
    is_new = refresh & turn.is_whole & ~algebra.equal(here[:2], old.here[:2])
    renewed = state._replace(
        optimizer=solver.on_new_loss(state.optimizer),
        evaluations=state.evaluations + 1,
        stopping=Stopping.none(here.loss),
    )
    if state.best is not None and objective.validate is None:
        renewed = renewed._replace(best=Candidate(state.params, here.loss, here.extras))
    state = algebra.where(is_new, renewed, state)

    projected = objective.box.project(here.gradient, state.params)
    gradient = algebra.largest(projected, here.loss)
    leverage = algebra.largest(jax.tree.map(jnp.multiply, projected, state.params), here.loss)
    stopping = state.stopping.after(
        limits, old.here.loss, here.loss, turn.predicted, turn.failed, newton.applies(old.params)
    )
    stopping = algebra.where(turn.ended, stopping, state.stopping).at(here.loss, gradient, leverage)
    stopping = algebra.where(jnp.asarray(turn.is_whole), stopping, state.stopping)
    is_met = stopping.is_met(limits, gradient) & turn.is_whole
    status = _code(turn.diverged & turn.ended, Status.NOT_FINITE)
    if objective.draw is None:
        status = _code(is_met, Status.CONVERGED, status)
        status = _code(
            ~jnp.isfinite(here.loss + gradient) & turn.is_whole, Status.NOT_FINITE, status
        )
    ended = turn.ended.astype(jnp.int32)
    run = run._replace(
        state=state._replace(steps=state.steps + ended, held=state.held + ended, stopping=stopping),
        work=turn.work,
        status=status,
        refresh=jnp.zeros_like(refresh),
        is_between=turn.ended | refresh,
        is_done=stopping.has_stalled() | is_met,
    )
    return _planned(problem, run)


@compiled
def _reported(problem: Problem, run: Run) -> Run:
    return _planned(problem, run._replace(reported=run.state.steps))


@compiled
def _first_probe(problem: Problem, run: Run) -> Probe:
    state = run.state
    return Probe.at(state.params, state.here.loss, problem.limits.seed + state.steps)


@compiled
@fused
def _probe(problem: Problem, run: Run, probe: Probe, turns: jax.Array) -> tuple[Probe, jax.Array]:
    def is_active(probe: Probe) -> jax.Array:
        spent = run.state._replace(evaluations=run.state.evaluations + probe.evaluations)
        return (run.task == Task.PROBE.value) & probe.is_running() & _has_passes(problem, spent)

    probe, _ = jax.lax.while_loop(
        lambda carry: is_active(carry[0]) & (carry[1] > 0),
        lambda carry: (carry[0].advance(problem.objective), carry[1] - 1),
        (probe, turns),
    )
    return probe, is_active(probe)


@compiled
def _checked(problem: Problem, run: Run) -> Run:
    """Acts on the test by Newton's method, or leaves it to the probe."""
    found = newton.check(problem.objective, run.state.params, problem.limits.seed)
    if found is None:
        return run._replace(task=jnp.full_like(run.task, Task.PROBE.value))
    state = run.state._replace(evaluations=run.state.evaluations + found.evaluations)
    moves = found.is_lower & problem.solver.is_monotone
    is_minimum = jnp.where(moves, found.ends_at_minimum, found.is_minimum)
    run = run._replace(state=state, status=_success(is_minimum, found.is_flat))
    moved = _moved(problem, run, found.params)
    last = run._replace(
        state=state._replace(params=found.params, here=found.here, steps=moved.state.steps)
    )
    new = _planned(problem, algebra.where(moves, algebra.where(is_minimum, last, moved), run))
    return new._replace(task=jnp.where(moves | is_minimum, new.task, Task.PROBE.value))


@compiled
@fused
def _judged(problem: Problem, run: Run, probe: Probe) -> Run:
    """Acts on the probe's verdict. It has none if the budget ran out first."""
    state = run.state._replace(evaluations=run.state.evaluations + probe.evaluations)
    gradient = problem.objective.box.project(probe.origin.gradient.split(), state.params)
    is_minimum = probe.phase == Phase.MINIMUM.value
    status = _success(is_minimum, algebra.largest(gradient, state.here.loss) == 0)
    run = run._replace(state=state, status=status)
    if problem.solver.is_monotone:
        moved = _moved(problem, run, probe.lower_point())
        run = algebra.where(probe.phase == Phase.LOWER.value, moved, run)
        status = _code(probe.phase == Phase.UNPROVEN.value, Status.SEARCH_FAILED, status)
        return _planned(problem, run._replace(status=status))
    # The next test waits for as many steps again.
    patient = state._replace(stopping=state.stopping._replace(stalls=-1 - state.steps))
    new = run._replace(state=patient, is_done=jnp.zeros_like(run.is_done))
    return _planned(problem, algebra.where(is_minimum | probe.is_running(), run, new))


def _moved(problem: Problem, run: Run, params: Tree) -> Run:
    """After a step to a lower point that a test has found, from which the solver starts again."""
    state = run.state.unevaluated()._replace(
        params=params,
        optimizer=problem.solver.restarted(run.state.optimizer),
        steps=run.state.steps + 1,
        stopping=Stopping.none(run.state.here.loss),
    )
    return run._replace(state=state, refresh=jnp.ones_like(run.refresh))


def _success(is_minimum: jax.Array, is_flat: jax.Array) -> jax.Array:
    return _code(is_minimum & is_flat, Status.CONVERGED, _code(is_minimum, Status.ROUNDING_FLOOR))


@compiled
@fused
def _finish(problem: Problem, run: Run, length: int) -> Result:
    (objective, solver, _), state = problem, run.state
    params, value, aux = state.candidate(objective)
    status = _code(run.status == Status.RUNNING.value, Status.MAX_STEPS, run.status)
    status = _code(~objective.is_mean(state.params, state.batch), Status.NOT_A_MEAN, status)
    active = objective.box.active(params) if objective.box else None
    passes, history = solver.passes(state), run.history[:length]
    return Result(params, value, aux, status, state.steps, passes, history, state, active)


def _code(flag: jax.Array, status: Status, otherwise: Any = Status.RUNNING.value) -> jax.Array:
    """`status` if `flag` is set."""
    return jnp.where(flag, status.value, otherwise).astype(jnp.int32)
