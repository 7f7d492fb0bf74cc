"""The same readings give the same figures through every front end, however they are cut."""

import json
import random
from collections import defaultdict
from dataclasses import fields
from functools import partial

import msgspec
import numpy as np
import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.devices.protocol import Pace
from gpuenergy_magic.devices.simulated.cards import Card
from gpuenergy_magic.results.running_total import RunningTotal
from gpuenergy_magic.results.summary import summarise
from gpuenergy_magic.results.trace import TraceBuilder
from gpuenergy_magic.results.usage import ADDING, Usage
from gpuenergy_magic.system.clock import now_s, sleep
from slurm_hooks.node import job_board
from slurm_hooks.node.job_totals import JobTotals
from slurm_hooks.node.state import Node
from slurm_hooks.node.state_files import BoardReadings, Handover
from slurm_hooks.site.gpu_mapping import HeldBoard
from slurm_hooks.site.job_request import read_request

START_S = 1000.537
NO_POWER = ("Samples", "PowerUsage", "FieldValues")
CARDS = {
    "buffer": Card(),
    "part-time": Card("a100", unsupported=["Samples"]),
    "slow": Card("k20"),
    "counter alone": Card(unsupported=NO_POWER),
}
each_card = pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)


@pytest.fixture
def measure(fake_time, simulate):
    """Irregular bursts of 20 to 80 ms between a second of rest at each end."""

    def measured(card, duration_s=14):
        world, chance = simulate(card), random.Random(0)
        sleep(START_S - now_s())
        with ge.measure() as m:
            start_s = now_s()
            sleep(1)
            while now_s() < start_s + duration_s - 1:
                ge.burn(chance.uniform(0.02, 0.08))
                sleep(chance.uniform(0.02, 0.08))
            sleep(1)
        return m, world.true_energy_j(0, start_s, start_s + m.duration_s)

    return measured


@pytest.fixture
def job_record(monkeypatch, tmp_path):
    """What Slurm's accounting makes of the readings that the test's one measurement was given."""
    rows, add_power = defaultdict(list), TraceBuilder.add_power

    def spy(builder, source, time_s, power_w):
        rows[source] += np.c_[time_s, power_w].tolist()
        add_power(builder, source, time_s, power_w)

    monkeypatch.setattr(TraceBuilder, "add_power", spy)
    monkeypatch.setattr(job_board, "PACE", Pace())
    return partial(record_of, tmp_path, rows)


def record_of(tmp_path, power_rows, m, folds_s=()):
    config = tmp_path / "gpuenergy.toml"
    config.write_text(f'version = 1\nstate_dir = "{tmp_path}"\naccounting_dir = "{tmp_path}"\n')
    node, trace = Node(str(config), "n1"), m.gpus[0].trace
    job = node.new_job(read_request({"SLURM_JOB_ID": "1", "SLURMD_NODENAME": "n1"}))
    job.start_s, job.gpus = 0.0, [HeldBoard(uuid=trace.uuid, name=trace.name, method="uuid")]
    readings = BoardReadings(
        trace.uuid,
        statuses=list(
            zip(
                trace.status.time_s.tolist(),
                trace.status.values.tolist(),
                strict=True,
            )
        ),
        counters=[
            (t, j, 0) for t, j in np.c_[trace.counter.time_s, trace.counter.energy_j].tolist()
        ],
        limits=trace.limits,
    )
    for channel in trace.channels[:1]:
        readings.power(channel.source, [(t - START_S, w) for t, w in power_rows[channel.source]])
    node.folder(job).mkdir()
    (node.folder(job) / "samples.jsonl").write_bytes(msgspec.json.encode(readings))
    Handover(0.0, [], {trace.uuid: 1.0}).save(node.folder(job))
    for fold_s in folds_s:
        JobTotals(node, job).fold(fold_s)
    job.end_s = m.duration_s
    return JobTotals(node, job).record().gpus[0]


def assert_same(figures, m, share_of_interval):
    assert figures.energy_j == pytest.approx(m.energy_j, abs=share_of_interval * m.uncertainty_j)
    assert figures.complete == m.complete
    for name in ("utilization_pct", "sm_clock_mhz", "peak_temperature_c", "power_throttled_s"):
        assert getattr(figures, name) == pytest.approx(getattr(m, name), abs=0.011), name


@each_card
def test_a_cell_is_within_its_interval(measure, card):
    m, true_j = measure(card)
    assert m.complete
    assert abs(m.energy_j - true_j) <= min(m.uncertainty_j, 0.02 * true_j)


@each_card
def test_a_job_has_the_figures_of_a_cell(measure, card, job_record):
    m, _ = measure(card)
    record = job_record(m)
    assert_same(record, m, 0.05)
    assert record.uncertainty_j == pytest.approx(m.uncertainty_j, rel=0.05)
    assert (record.source, record.warning_codes) == (m.gpus[0].source, m.warning_codes)


@each_card
def test_folding_a_job_changes_no_figure(measure, card, job_record):
    m, _ = measure(card, 40)
    assert_same(job_record(m, folds_s=(7, 18.3, 31)), m, 0.5)


@pytest.mark.parametrize("seed", range(4))
def test_any_cuts_of_sampled_power_add_up_to_the_whole(measure, seed):
    m, _ = measure(Card(unsupported=["TotalEnergyConsumption"]))
    total, trace = RunningTotal(), m.gpus[0].trace
    for cut_s in np.sort(
        np.random.default_rng(seed).uniform(0.5, m.duration_s - 0.5, 3 + 9 * seed)
    ):
        total.advance(trace, float(cut_s))
    total.advance(trace, m.duration_s, is_end=True)
    usage = total.usage()
    assert_same(usage, m, 1e-6)
    for name in ("uncertainty_j", "uncorrected_energy_j", "above_idle_energy_j", "mean_power_w"):
        assert getattr(usage, name) == pytest.approx(getattr(m, name), rel=1e-3), name


def test_a_running_total_does_not_grow(measure):
    m, _ = measure(Card(), 64)
    total, sizes = RunningTotal(), []
    for second in range(1, 65):
        total.advance(m.gpus[0].trace, second)
        sizes.append(len(msgspec.json.encode(total)))
    assert max(sizes[32:]) < 1.2 * max(sizes[:32])


def test_a_log_has_the_figures_of_a_cell(measure, tmp_path):
    m, _ = measure(Card(unsupported=["TotalEnergyConsumption"]))
    log = m.gpus[0].trace.channels[0].power
    rows = (f"{t!r},{w!r}" for t, w in np.c_[log.time_s, log.power_w].tolist())
    (tmp_path / "log.csv").write_text("\n".join(["time_s,power_w", *rows, ""]))
    window = (-log.time_s[0], m.duration_s - log.time_s[0])
    logged = ge.load(tmp_path / "log.csv", gpu_name="H100", source="buffer", windows=[window])
    assert logged.phases[0].energy_j == pytest.approx(m.energy_j, rel=1e-4)
    assert logged.phases[0].uncertainty_j == pytest.approx(m.uncertainty_j, rel=0.01)


@each_card
def test_a_shift_in_time_changes_nothing(measure, card):
    m, _ = measure(card, 4)
    shifted = summarise([m.gpus[0].trace.counted_from(-86400.0)], 86400, 86400 + m.duration_s)
    assert (shifted.energy_j, shifted.uncertainty_j) == pytest.approx(
        (m.energy_j, m.uncertainty_j), rel=1e-5
    )


@pytest.mark.parametrize(
    "card", [Card(), Card("rtx4090", unsupported=["Samples"])], ids=["h100", "rtx4090"]
)
def test_a_window_chosen_later_is_as_good_as_one_given_first(fake_time, simulate, tmp_path, card):
    simulate(card)
    with ge.measure() as plain, ge.measure() as labelled:
        sleep(1.013)
        ge.label("burst")
        ge.burn(0.1)
        ge.label("rest")
        sleep(1)
    first = labelled.phases[1]
    plain.save(tmp_path / "m.json")
    later = ge.load(tmp_path / "m.json", windows=[(first.start_s, first.end_s)])
    assert later.phases[0].energy_j == pytest.approx(first.energy_j, rel=1e-3)
    assert later.phases[0].uncertainty_j == pytest.approx(first.uncertainty_j, rel=0.02)
    assert later.energy_j == plain.energy_j


def test_a_file_without_a_trace_still_takes_windows(measure, tmp_path):
    m, _ = measure(Card(), 4)
    m.save(path := tmp_path / "m.json")
    document = json.loads(path.read_text())
    del document["gpus"][0]["trace"]
    path.write_text(json.dumps(document))
    halves = ge.load(path, windows=[(0, 2), (2, m.duration_s)]).phases
    assert sum(half.energy_j for half in halves) == pytest.approx(m.energy_j)


def test_every_figure_has_a_rule_for_adding_up():
    assert list(ADDING) == [field.name for field in fields(Usage)]
