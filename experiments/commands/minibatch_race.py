"""Race mini-batch optimizers: wall time to the final loss of tuned AdamW."""

import argparse
import importlib.util
import math
import sys
from statistics import fmean, geometric_mean
from typing import Any

from experiments import tuning
from experiments.commands import options
from experiments.minibatch import protocol
from experiments.minibatch.protocol import (
    BASELINE,
    CONTESTANTS,
    COURSES,
    LARGE_COURSES,
    OURS,
    VARIANTS,
)
from experiments.minibatch.trials import Trials
from experiments.optimizers import OPTIMIZERS
from experiments.workloads import Problem


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workload",
        action="append",
        choices=COURSES | LARGE_COURSES,
        help="default: all but the large",
    )
    parser.add_argument(
        "--optimizer",
        action="append",
        choices=CONTESTANTS,
        help="default: all. adamw always runs, since it sets the targets",
    )
    parser.add_argument("--seeds", type=options.integer(1, 100), default=3)
    parser.add_argument("--steps", type=options.integer(2), help="AdamW's; default: the course's")
    options.add_data_dir(parser)
    options.add_output_dir(parser)


def run(arguments: argparse.Namespace) -> int:
    names = list(dict.fromkeys([BASELINE, *(arguments.optimizer or CONTESTANTS)]))
    if not arguments.optimizer and not importlib.util.find_spec("kfac_jax"):
        print("Left out: kfac needs `pip install --group kfac`.", file=sys.stderr)
        names.remove("kfac")
    problems = [
        Problem(name, arguments.data_dir if name.endswith(("mnist", "cifar10")) else None)
        for name in arguments.workload or COURSES
    ]
    print(
        "| workload | batch | optimizer | rate | steps | seconds | sooner | loss | held-out loss "
        "| accuracy | compile, s |\n|---|--:|---|" + "--:|" * 8
    )
    ratios: dict[str, list[float]] = {name: [] for name in names}
    studies = []
    for problem in problems:
        for batch_size, steps in (COURSES | LARGE_COURSES)[problem.name].items():
            course = _Course(
                problem, min(batch_size, problem.size), arguments.steps or steps, arguments
            )
            for name in names:
                ratios[name].append(course.race(name))
            if set(VARIANTS) <= set(names):
                studies.append(course.study())
    for name, values in ratios.items():
        missed = values.count(0)
        mean = f"missed {missed}" if missed else f"{geometric_mean(values):.2f}"
        print(f"| all | | {name} | | | | {mean} | | | | |")
    if studies:
        print(
            f"\n{OURS} for all of AdamW's steps, and its rates at half of them\n\n"
            "| workload | batch | loss by seed | no-pairs | history | finite at 10 times the rate "
            "| good rates | by AdamW's standard | AdamW's |\n|---|--:|---|---|---|---|--:|--:|--:|",
            *studies,
            sep="\n",
        )
    return 0


class _Course:
    """One workload at one batch size. The baseline must race first."""

    def __init__(self, problem: Problem, batch_size: int, steps: int, arguments: Any) -> None:
        self.problem, self.batch_size, self.steps = problem, batch_size, steps
        self.seeds, self.folder = range(arguments.seeds), arguments.output_dir / "minibatch-race"
        self.tuned: dict[str, tuple[Trials, int]] = {}
        self.cells = f"| {problem.title} | {batch_size:,}"

    def race(self, name: str) -> float:
        """Prints a row, and returns how many times sooner it was, or zero."""
        stride = protocol.LARGE_STRIDE if self.problem.name in LARGE_COURSES else 1
        trials = Trials(self.problem, self.batch_size, *CONTESTANTS[name], self.folder, stride)
        length = self.steps if name == BASELINE else self.steps // 2
        usual = OPTIMIZERS[trials.plan.optimizer].rate or 1
        place = tuning.tune(lambda rate: trials.ending(rate, length, 0).loss, usual)
        self.tuned[name], rate = (trials, place), tuning.rate_at(place)

        arrivals: list[protocol.Arrival] = []
        for seed in self.seeds:
            baseline, best = self.tuned[BASELINE]
            target = baseline.ending(tuning.rate_at(best), self.steps, seed)
            if name == BASELINE:
                arrivals.append(protocol.Arrival(self.steps, 0, target))
            else:
                rung = arrivals[-1].rung if arrivals else -2
                arrivals.append(
                    protocol.arrival(trials.ending, rate, self.steps, seed, target.loss, rung)
                )
            if arrivals[-1].steps == math.inf:
                loss = arrivals[-1].ending.loss
                print(f"{self.cells} | {name} | {rate:g} | missed | | | {loss:.4g} | | | |")
                return 0

        steps = round(geometric_mean(arrival.steps for arrival in arrivals))
        seconds = min(trials.seconds(rate, steps) for _ in range(3))
        if name == BASELINE:
            self.seconds = seconds
        endings = [arrival.ending for arrival in arrivals]
        held_out = " | ".join(
            f"{fmean(e.held_out[key] for e in endings):.4g}" if key in endings[0].held_out else ""
            for key in ("loss", "accuracy")
        )
        print(
            f"{self.cells} | {name} | {rate:g} | {steps:,} | {seconds:.2f} "
            f"| {self.seconds / seconds:.2f} | {fmean(e.loss for e in endings):.4g} | {held_out} "
            f"| {trials.compile_seconds:.1f} |",
            flush=True,
        )
        return self.seconds / seconds

    def study(self) -> str:
        """A row on what the pairs add, and on the range of good rates."""

        def by_seed(name: str) -> str:
            trials, rate = self.tuned[name][0], tuning.rate_at(self.tuned[name][1])
            return ", ".join(f"{trials.ending(rate, self.steps, s).loss:.4g}" for s in self.seeds)

        ours, adamw = (
            protocol.around(trials.ending, place, self.steps // 2)
            for trials, place in (self.tuned[OURS], self.tuned[BASELINE])
        )
        good = [protocol.good_rates(*x) for x in ((ours, ours), (ours, adamw), (adamw, adamw))]
        cells = *map(by_seed, VARIANTS), "yes" if math.isfinite(ours[-1]) else "no", *map(str, good)
        return f"{self.cells} | {' | '.join(cells)} |"
