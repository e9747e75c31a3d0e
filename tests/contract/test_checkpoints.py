"""Saving and restoring. Run as a module, it is the new process that resumes."""

import functools
import gc
import sys
from pathlib import Path

import chex
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization, traverse_util

import optax_lbfgs
from tests.contract.table import TABLE, assert_trained, bowl, compiled_scan, start, step, train
from tests.support import ROOT, python

SAVED_AT = 14  # In mid-window, with a history that has filled.


def fresh(tx):
    return {"params": start(), "state": tx.init(start())}


@functools.cache
def stored(entry):
    return serialization.to_bytes(fresh(entry()))


def midway(tx):
    return dict(zip(("params", "state"), train(tx, start(), SAVED_AT), strict=True))


def finish(tx, saved):
    return compiled_scan(tx, saved["params"], saved["state"], 9, bowl)


def resume(folder):
    for entry in TABLE:
        tx, own = entry(), folder / entry.name
        restored = {
            "orbax": ocp.StandardCheckpointer().restore(own / "orbax", fresh(tx)),
            "flax": serialization.from_bytes(fresh(tx), (own / "flax").read_bytes()),
        }
        for kind, saved in restored.items():
            (own / f"{kind}.end").write_bytes(serialization.to_bytes(finish(tx, saved)))


def test_a_new_process_continues_bit_for_bit(tmp_path):
    saved = {entry: midway(entry()) for entry in TABLE}
    with ocp.StandardCheckpointer() as checkpointer:
        for entry in TABLE:
            (own := tmp_path / entry.name).mkdir()
            checkpointer.save(own / "orbax", saved[entry])
            (own / "flax").write_bytes(serialization.to_bytes(saved[entry]))
    python("-m", __name__, tmp_path)
    for entry in TABLE:
        expected = serialization.to_bytes(finish(entry(), saved[entry]))
        for kind in ("orbax", "flax"):
            assert (tmp_path / entry.name / f"{kind}.end").read_bytes() == expected, entry.name


def test_the_stored_format_still_opens(entry):
    """Never regenerate these files: users' checkpoints look like them."""
    zoom = {"nonlinear_cg": (30, 0.1)}.get(entry.name, (20, 0.9))
    search = optax.scale_by_zoom_linesearch(
        zoom[0], curv_rtol=zoom[1], initial_guess_strategy="one"
    )
    tx = entry(linesearch=search) if entry.searches else entry()  # As when they were saved.
    if entry.name in ("stochastic_lbfgs", "cautious_lbfgs", "online_lbfgs"):
        tx = entry(cautious_threshold=0.01)
    content = (ROOT / "tests" / "data" / f"{entry.name}.v1.msgpack").read_bytes()
    old = serialization.msgpack_restore(content)
    upgraded = optax_lbfgs.upgrade_state(old, fresh(entry()))
    before, after = (
        traverse_util.flatten_dict(x) for x in (old, serialization.to_state_dict(upgraded))
    )
    chex.assert_trees_all_equal(before, {key: after[key] for key in before})
    assert_trained(*finish(entry(), upgraded))

    is_whitened = entry.factory is optax_lbfgs.whitened_lbfgs
    saved = upgraded if is_whitened else serialization.from_bytes(fresh(tx), content)
    chex.assert_trees_all_equal_shapes_and_dtypes(saved, fresh(tx))
    continued = [step(tx, **saved)[0], finish(tx, saved)[0]]
    if entry.name == "soap":
        # Rounding picks its first basis in a singular factor's null space, so no new run retraces
        # the stored one. This file has the parameters to which version 1 went on from that state.
        content = (ROOT / "tests" / "data" / "soap.v1.continued.msgpack").read_bytes()
        chex.assert_trees_all_close(
            continued, serialization.from_bytes(continued, content), atol=1e-6
        )
    else:
        expected = [step(tx, **midway(tx))[0], finish(tx, midway(tx))[0]]
        chex.assert_trees_all_close(continued, expected, atol=1e-4)


@pytest.mark.parametrize("value", [2, 4, "bfloat16"])
def test_other_settings_are_named(history_entry, value):
    change = {"history_dtype" if value == "bfloat16" else history_entry.size_name: value}
    other = history_entry(**change)
    saved = serialization.from_bytes(fresh(other), serialization.to_bytes(fresh(history_entry())))
    with pytest.raises(ValueError, match=next(iter(change))):
        finish(other, saved)


# Orbax abandons its other reads when one fails.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_orbax_refuses_another_history_size(history_entry, tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", fresh(history_entry()))
        checkpointer.wait_until_finished()
        with pytest.raises(ValueError, match="shape"):
            checkpointer.restore(
                tmp_path / "saved", fresh(history_entry(**{history_entry.size_name: 4}))
            )
    gc.collect()


def test_another_model_is_named(entry):
    state = entry().init(start())
    with pytest.raises(ValueError, match=r"state was made for"):
        step(entry(), start() | {"bias": jnp.ones(1)}, state)
    with pytest.raises(ValueError, match="state was made for"):
        step(entry(), start() | {"more": jnp.ones(1)}, state)


def test_another_optimizer_is_refused(entry):
    for other in set(TABLE) - {entry}:
        with pytest.raises(ValueError, match="do not match"):
            serialization.from_bytes(fresh(entry()), stored(other))


if __name__ == "__main__":
    resume(Path(sys.argv[1]))
