"""Success is reported at a minimum and nowhere else, with default settings and in any units."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_lbfgs
from optax_lbfgs import Status, minimize

PLANTS = 48
# Each is zero at z = 0, and has no other minimum.
SHAPES = (
    lambda z: jnp.sum(z**2),
    lambda z: jnp.sum(jnp.cosh(z) - 1),
    lambda z: jnp.sum(jnp.log1p(z**2)),
    lambda z: jnp.sum((z[1:] - z[:-1] ** 2) ** 2) + z[0] ** 2 if len(z) < 5 else jnp.sum(z**4),
)
METHODS = {
    "lbfgs": optax_lbfgs.lbfgs,
    "bfgs": optax_lbfgs.bfgs,
    "nonlinear_cg": optax_lbfgs.nonlinear_cg,
    "adam": lambda: optax.adam(0.1),
    "progressive_sgd": lambda: optax_lbfgs.progressive_sgd(0.1),
    "progressive_lbfgs": optax_lbfgs.progressive_lbfgs,
    "newton_cg": optax_lbfgs.newton_cg,
    "svrg_lbfgs": lambda: optax_lbfgs.svrg_lbfgs(0.1),
}


def plant(size, seed):
    """Minima in random units, under a random scale and offset, with starts near and far."""
    random = np.random.default_rng(seed)
    turns = np.linalg.qr(random.normal(size=(PLANTS, size, size)))[0]
    centre = random.normal(size=(PLANTS, size)) * random.choice([0, 1, 1, 10], (PLANTS, 1))
    start = centre + random.normal(size=centre.shape) * random.choice([0.1, 1, 5], (PLANTS, 1))
    return start, {
        "shape": np.arange(PLANTS) % len(SHAPES),
        "mix": 10 ** random.uniform(-1, 0, (PLANTS, size, 1)) * turns,
        "centre": centre,
        "units": 10 ** random.uniform(-4, 4, centre.shape),
        "scale": 10 ** random.uniform(-6, 6, PLANTS),
        "offset": random.choice([0, 0, 1, -1, 100], PLANTS),
    }


def excess(x, p):
    return jax.lax.switch(p["shape"], SHAPES, p["mix"] @ (x.ravel() / p["units"] - p["centre"]))


@pytest.mark.thorough("nonlinear_cg", "progressive_sgd", "newton_cg")
@pytest.mark.parametrize(
    ("method", "shape", "x64_mode"),
    [
        *itertools.product(["lbfgs"], [(3,), (20,), (2, 3)], [False, True]),
        *((name, (3,), i % 2 == 0) for i, name in enumerate(list(METHODS)[1:])),
    ],
    ids=str,
)
def test_planted_minima(method, shape, x64_mode):
    def solve(start, p):
        def loss(x, weights):
            return weights.mean() * p["scale"] * (excess(x, p) + p["offset"])

        start = (start * p["units"]).reshape(shape)
        result = minimize(loss, start, data=jnp.ones(4), optimizer=METHODS[method](), max_steps=600)
        return result.params, result.success

    starts, plants = plant(int(np.prod(shape)), seed=x64_mode)
    with jax.enable_x64(x64_mode):
        params, success = jax.device_get(jax.jit(jax.vmap(solve))(starts, plants))
    with jax.enable_x64(True):
        left = np.asarray(jax.vmap(excess)(params.astype(float), plants))
    is_right = left <= (1e-10 if x64_mode else 2e-5) * (1 + abs(plants["offset"]))
    assert not (success & ~is_right).any(), left[success & ~is_right]
    if method in ("lbfgs", "bfgs", "progressive_lbfgs"):
        assert success.mean() >= 0.9


def test_a_valley_that_rounding_hides_is_no_success():
    random = np.random.default_rng(0)
    starts = random.normal(size=(200, 2)) * 10 ** random.uniform(1, 7, (200, 1))
    result = jax.vmap(
        lambda x: minimize(
            lambda x: 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2, x, max_steps=999
        )
    )(starts)
    assert result.value[result.success].max() < 1e-6
    assert result.success[abs(starts).max(1) < 1e3].all()


YEARS, TIMES = jnp.arange(1990.0, 2025.0), jnp.linspace(0, 10, 40)


@pytest.mark.parametrize(
    ("fun", "start", "answer"),
    [
        (lambda p: jnp.mean((p[0] * YEARS + p[1] - YEARS / 4 + 400) ** 2), [0, 0], [0.25, -400]),
        (
            lambda p: jnp.sum((p[0] * jnp.exp(p[1] * TIMES) - 3 * jnp.exp(TIMES / 5)) ** 2),
            [1, 2],
            [3, 0.2],
        ),
        (lambda x: x[0] ** 2 + (x[1] ** 2 / 1e8 - 1) ** 2, [2, 0], [0, 1e4]),
        (lambda x: (x[0] * x[1] - 4) ** 2 + (x[0] - x[1]) ** 2, [0, 0], [2, 2]),
        (
            lambda x: jnp.sum((x[:20] * x[20:] - 1) ** 2 + (x[:20] - x[20:]) ** 2),
            [0] * 40,
            [1] * 40,
        ),
        (lambda x: jnp.sum(x**4), [1, -3], [0, 0]),
    ],
    ids=["years", "growth", "saddle in its own unit", "product", "many products", "flat zero"],
)
def test_hard_starts_are_solved_and_a_restart_succeeds(fun, start, answer):
    result = minimize(fun, jnp.array(start, float), max_steps=500)
    np.testing.assert_allclose(abs(result.params), np.abs(answer), rtol=1e-2, atol=1e-3)
    again = minimize(fun, result.params, max_steps=500)
    assert (result.success, again.success) == (True, True)
    assert again.value <= result.value
    assert result.message.startswith("Converged")


def test_leaving_a_saddle_moves_no_unused_leaf():
    start = {"pair": jnp.zeros(2), "unused": jnp.ones(3)}
    result = minimize(lambda p: (p["pair"].prod() - 1) ** 2, start, max_steps=99)
    assert (result.success, result.value < 1e-9) == (True, True)
    np.testing.assert_array_equal(result.params["unused"], 1)


def noise(x):
    random = np.random.default_rng(0)
    shape = jax.ShapeDtypeStruct((), x.dtype)
    return jax.pure_callback(
        lambda _: np.float32(random.normal()),
        shape,
        jax.lax.stop_gradient(x),
        vmap_method="sequential",
    )


FAULTS = {
    "no lower bound": lambda x: -jnp.sum(jnp.log(x)),
    "inflection": lambda x: jnp.sum(x**3),
    "a missing term": lambda x: jnp.sum((x - 1) ** 2 + jax.lax.stop_gradient(x**2)),
    "a missing variable": lambda x: jnp.sum((x[1:] - 1) ** 2) + jax.lax.stop_gradient(x[0] ** 2),
    "no gradient": lambda x: jnp.sum(jnp.round(x) ** 2),
    "random": lambda x: jnp.sum((x - 1) ** 2) + 0.01 * noise(x),
    "an edge": lambda x: jnp.sum(jnp.where(x > 1, x, jnp.nan)),
    "a plateau": lambda x: 1 - jnp.exp(-jnp.sum((x - 100) ** 2)),
}


@pytest.mark.parametrize("size", [2, 20])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_loss_is_no_success(fault, size):
    result = minimize(FAULTS[fault], jnp.linspace(2, 3, size), max_steps=300)
    assert result.status in (Status.SEARCH_FAILED, Status.MAX_STEPS)


def test_a_kink_is_a_success_only_at_a_minimum():
    def loss(x, slope):
        return slope * jnp.abs(x[0] - x[1]) + (x[0] + x[1] - 1) ** 2

    starts = np.random.default_rng(0).normal(size=(30, 2)) * 5
    result = jax.vmap(lambda x, c: minimize(loss, x, data=c, max_steps=300))(
        starts, np.logspace(0, 3, 30)
    )
    assert (~result.success | (result.value < 1e-3)).all()
    assert all(isinstance(message, str) for message in result.message)
