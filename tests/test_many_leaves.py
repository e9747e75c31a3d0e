"""Trees of very many leaves, which a step joins and splits again."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import optax_lbfgs
from optax_lbfgs import parts
from optax_lbfgs._tree import bundles, joins
from tests.contract.table import TABLE, bowl, scan
from tests.support import flat, random_tree

SHAPES = [(3, 2), (2,), ()] * 36 + [(600,), (5,)]
NAMED = {f"leaf{i:03}": shape for i, shape in enumerate(SHAPES)}


def as_vector(tree):
    return jnp.concatenate([x.ravel() for x in jax.tree.leaves(tree)])


@pytest.mark.thorough("cautious_lbfgs", "online_lbfgs", "momentum_lbfgs", "sqn")
@pytest.mark.parametrize(
    "entry", [x for x in TABLE if not (x.gathers or x.searches)], ids=lambda x: x.name
)
def test_bundles_give_the_steps_and_the_history_of_one_vector(entry):
    def run(params):
        tx = entry()
        return scan(tx, params, tx.init(params), 14, lambda x: bowl(as_vector(x)))

    tree = random_tree(NAMED)
    assert bundles.Bundles.for_one_step(tree)
    (params, state), (vector, expected) = jax.jit(run)(tree), jax.jit(run)(as_vector(tree))
    chex.assert_trees_all_equal_shapes_and_dtypes(state, jax.eval_shape(entry().init, tree))
    assert optax_lbfgs.diagnostics(state).pairs_accepted >= 3
    np.testing.assert_allclose(flat(params), vector, atol=1e-4)
    rows = [np.reshape(x, (6, -1)) for x in optax.tree.get(state, "pairs").values()]
    np.testing.assert_allclose(np.hstack(rows), optax.tree.get(expected, "pairs"), atol=1e-4)


def test_named_variables_are_solved_as_one_vector_is(x64):
    """The extras look like the parameters, and only some leaves have bounds."""
    shapes = {f"leaf{i:02}": [(), (2,), ()][i % 3] for i in range(15)}
    start = random_tree(shapes, 0, float)
    lower = {name: 0.1 if i % 2 else None for i, name in enumerate(shapes)}
    ends = as_vector({k: np.full(shapes[k], x or -np.inf) for k, x in lower.items()})
    random = np.random.default_rng(0)
    mixing, target = random.normal(size=(40, 20)) * np.logspace(-2, 2, 20), random.normal(size=40)

    def loss(params):
        return jnp.sum((mixing @ as_vector(params) - target) ** 2), params

    result = optax_lbfgs.minimize(loss, start, bounds=(lower, None), has_aux=True, max_steps=500)
    expected = scipy.optimize.lsq_linear(mixing, target, (ends, np.inf), "bvls")
    assert bundles.Bundles.for_one_step(start)
    assert result.success
    assert expected.active_mask.any()
    np.testing.assert_allclose(flat(result.params), expected.x, rtol=1e-5)
    chex.assert_trees_all_equal(result.aux, result.params)


def test_many_like_layers_are_whitened_as_their_stack_is():
    def run(params, **settings):
        tx = optax_lbfgs.whitened_lbfgs(0.05, update_frequency=2, **settings)
        return scan(tx, params, tx.init(params), 8, lambda x: bowl(as_vector(x)))[0]

    stack = random_tree({"w": (6, 4, 3)})["w"]
    expected = jax.jit(lambda x: run(x, layer_axes=optax_lbfgs.LayerAxes(stacked=0)))(stack)
    assert bowl(expected) < 0.9 * bowl(stack)
    np.testing.assert_allclose(np.stack(jax.jit(run)(list(stack))), expected, atol=1e-4)


def test_a_user_s_part_still_finds_each_leaf():
    seen = []

    class Watching(parts.ConsecutiveSteps):
        def observe(self, state, point):
            seen.append(point.params["leaf003"].shape)
            return super().observe(state, point)

    tx = parts.scale_by_parts(Watching(), parts.CautiousTest(), parts.ScalarMatrix())
    jax.eval_shape(lambda x: tx.update(x, tx.init(x), x), random_tree(NAMED))
    assert seen == [(3, 2)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
def test_split_undoes_join_also_under_vmap(dtype):
    lengths = [[1, 3, 2, 2, 1, 4], [2, 1], [3]]
    groups = [
        list(random_tree({i: (2, 3, n) for i, n in enumerate(own)}, 1, dtype).values())
        for own in lengths
    ]
    joined = jax.vmap(lambda x: joins.join(x, 1))(groups)
    chex.assert_trees_all_equal(joined, [np.concatenate(group, 2) for group in groups])
    chex.assert_trees_all_equal(jax.vmap(lambda x: joins.split(x, lengths, 1))(joined), groups)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it reads the CPU's program")
def test_the_parts_of_a_split_share_one_kernel():
    def kernels(split):
        text = jax.jit(split).lower(jnp.ones((40, 3))).compile().as_text()
        bodies = re.findall(r"^%(?:fused|wrapped)\S* \(.*?^\}", text, re.S | re.M)
        return len({re.sub(r"[%\w.\-]+:|%[\w.\-]+|, metadata=\{.*?\}", "", x) for x in bodies})

    assert kernels(lambda x: [2 * part for part in jnp.split(x, 40)]) >= 40
    assert kernels(lambda x: [2 * part for part in joins.split([x], [[1] * 40])[0]]) < 10
