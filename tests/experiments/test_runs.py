"""Run folders, the grid, and the thesis's tables."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import time

import filelock
import jax
import numpy as np
import pytest

from experiments.thesis import grids, published, tables
from experiments.training import batches
from experiments.training.records import Curve, Plan
from experiments.training.search import Trial
from tests.experiments.test_data import write_mnist
from tests.support import ROOT

SAVING_ALWAYS = """
import sys
from experiments.__main__ import main
from experiments.training import loop
loop.CHECKPOINT_SECONDS, loop.CHECKPOINT_SHARE = 0, 1
main(sys.argv[1:])
"""


def result(folder):
    (curve,) = json.loads((folder / "result.json").read_text())["curves"]
    return curve["steps"], curve["objectives"], curve["counts"]


@pytest.mark.thorough("svrg_lbfgs")
@pytest.mark.parametrize("name", ["stochastic_lbfgs", "svrg_lbfgs"])
def test_a_killed_run_resumes_to_the_same_result(command, tmp_path, name):
    line = f"train mlp-digits --optimizer {name} --steps 300 --devices 1 --run-dir"
    arguments = [sys.executable, "-c", SAVING_ALWAYS, *line.split(), tmp_path / "killed"]
    with subprocess.Popen(
        arguments, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}
    ) as run:
        # It is killed while one checkpoint is whole and the next is being written.
        while not any(tmp_path.glob("killed/checkpoints/[1-9][0-9].orbax-checkpoint-tmp*")):
            assert run.poll() is None
            time.sleep(0.002)
        run.kill()
    assert run.returncode != 0
    assert not (tmp_path / "killed" / "result.json").exists()
    status, _, progress = command(f"{line} killed")
    assert (status, " 0/300" in progress) == (0, False)
    assert command(f"{line} whole")[0] == 0
    assert result(tmp_path / "killed") == result(tmp_path / "whole")
    assert len(json.loads((tmp_path / "killed" / "machines.json").read_text())) == 2


def test_a_folder_is_neither_repeated_nor_overwritten(command, tmp_path):
    line = "train lin-digits --optimizer sgdm --steps 20 --json --run-dir mine"

    def files():
        return {p: p.read_bytes() for p in (tmp_path / "mine").rglob("*.json")}

    first, before = command(line), files()
    again = command(line)
    assert again[:2] == first[:2]
    assert "already finished" in again[2]
    for change, cause in (("--seed 1", "seed 0, not 1"), ("--set momentum=0.5", "momentum")):
        status, _, error = command(f"{line} {change}")
        assert (status, cause in error) == (2, True)
    with filelock.FileLock(tmp_path / "mine" / "lock"):
        assert "another process" in command(line)[2]
    assert files() == before
    assert "holds other files" in command(line.replace("mine", "."))[2]


def test_a_damaged_checkpoint_is_named_and_kept(command, tmp_path):
    line = "train lin-digits --optimizer sgdm --steps 20 --run-dir mine"
    command(line)
    (tmp_path / "mine" / "result.json").unlink()
    checkpoint = tmp_path / "mine" / "checkpoints" / "20"
    files = sorted(path for path in checkpoint.rglob("*") if path.is_file())
    for path in (checkpoint / "outcome" / "metadata", *checkpoint.glob("carry/[_m][Ma]*")):
        whole = path.read_bytes()
        path.write_bytes(whole[: len(whole) // 2])
        status, _, error = command(line)
        assert (status, f"{checkpoint} is cut off" in error) == (2, True)
        assert all(file.exists() for file in files)
        path.write_bytes(whole)
    shutil.rmtree(checkpoint)
    assert command(line)[0] == 0


def test_a_folder_of_format_1_still_opens(command, tmp_path):
    """Never regenerate it: users' folders look like this one, which stopped halfway."""
    shutil.copytree(ROOT / "tests" / "data" / "run.v1", tmp_path / "old")
    line = "train lin-digits --optimizer stochastic_lbfgs --steps 100 --run-dir"
    assert command(f"{line} old")[0] == command(f"{line} new")[0] == 0
    np.testing.assert_allclose(result(tmp_path / "old")[1], result(tmp_path / "new")[1], rtol=1e-2)


@pytest.mark.parametrize("name", ["lbfgs", "progressive_lbfgs"])
def test_a_solve_in_a_folder_of_format_1_is_found_and_goes_on(command, tmp_path, name):
    """Never regenerate these either. They stopped halfway too."""
    shutil.copytree(ROOT / "tests" / "data" / "runs.v1", tmp_path / "old")
    before = set((tmp_path / "old").iterdir())
    assert command(f"train lin-digits --optimizer {name} --steps 100 --output-dir old")[0] == 0
    assert {path for path in (tmp_path / "old").iterdir() if path.is_dir()} == before
    (folder,) = (tmp_path / "old").glob(f"lin-digits-{name}-*")
    (curve,) = json.loads((folder / "result.json").read_text())["curves"]
    middle = len(curve["steps"]) // 2
    assert curve["steps"][-1] > curve["steps"][middle] > 0
    assert curve["objectives"][-1] < curve["objectives"][middle]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it needs eight devices")
def test_eight_devices_train_as_one_does(command):
    line = "train mlp-digits --optimizer adam --steps 50 --json --output-dir"
    ends = [json.loads(command(f"{line} {n} --devices {n}")[1])["final_objective"] for n in (1, 8)]
    assert ends[1] == pytest.approx(ends[0], rel=1e-4)


def test_each_epoch_has_each_example_once_wherever_a_stretch_starts():
    table = batches.rows(20, 5, seed=1, start=0, count=12)
    np.testing.assert_array_equal(np.sort(table.reshape(3, 20)), np.tile(np.arange(20), (3, 1)))
    np.testing.assert_array_equal(batches.rows(20, 5, seed=1, start=3, count=6), table[3:9])
    assert not np.array_equal(table[:4], table[4:8])


def test_a_grid_matches_single_runs_and_records_divergence(command):
    line = "grid lin-digits --learning-rate 0.1 1 3e38 --update-frequency 10 20 --steps 100 --json"
    status, out, _ = command(line)
    rows = list(map(json.loads, out.splitlines()))
    assert (status, [row["diverged"] for row in rows]) == (0, [False, False, True] * 2)
    assert rows[2]["steps"] < 100
    assert [row["learning_rate"] for row in rows if row["best"]] == [1]
    line = "train lin-digits --optimizer stochastic_lbfgs --learning-rate 0.1 --update-frequency 20"
    alone = json.loads(command(f"{line} --steps 100 --json")[1])
    assert alone["final_objective"] == pytest.approx(rows[3]["final_objective"], rel=1e-3)


def test_reproduce_prints_every_table_and_labels_its_scale(command, tmp_path):
    write_mnist(tmp_path)
    line = "reproduce all --workload lin-mnist --data-dir . --steps 3 --update-frequency 500"
    status, out, _ = command(f"{line} --neighbours 0")
    assert status == 0
    assert out.count("reduced scale: 3 steps of batch 30; a subset of 30 examples") == 6
    assert out.count("Shampoo unfolded") == 2
    assert "| 0.553 | +157.21% |" in out
    assert len(list(tmp_path.glob("runs/table-6.?-lin-mnist-1.png"))) == 6


def test_a_grid_grows_until_its_best_median_is_inside(monkeypatch):
    def search(problem, plans, root, devices):
        """Lowest at a rate of 0.01, though seed 0 diverges there and seed 1 is lucky at 2.5."""
        odd = {(0, 0.01): None, (1, 2.5): 0.0}
        for plan, rate in itertools.product(plans, plans[0].rates):
            loss = odd.get((plan.seed, rate), 1 + np.log10(100 * rate) ** 2)
            yield Trial(plan, rate, False, Curve(objectives=[loss]))

    monkeypatch.setattr(grids.search, "search", search)
    best = grids.best(None, [Plan("sgdm", [0.1, 0.25, 2.5], {}, 1, 1)], 3, None, 1)
    assert (best.rate, best.rates[0], best.on_edge, best.median.final) == (0.01, 0.005, False, 1)


def test_a_narrowed_table_gives_all_one_grid_size_and_twenty_windows():
    scale = tables.Scale(2500, 25, 1, None, folded=False, seed=0, is_narrowed=True)
    plans = [plan for (plan,) in tables.rows("6.6", "vgg11-cifar10", scale).values()]
    assert [len(plan.rates) for plan in plans] == [3] * 5
    assert plans[-1].options["update_frequency"] == 100


@pytest.mark.parametrize("workload", published.WORKLOADS)
def test_the_plans_at_full_scale_are_the_thesis_s(workload):
    scale = tables.Scale(100_000, 1000, 1, None, folded=True, seed=0)
    for name, (plan,) in tables.rows("6.6", workload, scale).items():
        assert plan.rates == [published.SETTINGS[workload][name]["learning_rate"]]
        assert plan.options.get("fold", False) == (name == "shampoo")
    assert [len(tables.rows(t, workload, scale)) for t in published.TITLES] == [10, 10, 2, 4, 2, 5]
    assert grids.rates_around(0.25, 2) == [0.05, 0.1, 0.25, 0.5, 1.0]
