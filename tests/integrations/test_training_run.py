"""What the callbacks share, on the fake clock. Ranks take turns, and a dict is their store."""

import contextvars
import pickle
import sys
from types import SimpleNamespace

import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.devices.simulated.cards import Card
from gpuenergy_magic.integrations import training_run
from gpuenergy_magic.integrations.training_run import TrainingRun
from gpuenergy_magic.measurement import recording_of
from gpuenergy_magic.system import clock


class Store(dict):
    set = dict.__setitem__

    def add(self, key, amount):
        self[key] = self.get(key, 0) + amount
        return self[key]

    def check(self, keys):
        return all(key in self for key in keys)

    def multi_get(self, keys):
        return [self[key] for key in keys]


@pytest.fixture
def store(fake_time, monkeypatch):
    store = Store()
    monkeypatch.setattr(training_run, "process_group_store", lambda: store)
    return store


def started(rank, gpus, ranks=2):
    run = TrainingRun(gpus, None)
    contextvars.Context().run(run.start, {}, rank, ranks)
    return run


def assert_the_next_checkpoint_has_both_boards(world, start_s, first, second):
    for run in (second, first):
        run.reach_step(1)
    true_j = sum(world.true_energy_j(gpu, start_s, clock.now_s()) for gpu in (0, 1))
    saved = first.for_checkpoint()
    assert (saved["gpu_energy_j"], saved["gpu_complete"]) == (pytest.approx(true_j, rel=0.02), 1)
    assert second.totals().saved == saved


@pytest.mark.parametrize("gpus", [(0, 1), ("all", "all")])
def test_a_checkpoint_on_one_rank_has_every_board_once(store, simulate, gpus):
    world, start_s = simulate(Card(), Card()), clock.now_s()
    first, second = started(0, gpus[0]), started(1, gpus[1])
    ge.burn(3.3, gpu=1)
    assert_the_next_checkpoint_has_both_boards(world, start_s, first, second)


def test_a_silent_rank_is_waited_for_once_and_makes_the_figure_incomplete(store, simulate):
    simulate(Card(), Card())
    first, second = started(0, 0), started(1, 1)
    ge.burn(2)
    waits_s = []
    for step in (1, 2):
        first.reach_step(step)
        before_s = clock.now_s()
        assert first.totals().logged["gpu_complete"] == 0
        waits_s.append(round(clock.now_s() - before_s))
    assert waits_s == [5, 0]
    second.reach_step(2)
    assert first.totals().logged["gpu_complete"] == 1


def test_reports_of_an_earlier_run_are_not_taken(store, simulate):
    simulate(Card(), Card())
    first, second = started(0, 0), started(1, 1)
    ge.burn(2, gpu=1)
    second.reach_step(9)
    first.start({}, 0, 2)
    ge.burn(1)
    final = first.finish().logged
    assert (final["gpu_energy_j"], final["gpu_complete"]) == (first.measurement.energy_j, 0)


@pytest.mark.parametrize("alone", [0, 1])
def test_ranks_find_each_other_after_a_run_that_only_one_measured(store, simulate, alone):
    world = simulate(Card(), Card())
    earlier = started(alone, alone)
    ge.burn(5, gpu=alone)
    earlier.finish()
    start_s, first, second = clock.now_s(), started(0, 0), started(1, 1)
    ge.burn(2)
    assert_the_next_checkpoint_has_both_boards(world, start_s, first, second)


def test_ranks_on_two_hosts_add_up_though_their_restart_counts_differ(store, world, monkeypatch):
    def on_host(rank):
        monkeypatch.setattr("socket.gethostname", lambda: f"node{rank}")
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(rank))
        return rank

    start_s, runs = clock.now_s(), {rank: started(on_host(rank), 0) for rank in (0, 1)}
    ge.burn(2)
    for rank in (1, 0):
        runs[on_host(rank)].reach_step(1)
    true_j = 2 * world.true_energy_j(0, start_s, clock.now_s())
    saved = runs[0].for_checkpoint()
    assert (saved["gpu_energy_j"], saved["gpu_complete"]) == (pytest.approx(true_j, rel=0.02), 1)
    assert saved["gpu_power_w"] == pytest.approx(2 * 680, rel=0.05)


def test_lost_counts_make_the_figures_incomplete(fake_time, world):
    run = TrainingRun(0, None)
    run.start({})
    ge.burn(2)
    ge.count(16, "tokens")
    assert run.totals().logged["gpu_complete"] == 1
    recording_of(run.measurement).marks.note_loss()
    for figures in (run.totals().logged, run.for_checkpoint(), run.finish().logged):
        assert figures["gpu_complete"] == 0


def test_a_store_that_fails_leaves_a_lower_bound(store, world, caplog):
    def fail(*_):
        raise RuntimeError("Connection reset by peer")

    run = started(1, 0)
    store.set = fail
    ge.burn(1)
    run.reach_step(1)
    final = run.finish().logged
    assert (final["gpu_energy_j"], final["gpu_complete"]) == (run.measurement.energy_j, 0)
    assert "Connection reset" in caplog.text


def test_a_checkpoint_in_the_first_moments_lacks_nothing(fake_time, world):
    run = started(0, 0, ranks=1)
    ge.burn(0.05)
    run.reach_step(1)
    saved = run.for_checkpoint()
    assert saved["gpu_complete"] == 1
    assert saved["gpu_energy_j"] >= 0.05 * 600


@pytest.mark.parametrize("busy_s", [2.0, 2.1, 2.2, 2.3])
def test_a_pause_before_a_checkpoint_is_not_taken_for_work(fake_time, world, busy_s):
    start_s, run = clock.now_s(), started(0, 0, ranks=1)
    ge.burn(busy_s)
    run.reach_step(1)
    clock.sleep(0.2)
    true_j = world.true_energy_j(0, start_s, clock.now_s())
    assert run.for_checkpoint()["gpu_energy_j"] == pytest.approx(true_j, rel=0.03)


def test_a_rank_measures_where_its_model_is(store, simulate, monkeypatch):
    world = simulate(Card(), Card(), Card())
    cuda = SimpleNamespace(
        is_initialized=lambda: True, device_count=lambda: 3, memory_reserved=lambda gpu: gpu == 1
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    run = started(0, None)
    ge.burn(2, gpu=2)
    run.stop()
    assert [gpu.uuid for gpu in run.measurement.gpus] == [world.uuid(1)]


@pytest.mark.parametrize(("later_gpu", "complete"), [(1, 1), (2, 0)])
def test_a_board_that_a_rank_takes_up_later_is_missed_unless_another_has_it(
    store, simulate, monkeypatch, caplog, later_gpu, complete
):
    simulate(Card(), Card(), Card())
    in_use = {0}
    cuda = SimpleNamespace(
        is_initialized=lambda: True, device_count=lambda: 3, memory_reserved=in_use.__contains__
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    first, second = started(0, None), started(1, 1)
    in_use.add(later_gpu)
    ge.burn(2, gpu=later_gpu)
    for run in (second, first):
        run.reach_step(1)
    assert first.totals().logged["gpu_complete"] == complete
    assert ("gpus=" in caplog.text) == (not complete)


def test_a_rank_that_cannot_be_measured_trains_on(fake_time, world, tmp_path, caplog):
    run = TrainingRun(None, tmp_path)
    run.start({})
    assert (run.finish().logged, run.measurement) == ({}, None)
    assert str(tmp_path) in caplog.text


def test_a_resumed_run_keeps_its_unit_whichever_it_counts_first(fake_time, world):
    saved = {}
    for counts in ({"samples": 2, "tokens": 1000}, {"tokens": 1000}, {"tokens": 9, "samples": 3}):
        run = TrainingRun(None, None)
        run.start(saved)
        ge.burn(1)
        for unit, amount in counts.items():
            ge.count(amount, unit)
        final, saved = run.finish().logged, run.for_checkpoint()
    assert (final["gpu_work"], final["gpu_complete"]) == (5, 1)
    assert final["gpu_energy_per_unit_j"] == final["gpu_energy_j"] / 5
    assert all(isinstance(value, float) for value in final.values())


def test_with_no_gpu_nothing_is_logged(fake_time):
    run = started(0, None, ranks=1)
    assert run.totals().logged == run.for_checkpoint() == run.finish().logged == {}


def test_a_running_callback_can_be_copied(fake_time, world):
    copy = pickle.loads(pickle.dumps(started(0, 0, ranks=1)))
    assert (copy.running, copy.measurement) == (False, None)
