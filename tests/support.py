"""Small tools that several test files share."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

ROOT = Path(__file__).resolve().parents[1]


def flat(tree):
    """All leaves as one NumPy vector of doubles, real or complex."""
    leaves = [np.asarray(leaf).ravel() for leaf in jax.tree.leaves(tree)]
    return np.concatenate([x.astype(complex if np.iscomplexobj(x) else float) for x in leaves])


def random_tree(shapes, seed=0, dtype=jnp.float32):
    random = np.random.default_rng(seed)
    return {k: jnp.array(random.standard_normal(shape), dtype) for k, shape in shapes.items()}


def all_finite(tree):
    return bool(np.isfinite(flat(tree)).all())


def python(*arguments, cwd=ROOT, **environment):
    """Runs a new interpreter, and returns what it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
