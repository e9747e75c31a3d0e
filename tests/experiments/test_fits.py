import json
import math

import jax
import numpy as np
import pytest

from experiments.__main__ import main
from experiments.fits import race, solutions
from experiments.fits.contestants import CONTESTANTS
from experiments.fits.workloads import FITS

pytestmark = pytest.mark.usefixtures("x64")


def test_the_burgers_solution_has_the_published_slope():
    """Basdevant et al. (1986) give -152.00516 at x = 0 and t = 1.6037 / pi."""
    u = solutions.burgers(np.array([0, 1.6037 / np.pi]), np.array([-1e-6, 1e-6, 0.5]))
    assert (u[1, 1] - u[1, 0]) / 2e-6 == pytest.approx(-152.00516, rel=1e-6)
    assert u[0, 2] == pytest.approx(-1)


def test_the_allen_cahn_solution_has_converged():
    times = np.linspace(0, 1, 5)
    coarse, fine = (solutions.allen_cahn(times, 256, refinement) for refinement in (8, 16))
    assert np.linalg.norm(coarse - fine) < 1e-4 * np.linalg.norm(fine)


@pytest.mark.parametrize("name", FITS)
def test_each_fit_has_a_loss_and_an_error(name):
    fit = FITS[name]()
    params, examples = fit.init(jax.random.key(0)), fit.draw(jax.random.key(1), 100)
    assert {leaf.dtype for leaf in jax.tree.leaves(params)} == {np.dtype("float64")}
    assert 0.01 < jax.jit(fit.loss)(params, examples) < math.inf
    assert 0.1 < jax.jit(fit.error)(params) < 100


def test_the_speed_up_is_against_the_better_baseline_s_first_arrival():
    def curve(seconds, losses):
        return race.Curve([0, 100, 300], seconds, losses, losses, 0.0)

    heat = {
        "optax-10": curve([0, 1, 3], [9, 2, 2]),
        "optax-50": curve([0, 2, 6], [9, 3, 1]),
        "ours": curve([0, 0.5, 1], [9, 2, 1]),
        "slow": curve([0, 1, 3], [9, 8, 2]),
    }
    assert [race.speed_up(heat, name, 300) for name in ("ours", "slow")] == [2, 0]
    assert heat["ours"].error_at(0.9) == 2


@pytest.mark.thorough
def test_the_race_runs_every_contestant(tmp_path, capsys):
    line = "race --workload logistic --steps 300 --seeds 1 --output-dir"
    assert main([*line.split(), str(tmp_path)]) == 0
    (heat,) = json.loads((tmp_path / "race-float64-1.json").read_text())["logistic"]
    assert set(heat) == set(CONTESTANTS)
    assert all(curve["losses"][-1] < curve["losses"][0] for curve in heat.values())
    assert "| all | | lbfgs |" in capsys.readouterr().out
    assert (tmp_path / "race-float64-1.png").exists()


def test_the_classical_command(capsys):
    assert main(["classical", "--function", "beale"]) == 0
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[3:]]
    assert [row[1] for row in rows] == ["optax", "lbfgs", "minimize"]
    assert all(float(row[2]) < 1e-12 for row in rows)


def test_the_precision_race_scores_a_solve_by_its_error(tmp_path, capsys):
    line = "precision-race --workload regression --solver least_squares --width 3 --points 50"
    assert main([*line.split(), "--seconds=2", "--seeds=1", f"--output-dir={tmp_path}"]) == 0
    results = json.loads((tmp_path / "precision-race-float64-1.json").read_text())
    errors = results["regression"]["least_squares"][0][3]
    assert errors[-1] <= errors[0]
    assert f"| {errors[-1]:.1e} | 1 |" in capsys.readouterr().out
