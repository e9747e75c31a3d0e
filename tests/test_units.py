"""The mini-batch optimizers' default settings, on problems in raw units."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_lbfgs


def final_loss(factory, loss, params, rates, steps=1500):
    """The best over the rates. `loss(params, key)` draws its own batch."""

    @jax.jit
    def run(rate):
        tx = factory(lambda count: rate * optax.cosine_decay_schedule(1.0, steps)(count))

        def step(carry, key):
            value_fn = functools.partial(loss, key=key)
            grads = jax.grad(value_fn)(carry[0])
            updates, state = optax.with_extra_args_support(tx).update(
                grads, carry[1], carry[0], value_fn=value_fn
            )
            return (optax.apply_updates(carry[0], updates), state), None

        keys = jax.random.split(jax.random.key(0), steps + 50)
        end = jax.lax.scan(step, (params, tx.init(params)), keys[50:])[0][0]
        return jax.vmap(loss, (None, 0))(end, keys[:50]).mean()

    return np.nanmin([run(rate) for rate in rates])


def regression(inputs, outputs):
    """Each output is scored in its own unit, so that none hides another."""

    def loss(w, key):
        draw = jax.random.normal(key, (32, len(inputs) + len(outputs)))
        x, noise = jnp.split(draw, [len(inputs)], 1)
        return jnp.mean(((x * inputs @ (w.reshape(len(inputs), -1) - 1)) * outputs + noise) ** 2)

    return loss


def rare_words(p, key):
    first, second = jax.random.split(key)
    words = (300 ** jax.random.uniform(first, (32,))).astype(int)
    meanings = jnp.sin(jnp.arange(1200.0)).reshape(300, 4)
    noise = 0.1 * jax.random.normal(second, (32, 4))
    return jnp.mean(((p["embedding"] - meanings)[words] + noise) ** 2)


UNITS = np.logspace(0, 3.5, 6)
PROBLEMS = {
    "inputs": (regression(UNITS, np.ones(3)), np.zeros((6, 3))),
    "outputs": (regression(np.ones(3), UNITS), np.zeros((3, 6))),
    "vector": (regression(UNITS, np.ones(1)), np.zeros(6)),
    "rare words": (rare_words, {"embedding": np.zeros((300, 4))}),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_whitening_keeps_up_with_tuned_adam(name):
    ours, adam = (
        final_loss(factory, *PROBLEMS[name], (0.003, 0.01, 0.03, 0.1))
        for factory in (optax_lbfgs.whitened_lbfgs, optax.adam)
    )
    assert ours < 1.2 * adam


@pytest.mark.parametrize(
    ("factory", "rate"),
    [
        (functools.partial(optax_lbfgs.stochastic_lbfgs, update_frequency=50), 0.3),
        (optax_lbfgs.online_lbfgs, 0.1),
    ],
    ids=["stochastic", "online"],
)
def test_a_loss_that_is_merely_small_ends_as_low(factory, rate):
    loss = regression(np.logspace(1, 0, 8), np.ones(1))
    plain, small = (
        final_loss(factory, lambda w, key, c=c: c * loss(w, key), np.zeros(8), [rate]) / c
        for c in (1e-2, 1e-6)
    )
    assert small < 1.2 * plain < 1.3


@pytest.mark.parametrize(("threshold", "accepted"), [(None, 1), (0.01, 0)])
def test_an_explicit_threshold_is_absolute(threshold, accepted):
    tx = optax_lbfgs.cautious_lbfgs(1.0, cautious_threshold=threshold)
    state = tx.init(jnp.ones(2))
    for x in (jnp.ones(2), jnp.zeros(2)):
        _, state = tx.update(1e-3 * x, state, x)
    assert optax_lbfgs.diagnostics(state).pairs_accepted == accepted
