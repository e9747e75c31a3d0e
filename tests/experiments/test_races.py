"""The comparisons of mini-batch methods."""

import math

import pytest

from experiments import tuning
from experiments.commands import compare
from experiments.minibatch import protocol
from experiments.minibatch.trials import Ending
from tests.experiments.test_data import write_mnist


def cells(text):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]


@pytest.mark.parametrize("usual", [1e-4, 0.01, 10.0])
def test_tuning_finds_a_rate_inside_its_grid_from_either_side(usual):
    def loss(rate):
        return math.nan if rate > 0.1 else abs(math.log(rate / 0.02))

    assert tuning.rate_at(tuning.tune(loss, usual)) == 0.022


@pytest.mark.parametrize("rung", [-6, 0, 2])
def test_the_arrival_is_interpolated(rung):
    def train(rate, steps, seed):
        return Ending(steps**-2.0, {})

    assert protocol.arrival(train, 1, 1000, 0, 300**-2.0, rung).steps == pytest.approx(
        300, rel=0.01
    )
    assert protocol.arrival(train, 1, 1000, 0, 3000**-2.0, rung).steps == math.inf


def test_the_mini_batch_race(command, tmp_path, monkeypatch):
    write_mnist(tmp_path)
    monkeypatch.setitem(protocol.COURSES, "mlp-mnist", {8: 12})
    line = "minibatch-race --workload mlp-mnist --seeds 1 --data-dir ."
    status, out, _ = command(" --optimizer ".join([line, *protocol.VARIANTS]))
    rows = cells(out)
    assert (status, rows[2][2], rows[2][6]) == (0, "adamw", "1.00")
    assert rows[3][:3] == ["mlp-mnist, on a subset of 30", "8", "whitened_lbfgs"]
    assert float(rows[3][7]) <= float(rows[2][7])
    assert rows[-1][2] != rows[-1][3], "one pair has set the scales"
    assert rows[-1][2] == rows[-1][4], "no pair has entered the history yet"


@pytest.mark.thorough
def test_the_lecture_s_comparison(command, tmp_path, monkeypatch):
    monkeypatch.delitem(compare._LECTURE, "progressive_lbfgs, scalar")  # Slow to compile.
    status, out, _ = command("compare lin-digits --passes 10 --devices 1")
    rows = cells(out)[4:]
    assert (status, len(rows)) == (0, 4)
    assert all(10 <= float(row[4]) < 20 for row in rows)
    assert sorted(objectives := [float(row[3]) for row in rows]) == objectives
    assert objectives[-1] < 0.5
    assert (tmp_path / "runs" / "compare-lin-digits-1.png").exists()


@pytest.mark.thorough
def test_the_race_on_redrawn_points(command):
    status, out, _ = command("redrawn-race --workload regression --steps 20 --seeds 1")
    rows = cells(out)[2:]
    assert (status, [row[1] for row in rows]) == (0, ["lbfgs", "soap", "adam"])
    assert 0 < float(rows[0][6]) < 1
