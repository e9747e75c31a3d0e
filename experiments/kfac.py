"""K-FAC (Martens and Grosse) from kfac-jax, as a transformation."""

import types
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import optax

from experiments.errors import MissingExtra
from experiments.workloads import Problem

# kfac-jax 0.0.8 looks for these in `jax.core`, which has lost them in jax 0.11.
_MOVED = ("DebugInfo", "DropVar", "Effects", "gensym", "new_jaxpr_eqn", "no_effects")


def _evaluate(eqn: Any, in_values: list[Any]) -> list[Any]:
    """Stands in for kfac-jax 0.0.8's own, which expects `get_bind_params` as before jax 0.10."""
    primitive = eqn.primitive
    outputs = primitive.bind(*in_values, **primitive.get_bind_params(eqn.params))
    return outputs if primitive.multiple_results else [outputs]


def _mended_package() -> Any:
    """kfac-jax 0.0.8, made to run on jax 0.10 and 0.11."""
    core = jax.extend.core
    for name in _MOVED:
        setattr(jax.core, name, getattr(core, name))
    try:
        import kfac_jax
        from kfac_jax._src import tag_graph_matcher, tracer
        from kfac_jax._src.utils import parallel
    except ImportError as error:
        raise MissingExtra("kfac needs `pip install --group kfac`.") from error

    def closed(jaxpr: Any, consts: Any) -> Any:
        """In jax 0.11 every jaxpr is closed, and the constructor has other keywords."""
        return core.ClosedJaxpr(jaxpr, consts)

    matcher, in_tracer = vars(tag_graph_matcher), vars(tracer)
    matcher["eval_jaxpr_eqn"] = _evaluate
    if core.ClosedJaxpr is core.Jaxpr:
        matcher.update(ClosedJaxpr=closed, to_closed_jaxpr=lambda jaxpr: jaxpr)
        names = vars(core) | {"ClosedJaxpr": closed}
        in_tracer["jex"] = types.SimpleNamespace(core=types.SimpleNamespace(**names))
        parallel.in_pmap = lambda axis_name: False  # No run here is under `pmap`.
    return kfac_jax


def kfac(
    learning_rate: optax.Schedule,
    *,
    problem: Problem,
    batch_size: int,
    momentum: float = 0.9,
    damping: float = 1e-2,
    norm_constraint: float = 1e-3,
    update_frequency: int = 20,
) -> optax.GradientTransformationExtraArgs:
    """Its `update` takes `model_inputs`, the arguments of `problem.predict` behind `params`.

    It samples the Fisher matrix of the workload's loss, and inverts it every `update_frequency`
    steps. A step's squared length in that metric is cut to `norm_constraint`.
    """
    kfac_jax = _mended_package()

    def loss(params: Any, inputs: Any) -> jax.Array:
        outputs, targets, _ = problem.predict(params, *inputs)
        if jnp.issubdtype(targets.dtype, jnp.integer):
            # The loss is a mean over the labels of an example.
            weight = len(targets) / targets.size
            kfac_jax.register_softmax_cross_entropy_loss(outputs, targets, weight=weight)
        else:
            kfac_jax.register_squared_error_loss(outputs, targets)
        return problem.losses(outputs, targets).mean()

    def examples_in(inputs: Any) -> int:
        return len(inputs[1][0])

    curvature = kfac_jax.OptaxPreconditioner(
        loss,
        damping=damping,
        inverse_update_period=update_frequency,
        batch_size_extractor=examples_in,
        distributed_inverses=False,
        distributed_precon_apply=False,
    )
    trace = optax.trace(momentum)

    def init(params: Any) -> Any:
        key = jax.random.key(0)
        batch = tuple(jnp.asarray(x[:batch_size]) for x in problem.data.training)
        inputs = problem.init(key)[1], batch, key
        return curvature.init((params, inputs), key), trace.init(params)

    def update(grads: Any, state: Any, params: Any, *, model_inputs: Any, **_: Any) -> Any:
        estimate = curvature.maybe_update(state[0], (params, model_inputs), model_inputs[2])
        direction, rate = curvature.apply(grads, estimate), learning_rate(estimate.count)
        length = rate**2 * optax.tree.vdot(direction, grads)
        cut = jnp.minimum(1, jnp.sqrt(norm_constraint / jnp.maximum(length, 1e-30)))
        updates, traced = trace.update(optax.tree.scale(-rate * cut, direction), state[1])
        return updates, (curvature.increment_count(estimate), traced)

    return optax.GradientTransformationExtraArgs(init, update)
