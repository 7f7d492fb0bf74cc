"""Pacing, on a made-up clock and a GPU whose work is queued."""

import numpy as np
import pytest

from gpuenergy_magic.sensors.profile_store import choose_profile
from gpuenergy_magic.studies import repeat
from gpuenergy_magic.studies.pooling import pool
from gpuenergy_magic.studies.repeat import make_plan


class Bench:
    """A card that draws 20% more in the first second of a load."""

    choice = None

    def __init__(self, run, execution_s, first_s=None, edge_j=1.0, noise=0.0, gpu="H100"):
        self.profiles = {"gpu": choose_profile(gpu, "buffer" if gpu == "H100" else "instant", "")}
        self.make_run, self.execution_s, self.first_s = run, execution_s, first_s
        self.edge_j, self.noise, self.random = edge_j, noise, np.random.default_rng(3)
        self.time_s = self.busy_until_s = 0.0
        self.executions = 0

    def launch(self):
        length_s = self.first_s if self.first_s and not self.executions else self.execution_s
        self.busy_until_s = max(self.busy_until_s, self.time_s) + length_s
        self.executions += 1

    def wait(self):
        self.time_s = max(self.time_s, self.busy_until_s)

    def sleep(self, duration_s):
        self.time_s += duration_s


class Run:
    def __init__(self, bench):
        self.bench, self.start_s, self.end_s = bench, None, None
        self.gain = 1 + bench.random.normal(0, bench.noise)

    def start(self):
        self.start_s = self.bench.time_s

    def stop(self):
        self.bench.wait()
        self.end_s = self.bench.time_s
        self.duration_s = self.end_s - self.start_s

    def result(self):
        duration_s, boosted_s = self.end_s - self.start_s, min(self.end_s, 1) - min(self.start_s, 1)
        energy_j = (500 * duration_s + 100 * boosted_s) * self.gain
        board = {"profile": self.bench.profiles["gpu"]}
        return self.bench.make_run(energy_j, duration_s, uncertainty_j=self.bench.edge_j, gpu=board)


@pytest.fixture
def pace(monkeypatch, run):
    def go(execution_s, *, number=None, runs=None, precision=None, budget_s=None, **card):
        bench = Bench(run, execution_s, **card)
        monkeypatch.setattr(repeat, "now_s", lambda: bench.time_s)
        monkeypatch.setattr(repeat, "wait_for_gpu", bench.wait)
        monkeypatch.setattr(repeat, "sleep", bench.sleep)
        monkeypatch.setattr(repeat, "Recording", lambda *_, **__: Run(bench))
        plan = make_plan(number, runs, precision, budget_s)
        made = repeat.Pacer(bench.launch, plan, bench, "", lambda progress: None)
        return repeat.take_turns([made], plan), made, bench

    return go


def test_a_fast_queued_body_is_looped_and_the_boost_is_left_out(pace):
    stopped, made, bench = pace(0.001)
    assert (stopped, len(made.runs), made.number) == ("precision", 3, 1000)
    assert pool(made.results(), True).energy_j.mean == pytest.approx(500)
    assert bench.time_s < 4.1


def test_fixed_counts_are_kept_exactly(pace):
    stopped, made, bench = pace(0.001, number=5, runs=4)
    assert (stopped, bench.executions, made.warm_up_s) == ("count", 20, 0)


def test_compiling_is_not_taken_for_the_bodys_time(pace):
    stopped, made, _ = pace(0.01, first_s=12.0)
    assert (stopped, made.number) == ("precision", 100)


def test_a_slow_body_is_warmed_up_once(pace):
    stopped, made, bench = pace(5.0)
    assert (stopped, len(made.runs), bench.executions) == ("precision", 3, 4)


def test_a_body_longer_than_the_budget_runs_once(pace):
    stopped, made, bench = pace(600.0)
    assert (stopped, len(made.runs), bench.executions) == ("budget", 1, 1)


def test_scatter_takes_more_runs_and_the_budget_ends_them(pace):
    stopped, made, _ = pace(0.01, noise=0.012)
    assert stopped == "precision"
    assert len(made.runs) > 3
    stopped, _, bench = pace(0.01, noise=0.2, budget_s=10)
    assert stopped == "budget"
    assert 8 < bench.time_s < 10.6


def test_error_at_the_edges_takes_longer_runs(pace):
    stopped, made, _ = pace(0.01, edge_j=15.0, gpu="RTX 4090")
    assert (stopped, len(made.runs)) == ("precision", 3)
    assert made.number > 300


def test_what_a_quick_sensor_misses_takes_a_cycle_of_shifted_starts(pace):
    stopped, made, _ = pace(0.01, edge_j=15.0)
    assert (stopped, len(made.runs), made.number) == ("precision", 5, 100)


def test_a_body_in_step_with_the_sensor_is_seen_all_through_its_cycle(pace):
    _, made, _ = pace(0.1, gpu="A100")
    phases_s = np.sort([run.start_s % 0.1 for run in made.runs])
    assert np.diff(phases_s, append=phases_s[0] + 0.1).max() <= 0.025


def test_an_interrupt_as_bodies_in_turns_start_longer_runs_loses_no_run(pace):
    *_, bench = pace(0.01, edge_j=15.0, gpu="RTX 4090")
    plan = make_plan()

    def interrupt_longer_runs(progress):
        if progress.startswith("Run 1 ") and "so far" in progress:
            raise KeyboardInterrupt

    pacers = [repeat.Pacer(bench.launch, plan, bench, n, interrupt_longer_runs) for n in "ab"]
    with pytest.raises(KeyboardInterrupt):
        repeat.take_turns(pacers, plan)
    assert [(len(pacer.runs), pacer.number) for pacer in pacers] == [(6, 100)] * 2
