"""Derivatives of a minimum, by the implicit function theorem. No loop is differentiated.

At a minimum the gradient g of the free variables is zero, whatever the loss captures. So they
move by -H^-1 dg, with H their Hessian, and a held variable follows its bound.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from optax_lbfgs._minimize.objective import Objective
from optax_lbfgs._minimize.result import Result
from optax_lbfgs._minimize.solver import Solver, SolveState
from optax_lbfgs._tree import algebra, flat
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.program import compiled, partition

_MOST_DENSE = 200
_MOST_PRODUCTS = 50_000
_SCALING_ROUNDS = 6

Linear = Callable[[jax.Array], jax.Array]


def differentiable(
    objective: Objective, solver: Solver, result: Result, approximate: bool
) -> Result:
    """`result`, with the derivatives of its `params`, `value` and `aux` in `objective`."""
    is_valid = result.success | approximate
    arrays, static = partition((solver, result.state))
    found = result.params, result.value, result.aux, result.history
    params, value, aux, history = _minimum(static, objective, found, is_valid, arrays)
    return result._replace(params=params, value=value, aux=aux, history=history)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _minimum(
    static: Any, objective: Objective, found: Tree, is_valid: jax.Array, arrays: Any
) -> Tree:
    return found


@functools.partial(_minimum.defjvp, symbolic_zeros=True)
def _(static: Any, primals: tuple, tangents: tuple) -> tuple[Tree, Tree]:
    # Calling itself gives the higher derivatives.
    objective, _, is_valid, arrays = primals
    found = _minimum(static, *primals)
    changes = jax.tree.map(
        lambda x: None if isinstance(x, SymbolicZero) else x, jax.tree.leaves(tangents[0])
    )
    solver, state = static.join(arrays)
    return found, _tangents(objective, changes, solver, state, found, is_valid)


@compiled
def _tangents(
    objective: Objective,
    changes: list[Any],
    solver: Solver,
    state: SolveState,
    found: Tree,
    is_valid: jax.Array,
) -> Tree:
    params, *_, history = found
    leaves, structure = jax.tree.flatten(objective)
    # A leaf with no tangent stays out, since the loss may have no finite derivative in it.
    moving = [
        leaf if change is not None else None for leaf, change in zip(leaves, changes, strict=True)
    ]
    gradient = jax.lax.stop_gradient(objective.on(state.batch)(params).gradient)
    held = objective.box.held(gradient, params)

    def evaluate(moving: list[Any], x: Tree) -> tuple[Tree, Any]:
        """The point, with its held variables on their bounds, and the evaluation there."""
        own = jax.tree.unflatten(
            structure, [a if b is None else b for a, b in zip(leaves, moving, strict=True)]
        )
        x = own.box.map(
            lambda x, h, g, low, high: jnp.where(h, jnp.where(g > 0, low, high), x),
            x,
            held,
            gradient,
        )
        here = own.on(state.batch)(x)
        return x, here._replace(
            gradient=jax.tree.map(lambda h, g: jnp.where(h, 0, g), held, here.gradient)
        )

    def free_gradient(vector: jax.Array) -> jax.Array:
        x = algebra.cast_like(flat.unravel(vector, params), params)
        anchored = jax.tree.map(lambda h, v: jnp.where(h, v, 0), held, x)  # An identity block.
        return flat.ravel(jax.tree.map(jnp.add, evaluate(moving, x)[1].gradient, anchored))

    multiply, has_learned = solver.inverse_hessian(state.optimizer) or (lambda tree: tree, False)

    def precondition(vector: jax.Array) -> jax.Array:
        tree = flat.unravel(vector, params)
        product = multiply(jax.tree.map(lambda h, v: jnp.where(h, 0, v), held, tree))
        return flat.ravel(jax.tree.map(jnp.where, held, tree, product))

    # The value needs no solve, since it is stationary in the free variables.
    _, (_, direct) = jax.jvp(lambda moving: evaluate(moving, params), (moving,), (changes,))
    hessian = jax.linearize(free_gradient, flat.ravel(params))[1]
    solve = functools.partial(_solve, precondition, has_learned, algebra.epsilon(params))
    shift = jax.lax.custom_linear_solve(
        hessian, -flat.ravel(direct.gradient), solve, symmetric=True
    )
    shift = algebra.cast_like(flat.unravel(shift, params), params)
    _, (moved, total) = jax.jvp(evaluate, (moving, params), (changes, shift))

    # A product, since `where` would transpose to zero.
    def spoiled(flag: Any, tangent: jax.Array) -> jax.Array:
        if tangent.dtype == jax.dtypes.float0:
            return tangent
        return tangent * jnp.where(flag, 1, jnp.nan).astype(tangent.dtype)

    tangents = jax.tree.map(
        functools.partial(spoiled, is_valid), (moved, direct.loss, total.extras)
    )
    if objective.validate is not None:
        tangents = tangents[0], spoiled(False, direct.loss), tangents[2]
    return *tangents, spoiled(False, jnp.broadcast_to(direct.loss, history.shape))


def _solve(
    precondition: Linear, has_learned: Any, eps: float, hessian: Linear, vector: jax.Array
) -> jax.Array:
    """H^-1 v, or NaN if that cannot be had accurately."""
    if len(vector) <= _MOST_DENSE:
        matrix = jax.lax.map(hessian, jnp.eye(len(vector), dtype=vector.dtype), batch_size=16)
        units = jax.lax.rsqrt(jnp.diagonal(matrix))
        values, basis = jnp.linalg.eigh(units[:, None] * matrix * units[None])
        solution = units * algebra.matmul(basis, algebra.matmul(units * vector, basis) / values)
        return jnp.where(values[0] > 20 * eps * values[-1], solution, jnp.nan)

    # The residual is measured in units in which every row of H has the same size.
    units = _equilibrate(hessian, vector)

    def scaled(v: jax.Array) -> jax.Array:
        return units * hessian(units * v)

    size = jnp.maximum(jnp.abs(units * vector).max(), jnp.finfo(vector.dtype).tiny)
    target, most = units * vector / size, min(20 * len(vector), _MOST_PRODUCTS)

    def attempt(carry: tuple[jax.Array, jax.Array, jax.Array]) -> tuple:
        """The solver's own matrix goes first, but it can be far worse than these units alone."""
        is_own = carry[1]

        def inverse(v: jax.Array) -> jax.Array:
            return jnp.where(is_own, precondition(v / units) / units, v)

        x = jax.scipy.sparse.linalg.cg(scaled, target, tol=eps**0.6, maxiter=most, M=inverse)[0]
        is_accurate = jnp.linalg.norm(scaled(x) - target) <= eps**0.4 * jnp.linalg.norm(target)
        return jnp.where(is_accurate, x, jnp.nan), jnp.zeros_like(is_own), is_own & ~is_accurate

    first = target, jnp.asarray(has_learned), jnp.asarray(True)
    return size * units * jax.lax.while_loop(lambda carry: carry[2], attempt, first)[0]


def _equilibrate(hessian: Linear, like: jax.Array) -> jax.Array:
    """Units u for which the rows of diag(u) H diag(u) have about equal norms (Ruiz's iteration)."""

    def improve(units: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
        signs = jax.random.rademacher(key, (2, len(like)), like.dtype)
        norms = jnp.hypot(*jax.lax.map(lambda v: units * hessian(units * v), signs))
        return jnp.where(norms > 0, units * jax.lax.rsqrt(norms), units), None

    keys = jax.random.split(jax.random.key(0), _SCALING_ROUNDS)
    return jax.lax.scan(improve, jnp.ones(like.shape, like.dtype), keys)[0]
