from dataclasses import replace
from itertools import cycle, pairwise

import numpy as np
import pytest

from gpuenergy_magic.devices.simulated.cards import MODELS, Sensor
from gpuenergy_magic.estimate.correction import Channel
from gpuenergy_magic.estimate.counter import CounterLog
from gpuenergy_magic.estimate.step_fit import ranges_to_keep_s
from gpuenergy_magic.results.summary import summarise
from gpuenergy_magic.results.trace import Span, Trace
from gpuenergy_magic.sensors.power_log import PowerReducer
from gpuenergy_magic.sensors.profile_store import built_in_rules, choose_profile
from tests.estimate.synthetic import SENSORS, Rig


def awkward_case(seed):
    """Few or many readings, at any pace, with gaps; windows of any length, even outside them."""
    chance = np.random.default_rng(seed)
    rule = built_in_rules()[seed % len(built_in_rules())]
    count, interval_s = chance.choice([1, 2, 3, 8, 300]), chance.choice([0.005, 0.02, 0.1, 1, 30])
    spans_s = interval_s * chance.choice([1, 1.3, 0.01, 200], count, p=[0.8, 0.15, 0.03, 0.02])
    time_s = 1e5 + np.cumsum(spans_s)
    power_w = chance.choice([70.0, 70.2, 300.0, 690.0], count, p=[0.6, 0.2, 0.1, 0.1])
    edges_s = np.sort(chance.uniform(time_s[0] - 0.7, time_s[-1] + 0.7, 4))
    edges_s[2] = min(edges_s[1] + chance.choice([0, 1e-6, 0.01, 5]), edges_s[3])
    phases = [Span("", *edges_s[i : i + 2]) for i in range(3)]
    reducer = PowerReducer(
        interval_s=interval_s,
        update_s=None if "buffer" in rule.sources else rule.profile.period_s,
        keep_s=ranges_to_keep_s(
            rule.profile, np.array([edges_s[[0, -1]], *(phase[1:] for phase in phases)])
        ),
        max_points=chance.choice([10, 1000]),
    )
    reducer.add(time_s, power_w)
    read_s = np.linspace(edges_s[0], edges_s[-1], chance.choice([0, 2, 9]))
    counter = CounterLog(read_s, 150 * read_s, np.zeros(len(read_s)))
    channel = Channel(rule.sources[0], rule.profile, reducer.log())
    trace = Trace(uuid="", name="", channels=[channel], counter=counter)
    return [trace] * chance.choice([1, 2]), edges_s[0], edges_s[-1], phases


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(120))
def test_awkward_recordings_give_finite_figures_that_add_up_or_unknown(seed):
    result = summarise(*awkward_case(seed))
    if result.energy_j is None:
        assert not result.complete
        assert result.warnings
        return
    assert 0 < result.energy_j < np.inf
    assert 0 < result.uncertainty_j < np.inf
    assert result.peak_power_w * len(result.gpus) >= result.mean_power_w * 0.999
    assert sum(p.energy_j or 0 for p in result.phases) == pytest.approx(result.energy_j)
    assert result.complete or result.warnings


@pytest.mark.parametrize("mistaken_for", ["NVIDIA Z900", "RTX 4090", "Tesla K20c"])
@pytest.mark.parametrize("length_s", [0.05, 0.3, 0.6])
def test_a_burst_seen_by_a_sensor_faster_than_its_profile_gains_no_energy(mistaken_for, length_s):
    rig = Rig("h100", "buffer", [(6, 6 + length_s, 1)])
    profile = choose_profile(mistaken_for, "average", None)
    result = summarise([rig.trace(profile)], 2, 12)
    assert result.energy_j == pytest.approx(rig.true_j(2, 12), rel=0.02)
    assert result.peak_power_w < 1500


@pytest.mark.parametrize("true_window_s", [0.85, 1.0, 1.15])
def test_a_card_that_differs_from_its_generation_adjusts_the_profile(true_window_s, monkeypatch):
    sensor = Sensor("mean", 0.1, true_window_s)
    monkeypatch.setitem(MODELS, "odd", replace(MODELS["rtx4090"], average=sensor))
    for seed in range(3):
        rig = Rig("odd", "average", [(4, 9, 1)], seed)
        trace = rig.trace()
        result = summarise([trace], 4, 9, [Span("first half second", 4, 4.5)])
        assert result.gpus[0].profile.response_s == pytest.approx(true_window_s, abs=0.04)
        assert result.phases[0].energy_j == pytest.approx(rig.true_j(4, 4.5), rel=0.04)


@pytest.mark.parametrize("scale", [0.1, 1, 4])
@pytest.mark.parametrize(("model", "source"), SENSORS[::2] + SENSORS[3:4])
def test_a_label_on_every_step_neither_biases_nor_widens_the_total(model, source, scale):
    """Each label comes a little before its work, as in a real loop."""
    edges_s = 3 + scale * np.append(0, np.cumsum([0.012, 0.022, 0.043] * int(25 / scale)))
    steps = list(zip(pairwise(edges_s), cycle([0.1, 1, 0.7]), strict=False))
    rig = Rig(model, source, [(a + 0.002 * scale, b, share) for (a, b), share in steps], until_s=7)
    trace = rig.trace()
    plain = summarise([trace], 3, edges_s[-1])
    result = summarise([trace], 3, edges_s[-1], [Span("", *bounds_s) for bounds_s, _ in steps])
    assert result.energy_j == pytest.approx(plain.energy_j, abs=plain.uncertainty_j / 2)
    assert result.uncertainty_j < 1.5 * plain.uncertainty_j
    assert sum(phase.energy_j for phase in result.phases) == pytest.approx(result.energy_j)
    assert result.peak_power_w < 1.5 * rig.model.full_load_w
    held = [
        abs(phase.energy_j - rig.true_j(*bounds_s))
        <= phase.uncertainty_j
        <= 2000 * phase.duration_s
        for phase, (bounds_s, _) in zip(result.phases, steps, strict=True)
    ]
    assert np.mean(held) > 0.85


def test_a_sensor_slower_than_its_profile_is_not_taken_for_a_quick_one():
    for seed in range(5):
        rig = Rig("unknown", "average", [(4, 4.3, 1)], seed, until_s=5.1)
        rig.drop(0, 4)
        result = summarise([rig.trace()], 4, 4.3)
        assert abs(result.energy_j - rig.true_j(4, 4.3)) < result.uncertainty_j
        assert result.gpus[0].profile.response_s > 0.4


@pytest.mark.parametrize("length_s", [0.05, 0.2, 1.0])
@pytest.mark.parametrize(
    ("model", "source"), [("rtx4090", "average"), ("rtx4090", "instant"), ("unknown", "average")]
)
def test_a_burst_on_an_unnamed_card_is_inside_its_interval(model, source, length_s):
    cautious = choose_profile("", "average", None)
    for seed in range(3):
        rig = Rig(model, source, [(4, 4 + length_s, 1)], seed, until_s=9)
        trace = rig.trace(cautious)
        result = summarise([trace], 4, 4 + length_s)
        assert abs(result.energy_j - rig.true_j(4, 4 + length_s)) < result.uncertainty_j
        assert result.gpus[0].profile.provenance == "assumed"


def test_a_warning_is_given_once_with_the_gpus_that_it_concerns():
    losses = {"a": ["all", "some"], "b": ["all"], "c": ["some", "all"]}
    traces = [
        Trace(uuid=uuid, name="It", losses=[(0.5, text) for text in texts])
        for uuid, texts in losses.items()
    ]
    assert summarise(traces, 0, 1).warnings == [
        "The GPU stopped answering at 0.5 s. all",
        "a, c: The GPU stopped answering at 0.5 s. some",
        "It reports no power, so its energy is unknown.",
    ]
