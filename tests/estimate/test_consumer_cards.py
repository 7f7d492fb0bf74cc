"""Cards whose sensor is refreshed seldom, whose counter loses energy, or with only a buffer."""

import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.devices.simulated.cards import Card, Sensor
from gpuenergy_magic.estimate.counter import CounterComparison, CounterLog, gain_of
from gpuenergy_magic.estimate.status_log import COLUMNS, StatusLog
from gpuenergy_magic.estimate.step_fit import FitOptions
from gpuenergy_magic.results.gpu_summary import correct_trace
from gpuenergy_magic.results.trace import TraceBuilder
from gpuenergy_magic.sensors.evidence import CounterEvidence
from gpuenergy_magic.sensors.profile_store import choose_profile
from gpuenergy_magic.sensors.readings import measured_period_s
from gpuenergy_magic.system.clock import now_s, sleep
from tests.estimate.synthetic import Rig
from tests.slurm_hooks.fast_rig import FastRig

TRACES = Path(__file__).parents[3] / "shared" / "traces"
needs_traces = pytest.mark.skipif(not TRACES.is_dir(), reason="the outside recordings are absent")


@pytest.fixture
def benchmarks(monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath / "benchmarks")


def burst(world, duration_s, rest_s=2.13):
    """Return a measurement, its error and its interval, both as shares of the true energy."""
    sleep(rest_s)
    with ge.measure() as m:
        start_s = now_s()
        ge.burn(duration_s)
    true_j = world.true_energy_j(0, start_s, now_s())
    return m, abs(m.energy_j / true_j - 1), m.uncertainty_j / true_j


def polled(period_s, poll_s, duration_s=20.0, step_w=0.001):
    """Polls of a steady 100 W, with noise, rounded to `step_w`."""
    time_s = np.arange(0.013, duration_s, poll_s)
    updates_w = np.random.default_rng(0).normal(100, 1, int(duration_s / period_s) + 1)
    return time_s, (updates_w[(time_s / period_s).astype(int)] / step_w).round() * step_w


@pytest.mark.parametrize("step_w", [0.001, 1.0], ids=["milliwatts", "whole watts"])
@pytest.mark.parametrize(("period_s", "poll_s"), [(0.1, 0.025), (0.25, 0.025), (0.5, 0.1)])
def test_the_period_is_measured_from_the_readings(period_s, poll_s, step_w):
    found_s = measured_period_s(*polled(period_s, poll_s, step_w=step_w), 0.1)
    assert found_s == pytest.approx(period_s, rel=0.03)


def test_slow_polls_and_a_load_with_two_levels_show_no_period():
    assert measured_period_s(*polled(0.1, 1.0), 0.1) is None
    time_s = np.arange(0, 20, 0.025)
    assert measured_period_s(time_s, 100 + 200 * (time_s % 1 < 0.5), 0.1) is None


@pytest.mark.parametrize(("source", "poll_s"), [("instant", 0.025), ("buffer", 0.02)])
def test_a_recording_that_is_thinned_keeps_its_period_and_its_window(source, poll_s):
    builder, profile = TraceBuilder("", "", max_points=50), choose_profile("T4", source, "580")
    builder.open_channel(source, profile, poll_s)
    builder.add_power(source, *polled(0.5, poll_s, duration_s=300))
    log, found = builder.build().channels[0].updates()
    assert log.thinned
    assert log.number[-1] == pytest.approx(600, abs=2)
    assert (found.period_s, found.window_s, found.kind) == (0.5, profile.window_s, "part_time")


@pytest.mark.parametrize(
    "case",
    [
        "no counter",
        "a counter that loses 13 ms a read",
        "a counter that is as slow",
        "a mean over all of it",
        "only the 1 s mean",
        "repeated in a buffer",
    ],
)
def test_bursts_on_a_sensor_that_is_refreshed_every_500_ms(benchmarks, case):
    from consumer_cards import score

    rows = score(f"500 ms, {case}", seed=100, bursts=6)
    errors_j = np.array([abs(row["energy_j"] - row["reference_j"]) for row in rows])
    assert np.median(errors_j / [row["reference_j"] for row in rows]) < 0.05
    assert (errors_j <= [row["uncertainty_j"] for row in rows]).all()
    assert [row["profile"].period_s for row in rows] == pytest.approx([0.5] * 6, abs=0.03)


def test_a_counter_that_was_read_between_two_slow_updates(benchmarks):
    from consumer_cards import score

    for row in (row for seed in (3, 4) for row in score("500 ms, a counter", seed)):
        assert abs(row["energy_j"] - row["reference_j"]) <= row["uncertainty_j"]


@pytest.mark.parametrize("rest_s", [2.03, 2.11, 2.2])
@pytest.mark.parametrize("sensor", [Sensor("mean", 0.25, 0.35), Sensor("lag", 0.5, 0.15, 0.04)])
def test_a_counter_that_adds_up_late_readings_does_not_pull_the_first_figure_low(
    fake_time, simulate, sensor, rest_s
):
    changes = {"average": sensor, "buffer": None, "counter": "readings"}
    _, error, interval = burst(simulate(Card("unknown", changes=changes)), 1.0, rest_s)
    assert error < min(interval, 0.1)


def test_a_counter_that_adds_up_slow_readings_is_not_taken_to_see_more(fake_time, simulate):
    changes = {"average": Sensor("mean", 0.25, 0.01), "buffer": None, "counter": "readings"}
    world = simulate(Card("unknown", changes=changes))
    for duration_s in (1.0, 0.5, 0.42, 0.56, 0.3, 0.47, 0.53, 0.44):
        m, _, _ = burst(world, duration_s)
    assert not m.gpus[0].trace.channels[0].counter_evidence.sees_more


def test_what_was_learnt_at_another_period_is_dropped(fake_time, simulate):
    quick = {"instant": Sensor("mean", 0.1, 0.1), "counter": "absent"}
    world = simulate(Card("rtx4070", changes=quick))
    assert [burst(world, 1.2)[0].gpus[0].profile for _ in range(13)][-1].provenance == "learnt"
    m, error, interval = burst(simulate(Card("rtx4070")), 1.2)
    assert m.gpus[0].profile.period_s == pytest.approx(0.5, abs=0.03)
    assert error < min(interval, 0.05)


def test_a_job_on_such_a_sensor():
    with FastRig([Card("rtx4070", read_loss_s=0.013)], time_limit_s=60) as rig:
        record = rig.fast_forward(1, 30, plan=lambda s: rig.world.add_load(0, s + 2, s + 27, 150))
        error_j = abs(record["energy_j"] - rig.true_energy_j(record))
        assert error_j <= min(record["uncertainty_j"], 0.02 * record["energy_j"])
        assert record["gpus"][0]["warning_codes"] == []


@pytest.mark.parametrize(("loss_s", "spared"), [(0.013, True), (0.0, False)])
def test_a_counter_that_loses_energy_is_read_once_a_second(fake_time, simulate, loss_s, spared):
    world = simulate(Card("rtx4090", changes={"buffer": None}, read_loss_s=loss_s))
    for duration_s in (0.3, 0.3, 0.3, 3.0, 0.3):
        m, error, interval = burst(world, duration_s)
        assert error <= interval
        assert "counter_disagrees" not in m.warning_codes
    assert (np.diff(m.gpus[0].trace.counter.time_s) > 0.99).all() == spared


@pytest.mark.parametrize("changes", [{}, {"instant": None, "counter": "absent"}])
def test_a_burst_that_ends_before_the_buffer_wakes(fake_time, simulate, changes):
    world = simulate(Card("rtx4090", changes=changes, slow_when_idle=(0.3, 1)))
    world.add_load(0, now_s() - 5, now_s() + 0.5, 200)
    with ge.measure():  # It finds the buffer at work.
        sleep(0.1)
    _, error, interval = burst(world, 0.3, rest_s=7.3)
    assert error < min(interval, 0.05)


def test_a_buffer_that_is_a_mean_gets_a_narrow_interval_once_it_is_learnt(fake_time, simulate):
    world = simulate(Card("rtx4090", changes={"buffer": Sensor("mean", 0.02, 0.1)}))
    for duration_s in (0.05, 0.1, 0.2, 0.4, 1.0) * 4:
        burst(world, duration_s)
    _, error, interval = burst(world, 0.1)
    assert error < interval < 0.08


@pytest.mark.parametrize(("model", "warned"), [("rtx4060", True), ("v100", False)])
def test_a_card_with_only_a_buffer_may_have_no_sensor(fake_time, simulate, model, warned):
    m, error, interval = burst(simulate(Card(model)), 1.0)
    assert error < interval
    assert ("only_buffer" in m.warning_codes) == warned
    assert ("about 5%" not in str(m)) == warned


def test_on_hopper_the_last_reading_is_in_within_50_ms(fake_time, simulate):
    simulate(Card())
    with ge.measure() as m:
        ge.burn(0.1)
    end_s = now_s()
    assert m.energy_j == pytest.approx(68, rel=0.01)
    assert now_s() - end_s < 0.05


@pytest.mark.parametrize("late_s", [0.0001, 0.002], ids=["quiet host", "busy host"])
def test_labels_of_10_ms_as_with_blocks(fake_time, simulate, late_s):
    world, chance = simulate(Card()), random.Random(7)
    with ge.measure() as m:
        start_s = now_s()
        for label, level in [("a", 1.0), ("b", 0.2), ("c", 0.6)] * 80:
            with ge.label(label):
                ge.burn(0.01, level)
                sleep(chance.expovariate(1 / late_s))
            sleep(chance.uniform(1e-5, 4e-5))
    for label in "abc":
        spans_s = [(start_s + p.start_s, start_s + p.end_s) for p in m.phases if p.label == label]
        true_j = sum(world.true_energy_j(0, *span_s) for span_s in spans_s)
        assert m.by_label[label].energy_j == pytest.approx(true_j, rel=0.05)
    assert m.gpus[0].series.corrected_w.min() > 73  # It idles at 75 W, with noise.
    assert all(m.peak_power_w >= one.mean_power_w for one in [*m.by_label.values(), *m.phases])
    assert all(phase.peak_power_w >= phase.mean_power_w for phase in m.phases)


@needs_traces
def test_a_metered_log_whose_readings_are_held_for_500_ms(benchmarks):
    from metered import held_intervals

    assert np.mean(held_intervals(TRACES / "metered" / "rtx3090-step", (0.1, 0.35))) >= 0.9


@needs_traces
def test_a_log_that_is_polled_too_seldom_to_show_its_period():
    folder = TRACES / "rtx3080ti-step"
    m = ge.load(folder / "log.csv", windows=folder / "windows.csv", gpu_name="RTX 3080 Ti")
    for phase in m.phases:
        assert abs(phase.energy_j - 350 * phase.duration_s) <= phase.uncertainty_j


@pytest.mark.parametrize("max_points", [50, 20_000], ids=["thinned", "whole"])
def test_a_buffer_that_repeats_a_known_sensor_gives_the_same_figure_in_a_long_run(max_points):
    rig, windows_s = Rig("t4", "buffer", [(20, 20.5, 1)], until_s=25), np.array([[20, 20.5]])
    stamps_s = np.arange(0.11, 25, 0.02)
    builder = TraceBuilder("", "", windows_s=windows_s, max_points=max_points)
    known = replace(choose_profile("T4", "average", "580"), provenance="learnt")
    builder.open_channel("buffer", known, known.period_s)
    builder.add_power("buffer", stamps_s, rig.power_w[np.searchsorted(rig.time_s, stamps_s) - 1])
    estimate = correct_trace(builder.build(), windows_s, FitOptions()).estimate
    assert estimate.energy_j[0] == pytest.approx(rig.true_j(20, 20.5), rel=0.01)


def test_a_burst_that_only_the_counter_saw_does_not_change_its_scale():
    rig, read_s = Rig("a100", "average", until_s=2), np.array([1.0, 1.2])
    counter = CounterLog(read_s, np.array([1000, 1000 + 0.2 * 60 + 20]), np.zeros(2))
    idle = StatusLog(np.zeros(1), np.zeros((1, len(COLUMNS))))
    earlier = CounterEvidence(scale_sum=3e4, scale_weight=3e4)
    new = CounterComparison(rig.log(), rig.profile, True, counter, idle).evidence(earlier, 1.05)
    assert gain_of(earlier + new) == gain_of(earlier)


def test_a_burst_that_one_reading_caught_the_end_of_is_inside_the_interval(simulate, fake_time):
    world = simulate(Card("rtx4070", changes={"counter": "absent"}))
    for number in range(6):
        burst(world, 1 + number / 7)
    for seen_s in (0.01, 0.02):  # The sensor watches the last 0.1 s of each 0.5 s.
        sleep(3 - now_s() % 0.5)
        with ge.measure() as m:
            start_s = now_s()
            sleep(0.1)
            ge.burn(0.3 + seen_s)
            sleep(1)
        true_j = world.true_energy_j(0, start_s, start_s + m.duration_s)
        assert 0.3 * true_j < true_j - m.energy_j < m.uncertainty_j


@pytest.mark.parametrize("gain", [1.0, 0.6], ids=["a large loss at each read", "a low scale"])
def test_a_loss_at_each_read_is_not_taken_for_a_scale(fake_time, simulate, gain):
    world = simulate(Card("rtx4070", read_loss_s=0.035 * (gain == 1), counter_gain=gain))
    _, errors, intervals = zip(*(burst(world, 1.1 + 0.05 * n) for n in range(8)), strict=True)
    assert np.median(errors) < 0.05
    assert all(np.less(errors, intervals))
