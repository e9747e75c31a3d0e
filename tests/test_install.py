"""The wheel, unpacked and run away from the checkout."""

import zipfile

from tests.support import ROOT, python

PROGRAM = """
import sys, jax.numpy as jnp, optax_lbfgs
assert optax_lbfgs.__file__.startswith(sys.argv[1])
assert not {"flax", "orbax", "experiments"} & set(sys.modules)
tx, x = optax_lbfgs.stochastic_lbfgs(0.3, update_frequency=5), jnp.ones(4)
state = tx.init(x)
for _ in range(200):
    updates, state = tx.update(jnp.arange(1.0, 5.0) * x, state, x)
    x += updates
print(int(optax_lbfgs.diagnostics(state).pairs_accepted), float(abs(x).max()))
"""


def test_the_wheel_holds_the_library_alone_and_trains(tmp_path):
    python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    site = tmp_path / "site"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert [p.name for p in site.iterdir() if p.suffix != ".dist-info"] == ["optax_lbfgs"]
    pairs, distance = python("-c", PROGRAM, site, cwd=tmp_path, PYTHONPATH=str(site)).split()
    assert int(pairs) > 5
    assert float(distance) < 1e-3
