"""Small programs as one kernel on a CPU.

XLA compiles and launches a kernel for every few operations, which on short vectors costs several
times the arithmetic. It emits its own smallest loops whole, by marking a call. This asks the same
for more, but only where that emitter is known to cope: it has no scatter, no library call and no
collective.
"""

import contextvars
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from optax_lbfgs._tree.program import Function, Program

_LARGEST = 2**13  # Entries. Longer vectors repay a launch.
_LONGEST_SUM = 2**11  # From twice this, XLA hands a sum to a library.
_CALLS = """cond custom_jvp_call custom_vjp_call custom_vmap_call dynamic_slice dynamic_update_slice
    jit optimization_barrier scan while"""
_SUMS = "argmax argmin reduce reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum"
_PLAIN = """abs acos add add_any and asin atan atan2 bitcast_convert_type broadcast_in_dim ceil
    clamp concatenate convert_element_type copy cos cosh div eq erf erfc exp expm1 floor gather ge
    gt integer_pow iota is_finite le le_to log log1p logistic lt lt_to max min mul ne neg not or
    pad pow random_bits random_fold_in random_seed random_split random_unwrap random_wrap rem
    reshape rev round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin
    sinh slice split sqrt square squeeze stack stop_gradient sub tan tanh transpose unstack xor"""
_LIMITS = (
    dict.fromkeys(_CALLS.split(), math.inf)
    | dict.fromkeys(_SUMS.split(), _LONGEST_SUM)
    | dict.fromkeys([*_PLAIN.split(), "dot_general"], _LARGEST)
)
_NUMBERS = ("bool", "int", "uint", "float32", "float64")
_IS_INSIDE = contextvars.ContextVar("is_inside_a_kernel", default=False)


def is_available() -> bool:
    """With several devices, a trace need not show that a program will be split over them."""
    is_tested = jax.__version_info__ < (0, 13)
    return is_tested and jax.default_backend() == "cpu" and jax.device_count() == 1


def fused(function: Function) -> Function:
    """`function`, which returns arrays, as one kernel if it is small enough.

    Under `vmap` or a derivative it is no longer the program that was checked, and runs as usual.
    """

    @functools.wraps(function)
    def wrapped(*arguments: Any) -> Any:
        if not is_available() or jax.config.values["jax_disable_jit"] or _IS_INSIDE.get():
            return function(*arguments)
        programs = filter(_is_program, jax.tree.leaves(arguments, _is_program))
        if not all(_fits(program.code.jaxpr) for program in programs):
            return function(*arguments)
        token = _IS_INSIDE.set(True)
        try:
            closed, shapes = jax.make_jaxpr(lambda: function(*arguments), return_shape=True)()
        finally:
            _IS_INSIDE.reset(token)
        arrays = [x for x in closed.consts if x.size]
        if not (_fits(closed.jaxpr) and all(x.dtype.name.startswith(_NUMBERS) for x in arrays)):
            return function(*arguments)  # Its own parts may still fit.

        def run(*arrays: jax.Array) -> list[jax.Array]:
            given = iter(arrays)
            captured = [
                next(given) if x.size else jnp.zeros(x.shape, x.dtype) for x in closed.consts
            ]
            return jax.core.eval_jaxpr(closed.jaxpr, captured)

        outputs = _one_kernel(run)(*arrays)
        return jax.tree.unflatten(jax.tree.structure(shapes), map(jnp.asarray, outputs))

    return wrapped  # type: ignore[return-value]


def _one_kernel(run: Callable[..., Any]) -> Callable[..., Any]:
    from jax.experimental.scheduling_groups import xla_metadata_call  # It may move after 0.12.

    usual = jax.jit(run)

    @xla_metadata_call(xla_cpu_small_call="true", inlineable="false")
    def marked(*arrays: jax.Array) -> Any:
        return usual(*arrays), sum(x.ravel()[0].astype("float32") for x in arrays)

    @jax.custom_batching.custom_vmap
    def kernel(*arrays: jax.Array) -> Any:
        # The emitter aborts on a parameter that nothing uses. So all go into one more result, and
        # barriers keep XLA from dropping that or putting a constant in a parameter's place.
        barrier = jax.lax.optimization_barrier
        return barrier(marked(*barrier(arrays)))[0]

    @kernel.def_vmap
    def _(size: int, batched: list[bool], *arrays: jax.Array) -> tuple[Any, Any]:
        outputs = jax.vmap(usual, [0 if flag else None for flag in batched])(*arrays)
        return outputs, [True] * len(outputs)

    safe = jax.custom_jvp(lambda *arrays: kernel(*arrays))
    safe.defjvp(lambda arrays, tangents: jax.jvp(usual, arrays, tangents))
    return safe


def _is_program(node: Any) -> bool:
    return isinstance(node, Program)


def _fits(jaxpr: Any) -> bool:
    return all(map(_can_emit, jaxpr.eqns))


def _can_emit(equation: Any) -> bool:
    name, types = equation.primitive.name, [x.aval for x in (*equation.invars, *equation.outvars)]

    def suits(x: Any) -> bool:
        is_plain = x.dtype.name.startswith((*_NUMBERS, "key")) and x.sharding.mesh.empty
        return is_plain and x.size <= _LIMITS[name]

    if name not in _LIMITS or not all(map(suits, types)):
        return False
    if name == "dot_general":  # Only a vector times a vector or a matrix, which are sums.
        vector, other = sorted(types[:2], key=lambda x: x.ndim)
        return vector.ndim == 1 and other.ndim <= 2 and vector.size <= _LONGEST_SUM
    return all(map(_fits, core.jaxprs_in_params(equation.params)))
