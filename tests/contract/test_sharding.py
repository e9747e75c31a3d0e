"""Eight devices, in each of JAX's three modes."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_lbfgs
from tests.contract.table import RELATIVES, assert_learned, scan, start, step, train
from tests.support import random_tree

pytestmark = pytest.mark.thorough(*RELATIVES)

# A leaf for each form of product, split along first, last and both axes, and a replicated one.
SHAPES = {"bias": (16,), "medium": (48, 32), "large": (128, 256), "long": (2**15,), "gain": ()}
SPECS = {
    "bias": P(("a", "b")),
    "medium": P(None, ("a", "b")),
    "large": P("a", "b"),
    "long": P(("a", "b")),
    "gain": P(),
}
MODES = ["automatic", "explicit", "shard_map"]


def make_mesh(mode="automatic", shape=(2, 4)):
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    return jax.make_mesh(shape, ("a", "b"), (kind, kind), devices=jax.devices("cpu"))


def place(tree, mesh):
    return {
        key: jax.device_put(leaf, NamedSharding(mesh, SPECS[key])) for key, leaf in tree.items()
    }


def problem(shapes=SHAPES):
    weights = jax.tree.map(lambda w: 0.9 + 0.6 * jnp.sin(w), random_tree(shapes, seed=1))
    return random_tree(shapes), weights


def shapes_for(entry):
    """A first gradient that is not square leaves part of its eigenbasis to rounding."""
    squares = {"medium": (32, 32), "large": (48, 48), "long": (64,)}
    return SHAPES | squares if entry.normalises else SHAPES


def loss(params, weights):
    terms = [jnp.sum(weights[key] * x**2) for key, x in params.items()]
    return sum(jax.lax.psum(t, tuple(jax.typeof(t).manual_axis_type.varying)) for t in terms)


def sharded(function, tx, mode, mesh, shapes=SHAPES):
    """`function(tx, params, state, loss=...)` compiled for a mesh, and its arguments."""
    params, weights = (place(tree, mesh) for tree in problem(shapes))
    shardings = optax_lbfgs.state_shardings(tx, params)
    state = jax.jit(tx.init, out_shardings=shardings)(params)

    def run(params, state, weights):
        return function(tx, params, state, loss=lambda p: loss(p, weights))

    if mode == "shard_map":
        specs = SPECS, jax.tree.map(lambda sharding: sharding.spec, shardings)
        run = jax.shard_map(run, mesh=mesh, in_specs=(*specs, SPECS), out_specs=specs)
    return jax.jit(run).lower(params, state, weights).compile(), (params, state, weights)


def on_one_device(tx, shapes):
    params, weights = problem(shapes)
    return train(tx, params, loss=lambda p: loss(p, weights))


def assert_is_split(state, buffer):
    for key, rows in optax.tree.get(state, buffer).items():
        shard, stacked = rows.addressable_shards[0].data, buffer == "pairs"
        assert shard.shape[:stacked] == rows.shape[:stacked]
        assert shard.size == rows.size // (1 if key == "gain" else 8)


@pytest.mark.thorough("soap")
@pytest.mark.parametrize("mode", MODES)
def test_eight_devices_match_one(sharded_entry, mode):
    if (sharded_entry.searches or sharded_entry.gathers) and mode == "shard_map":
        with pytest.raises(ValueError, match="outside shard_map"):
            sharded(scan, sharded_entry(), mode, make_mesh(), shapes_for(sharded_entry))
        pytest.skip("line searches and Kronecker factors refuse split leaves")
    mesh = make_mesh(mode)
    with jax.set_mesh(mesh):
        run, arguments = sharded(scan, sharded_entry(), mode, mesh, shapes_for(sharded_entry))
        params, state = run(*arguments)
        assert_is_split(state, sharded_entry.buffer)
        assert_is_split(sharded_entry().init(arguments[0]), sharded_entry.buffer)
        accepted = optax_lbfgs.diagnostics(state).pairs_accepted.item()
    expected, own = on_one_device(sharded_entry(), shapes_for(sharded_entry))
    chex.assert_trees_all_close(jax.device_get(params), expected, atol=1e-4)
    assert accepted == optax_lbfgs.diagnostics(own).pairs_accepted
    assert_learned(own)


@pytest.mark.parametrize("mode", MODES)
def test_a_step_only_reduces_a_few_scalars(scalar_entry, mode):
    mesh, counts = make_mesh(mode), []
    for history in (2, 12):
        with jax.set_mesh(mesh):
            text = sharded(step, scalar_entry(**{scalar_entry.size_name: history}), mode, mesh)[
                0
            ].as_text()
        assert not re.search(r"all-gather|all-to-all|collective-permute", text)
        reductions = re.findall(r"= (.*) all-reduce(?:-start)?\(", text)
        lengths = re.findall(r"\[([\d,]+)\]", "".join(reductions))
        assert set(lengths) <= {str(2 * history)}
        counts.append(len(reductions))
    assert counts[0] == counts[1] > 0


def test_shard_map_over_separate_models_does_not_mix_them(fixed_step_entry):
    tx, models = fixed_step_entry(), [start(seed=seed) for seed in range(8)]
    params = jax.tree.map(lambda *leaves: jnp.stack(leaves), *models)
    spec = P(("a", "b"))
    run = jax.vmap(functools.partial(scan, tx))
    run = jax.shard_map(run, mesh=make_mesh(), in_specs=spec, out_specs=spec)
    params, _ = jax.device_get(jax.jit(run)(params, jax.vmap(tx.init)(params)))
    last = jax.tree.map(lambda x: x[-1], params)
    chex.assert_trees_all_close(last, train(tx, models[-1])[0], atol=1e-4)


@pytest.mark.thorough("lbfgs", "soap")
def test_state_saved_on_one_mesh_restores_onto_another(sharded_entry, tmp_path):
    tx, half = sharded_entry(), functools.partial(scan, steps=11)
    shapes = shapes_for(sharded_entry)
    run, arguments = sharded(half, tx, "automatic", make_mesh(), shapes)
    resume, (*target, weights) = sharded(half, tx, "automatic", make_mesh(shape=(8, 1)), shapes)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", list(run(*arguments)))
        checkpointer.wait_until_finished()
        params, state = checkpointer.restore(tmp_path / "saved", target)
    assert_is_split(state, sharded_entry.buffer)
    params, _ = jax.device_get(resume(params, state, weights))
    chex.assert_trees_all_close(params, on_one_device(tx, shapes)[0], atol=1e-4)


def test_state_shardings_see_through_wrappers(history_entry):
    labels = dict.fromkeys(SHAPES, "ours") | {"bias": "adam"}
    tx = optax.MultiSteps(
        optax.partition({"ours": history_entry(), "adam": optax.adam(0.1)}, labels), 2
    )
    shardings = optax_lbfgs.state_shardings(tx, place(problem()[0], make_mesh()))
    assert optax.tree.get(shardings, "pairs")["large"].spec == P(None, "a", "b")
    assert optax.tree.get(shardings, "mu")["bias"].spec == SPECS["bias"]
    assert optax.tree.get(shardings, "rho").is_fully_replicated
    with pytest.raises(ValueError, match="NamedSharding"):
        optax_lbfgs.state_shardings(tx, problem()[0])
