"""Two processes on the loopback address. Run as a module, it is one of them."""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_lbfgs
from tests.contract.table import RELATIVES, TABLE, scan
from tests.support import python

START = np.random.default_rng(0).standard_normal((8, 16), np.float32)


def train_on(mesh, group):
    """Each optimizer's final parameters."""
    params, ends = jax.device_put(START, NamedSharding(mesh, P("devices"))), {}
    for entry in (x for x in TABLE if (x.name in RELATIVES) == (group == "relatives")):
        tx = entry()
        state = jax.jit(tx.init, out_shardings=optax_lbfgs.state_shardings(tx, params))(params)
        run = jax.jit(lambda p, s, tx=tx: scan(tx, p, s)[0], out_shardings=NamedSharding(mesh, P()))
        ends[entry.name] = jnp.asarray(run(params, state)).tolist()
    return ends


def fit_on(mesh):
    """The ends of solves outside `jit`, with the examples split."""
    inputs = START.reshape(32, 4)
    data = jax.device_put((inputs, inputs.sum(1)), NamedSharding(mesh, P("devices")))

    def errors(w, data):
        return data[0] @ w - data[1]

    def loss(w, data):
        return jnp.mean(errors(w, data) ** 2)

    method, options = (
        optax_lbfgs.progressive_sgd(0.2, batch_size=4),
        {"max_steps": 60, "data": data},
    )
    sampled = optax_lbfgs.minimize(loss, np.zeros(4), optimizer=method, **options)
    squares = optax_lbfgs.least_squares(errors, np.zeros(4), **options | {"max_steps": 2})
    return {"sampled": sampled.params.tolist(), "squares": squares.params.tolist()}


def mesh_of(devices):
    return jax.make_mesh((len(devices),), ("devices",), (AxisType.Auto,), devices=devices)


@pytest.mark.skipif(sys.platform != "linux", reason="needs JAX's Gloo collectives")
@pytest.mark.thorough("relatives")
@pytest.mark.parametrize("group", ["main", "relatives"])
def test_two_processes_match_one_device(group):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ThreadPoolExecutor(2) as pool:
        outputs = list(
            pool.map(lambda rank: python("-m", __name__, address, rank, group), range(2))
        )
    mesh = mesh_of(jax.devices()[:1])
    expected, fitted = train_on(mesh, group), fit_on(mesh)
    for output in outputs:
        ends = json.loads(output.splitlines()[-1])
        for name, end in expected.items():
            np.testing.assert_allclose(ends[name], end, atol=1e-4)
            assert np.linalg.norm(end) < 0.2 * np.linalg.norm(START)
        for name, end in fitted.items():
            np.testing.assert_allclose(ends[name], end, atol=1e-5)
            np.testing.assert_allclose(end, 1, atol=0.01)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        sys.argv[1],
        num_processes=2,
        process_id=int(sys.argv[2]),
        coordinator_bind_address=sys.argv[1],
        cluster_detection_method="deactivate",
        initialization_timeout=120,
    )
    assert jax.device_count() == 4
    print(json.dumps(train_on(mesh := mesh_of(jax.devices()), sys.argv[3]) | fit_on(mesh)))
