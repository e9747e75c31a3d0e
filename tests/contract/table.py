"""The table of optimizers that every test in this folder runs on, and a problem for them."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

import optax_lbfgs
from optax_lbfgs._methods.preconditioned import PreconditionerState
from tests.support import random_tree


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """A factory, and settings under which it fills and wraps its history within `STEPS`.

    Attributes:
        buffer: A field of its state that is sharded like the parameters, if it has one.
        gathers: Whether it has Kronecker factors, which need each leaf whole.
        secant: Whether it stores its pairs as measured, and rejects those that bend down.
        variant: What tells its name from that of another entry with the same factory.
    """

    factory: Callable
    settings: dict
    needs_loss: bool = False
    searches: bool = False
    size_name: str | None = "history_size"
    buffer: str | None = "pairs"
    gathers: bool = False
    secant: bool = True
    variant: str = ""

    @property
    def name(self):
        return self.factory.__name__ + self.variant

    @property
    def normalises(self):
        """Whether it divides by the gradient's running modulus, as Adam does."""
        return "eps" in self.settings

    def __call__(self, **changes):
        return self.factory(**self.settings | changes) if changes else self._usual

    @functools.cached_property
    def _usual(self):
        """One object, so that tests share its compiled programs."""
        return self.factory(**self.settings)


_SEARCH_ALONE = {"needs_loss": True, "searches": True, "size_name": None}
_NO_PAIRS = {"size_name": None, "buffer": "mean", "gathers": True, "secant": False}
# At a constant rate, Adam's relatives settle only once eps outweighs the gradient.
_SETTLING = {"learning_rate": 1.0, "eps": 4.0, "b2": 0.7, "update_frequency": 4}
_WHITENED = {"learning_rate": 1.5, "eps": 4.0, "momentum": 0.3, "update_frequency": 2}

TABLE = [
    Entry(
        optax_lbfgs.stochastic_lbfgs,
        {"learning_rate": 0.2, "history_size": 3, "update_frequency": 4, "momentum": 0.5},
    ),
    Entry(optax_lbfgs.cautious_lbfgs, {"learning_rate": 0.2, "history_size": 3}),
    Entry(optax_lbfgs.online_lbfgs, {"learning_rate": 0.2, "history_size": 3}, needs_loss=True),
    Entry(
        optax_lbfgs.lbfgs,
        {"learning_rate": 1.0, "memory_size": 3},
        needs_loss=True,
        searches=True,
        size_name="memory_size",
        gathers=True,
    ),
    Entry(optax_lbfgs.bfgs, {"learning_rate": 1.0}, **_SEARCH_ALONE, buffer=None),
    Entry(optax_lbfgs.nonlinear_cg, {"learning_rate": 1.0}, **_SEARCH_ALONE, buffer="p"),
    Entry(
        optax_lbfgs.sqn,
        {
            "learning_rate": 0.2,
            "history_size": 3,
            "update_frequency": 2,
            "cautious_threshold": 0.01,
        },
        needs_loss=True,
    ),
    Entry(
        optax_lbfgs.momentum_lbfgs,
        {"learning_rate": 0.2, "history_size": 3, "update_frequency": 2, "smoothing": 0.5}
        | {"momentum": 0.3, "least_curvature": 0.3},
        secant=False,
    ),
    Entry(optax_lbfgs.whitened_lbfgs, _WHITENED, **_NO_PAIRS | {"buffer": "average"}),
    Entry(
        optax_lbfgs.whitened_lbfgs,
        _WHITENED | {"history_size": 3},
        gathers=True,
        secant=False,
        variant="_with_history",
    ),
    Entry(optax_lbfgs.shampoo, _SETTLING | {"b1": 0.3, "matrix_eps": 0.1}, **_NO_PAIRS),
    Entry(optax_lbfgs.soap, _SETTLING | {"b1": 0.3}, **_NO_PAIRS),
]
# Each shares its engine or its search with another entry. In CI, the costly contracts omit them.
RELATIVES = (
    "cautious_lbfgs",
    "momentum_lbfgs",
    "sqn",
    "bfgs",
    "nonlinear_cg",
    "whitened_lbfgs_with_history",
    "shampoo",
)
STEPS = 22
SHAPES = {"kernel": (8, 16), "bias": (16,), "gain": ()}


def start(dtype=jnp.float32, seed=0):
    return random_tree(SHAPES, seed, dtype)


def bowl(params):
    """A convex, quartic, badly scaled loss on any tree, in float32 or wider. Its least is 0."""
    total = 0.0
    for leaf in jax.tree.leaves(params):
        wide = jnp.float64 if jnp.finfo(leaf.dtype).bits == 64 else jnp.float32
        squares = jnp.real(leaf).astype(wide) ** 2 + jnp.imag(leaf).astype(wide) ** 2
        weights = jnp.linspace(0.3, 1.5, leaf.size, dtype=wide).reshape(leaf.shape)
        total += jnp.sum(weights * squares + 0.01 * squares**2).astype(float)
    return total


def step(tx, params, state, loss=bowl, **extra):
    """One step that offers every keyword: an optimizer ignores those it has no use for."""
    value, grads = jax.value_and_grad(loss)(params)
    grads = optax.tree.conj(grads)
    updates, state = tx.update(
        grads, state, params, value=value, grad=grads, value_fn=loss, **extra
    )
    assert jax.tree.map(lambda x: x.dtype, updates) == jax.tree.map(lambda x: x.dtype, grads)
    return optax.apply_updates(params, updates), state


def scan(tx, params, state, steps=STEPS, loss=bowl, **extra):
    def body(carry, _):
        return step(tx, *carry, loss, **extra), None

    return jax.lax.scan(body, (params, state), length=steps)[0]


@functools.partial(jax.jit, static_argnums=(0, 4))
def compiled_scan(tx, params, state, steps, loss, **extra):
    return jax.lax.fori_loop(0, steps, lambda _, c: step(tx, *c, loss, **extra), (params, state))


def train(tx, params, steps=STEPS, loss=bowl, **extra):
    """The parameters and state after `steps` steps from `init`."""
    return compiled_scan(tx, params, tx.init(params), steps, loss, **extra)


def assert_learned(state):
    """It has accepted pairs or, if it keeps none, taken in gradients."""
    nodes = jax.tree.leaves(state, lambda node: isinstance(node, PreconditionerState))
    steps = [node.steps for node in nodes if isinstance(node, PreconditionerState)]
    assert jax.tree.leaves(steps or optax_lbfgs.diagnostics(state).pairs_accepted)[0] > 3


def assert_trained(params, state, origin=None):
    assert bowl(params) < 0.02 * bowl(start() if origin is None else origin)
    assert_learned(state)
