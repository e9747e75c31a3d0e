import json
import math

import jax.numpy as jnp
import numpy as np
import pytest

import optax_lbfgs
from experiments import optimizers
from experiments.benchmarks.interfaces import INTERFACES
from experiments.benchmarks.trees import TREES
from tests.contract.table import RELATIVES
from tests.experiments.test_data import write_mnist
from tests.support import ROOT, python


# Solves are slow to compile, and the next test has them all.
@pytest.mark.thorough("kfac", "adagrad", "heavy_ball", "nesterov", "sgd")
@pytest.mark.parametrize("name", [k for k, x in optimizers.OPTIMIZERS.items() if x.gradients])
def test_default_settings_train_the_digits(command, tmp_path, name):
    status, out, _ = command(f"train lin-digits --optimizer {name} --json")
    summary = json.loads(out.splitlines()[-1])
    assert status == 0
    assert summary["final_objective"] < 0.3
    assert not optimizers.OPTIMIZERS[name].has_pairs or summary["pairs_accepted"] > 5
    assert (tmp_path / "runs" / "lin-digits-1.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.thorough(*RELATIVES, "progressive_sgd", "progressive_lbfgs", "newton_cg", "svrg_lbfgs")
@pytest.mark.parametrize(
    "name", [name for name in optimizers.OPTIMIZERS if name in optax_lbfgs.__all__]
)
def test_default_settings_train_a_nonconvex_workload(command, name):
    status, out, _ = command(f"train mlp-digits --optimizer {name} --steps 500 --devices 1 --json")
    assert status == 0
    assert json.loads(out)["final_objective"] < 0.5


def test_a_short_run_warns_and_a_second_keeps_the_first_plot(command, tmp_path):
    write_mnist(tmp_path)
    for _ in range(2):
        status, out, err = command("train lin-mnist --data-dir . --steps 7")
        assert status == 0
        assert out.count("after 7 steps") == 3
        assert "stochastic_lbfgs accepted no pair" in err
    assert len(list(tmp_path.glob("runs/*.png"))) == 2


def test_a_diverged_run_says_so(command):
    status, out, _ = command("train lin-digits --optimizer sgdm --learning-rate 3e38 --json")
    summary = json.loads(out)
    assert (status, summary["diverged"], summary["final_objective"]) == (1, True, None)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("train lin-cifar", "lin-digits"),
        ("train lin-digits --optimizer lion", "stochastic_lbfgs"),
        ("train lin-digits --steps 0", "--steps"),
        ("train lin-digits --learning-rate nan", "positive"),
        ("train lin-digits --update-frequency 99999999", "update_frequency"),
        ("train lin-digits --optimizer adam --update-frequency 5", "leave it out"),
        ("train lin-digits --optimizer newton_cg --learning-rate 1", "leave it out"),
        ("train lin-digits --optimizer newton_cg --set batch_size=5000", "larger than the data"),
        ("train lin-digits --set momentum=high", "momentum"),
        ("train lin-digits --optimizer adam --set b1=high", "b1"),
        ("train lin-digits --batch-size 5000", "--batch-size"),
        ("train lin-digits --devices 99", "--devices"),
        ("train lin-digits --narrow 4", "VGG11"),
        ("train lin-mnist", "--data-dir"),
        ("train lin-mnist --data-dir nowhere", "train-images-idx3-ubyte"),
        ("benchmark --tree oak", "resnet18"),
        ("", "--help"),
    ],
)
def test_bad_input_gets_one_line(command, monkeypatch, line, advice):
    monkeypatch.setenv("TFDS_DATA_DIR", "nowhere")
    status, out, err = command(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert advice in err


def test_sgdm_and_the_schedule_follow_the_thesis():
    tx = optimizers.sgdm(optimizers.cosine_schedule(2.0, 4))
    state, average = tx.init(jnp.zeros(())), 3.0
    for t, gradient in enumerate([3.0, -1.0, 5.0, 2.0]):
        average = 0.9 * average + 0.1 * gradient
        update, state = tx.update(jnp.asarray(gradient), state)
        rate = 1 + math.cos((t + 1) / 4 * math.pi)
        np.testing.assert_allclose(update, -rate * average, atol=1e-6)


def test_the_benchmark_reports_every_cost():
    line = "-m experiments benchmark --tree linear --window 2 --rounds 1 --json --devices 2"
    rows = {row["optimizer"]: row for row in map(json.loads, python(*line.split()).splitlines())}
    ours = rows["stochastic_lbfgs"]
    assert ours["state_bytes"] == pytest.approx(15 * 4 * 7850, rel=0.01)
    assert rows["adam"]["state_bytes"] == pytest.approx(2 * 4 * 7850, rel=0.01)
    assert min(ours[key] for key in ("step_seconds", "compile_seconds", "temporary_bytes")) > 0


@pytest.mark.thorough
def test_the_benchmark_calls_every_interface():
    line = "-m experiments benchmark --tree linear --optimizer nonlinear_cg --window 2 --rounds 1"
    out = python(*line.split(), "--json", *(f"--interface={name}" for name in INTERFACES))
    assert [json.loads(row)["interface"] for row in out.splitlines()] == list(INTERFACES)


@pytest.mark.thorough
def test_start_up_is_measured_in_new_processes(command, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    rows = [line.split("|") for line in command("startup --optimizer sgd")[1].splitlines()[2:]]
    imported, trained = (float(row[3]) for row in rows[1:])
    assert 50 < imported < trained


def test_the_resnet_tree_has_the_thesis_s_size():
    assert sum(map(math.prod, TREES["resnet18"])) == 11_220_132
