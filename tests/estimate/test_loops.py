"""Labels that repeat are estimated together."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.devices.simulated.cards import Card
from gpuenergy_magic.report.timeline import timeline
from gpuenergy_magic.results.summary import summarise
from gpuenergy_magic.results.trace import Span
from gpuenergy_magic.system.clock import now_s
from tests.estimate.random_loops import START_S, loop, measured, random_case
from tests.estimate.synthetic import Rig

RECORDED = Path(__file__).parents[1] / "samples" / "h100-labels"
IN_LONG_STRETCHES_W = {"zeros": 514, "copy": 536, "thin": 218, "fp32": 642, "scan": 460}
THREE = {"forward": (0.007, lambda: [0.7]), "backward": (0.016, lambda: [1.0])}
THREE["update"] = (0.004, lambda: [0.2])


def three(duration_s=8.0, kinds=THREE, **options):
    return loop(kinds, duration_s, np.random.default_rng(1), **options)


def holds(result, true_j, times=1.0):
    labels = result.by_label.items()
    return [abs(one.energy_j - true_j[name]) <= times * one.uncertainty_j for name, one in labels]


@pytest.mark.parametrize("name", ["slow", "fast", "in-step"])
def test_loops_on_a_real_h100_give_the_powers_of_long_stretches(name):
    m = ge.load(
        RECORDED / f"{name}-buffer.csv",
        windows=RECORDED / f"{name}-windows.csv",
        gpu_name="NVIDIA H100 80GB HBM3",
        source="buffer",
        gpu_count=1,
    )
    assert len(m.by_label) >= 3
    for label, usage in m.by_label.items():
        # The references are rough: they moved by up to 5% as the card warmed.
        error = 0.15 if label == "thin" else 0.06
        assert usage.mean_power_w == pytest.approx(IN_LONG_STRETCHES_W[label], rel=error)
    assert m.peak_power_w < 700
    assert m.warnings == []


@pytest.mark.parametrize("uneven", [False, True])
@pytest.mark.parametrize(
    ("model", "source", "lengths_s"),
    [
        ("h100", "buffer", (0.003, 0.004)),
        ("h100", "buffer", (0.007, 0.02)),
        ("a100", "average", (0.007, 0.15)),
    ],
)
def test_the_interval_holds_and_labels_add_up(model, source, lengths_s, uneven):
    held = []
    for seed in range(100, 105):
        result, true_j = random_case(seed, model, source, lengths_s, uneven, duration_s=4)
        held += holds(result, true_j)
        assert sum(one.energy_j for one in result.by_label.values()) == pytest.approx(
            result.energy_j
        )
    assert np.mean(held) >= 0.8


def test_phases_labels_and_the_series_agree():
    result, true_j = measured(*three())
    series = result.gpus[0].series
    for label, usage in result.by_label.items():
        assert usage.energy_j == pytest.approx(true_j[label], rel=0.03)
        own = [phase for phase in result.phases if phase.label == label]
        assert (usage.count, usage.pooled) == (len(own), True)
        assert usage.energy_j == pytest.approx(sum(phase.energy_j for phase in own))
        part = series.between(own[40].start_s, own[40].end_s)
        assert part.corrected_w[:-1] @ np.diff(part.time_s) == pytest.approx(own[40].energy_j)
    assert result.warnings == []
    assert np.diff(series.time_s[series.is_reading == 1]) == pytest.approx(0.02)
    levels = timeline(result).below.panels[0]
    assert {line.name: line.y[0] for line in levels.lines} == {
        label: usage.mean_power_w for label, usage in result.by_label.items()
    }


def test_the_interval_covers_a_sensor_whose_timing_is_off():
    for late in (-1.5, 1.5):
        assert all(holds(*measured(*three(), late=late)))


def test_a_loop_in_step_with_the_sensor_says_so_and_is_widened():
    kinds = {"a": (0.012, lambda: [1.0]), "b": (0.004, lambda: [0.2]), "c": (0.004, lambda: [0.6])}
    in_step, true_j = measured(*three(kinds=kinds, jitter=0))
    drifting, _ = measured(*three(kinds=kinds, jitter=0.2))
    assert (in_step.warning_codes, drifting.warning_codes) == (["loop_in_step"], [])
    assert all(holds(in_step, true_j))
    assert abs(in_step.energy_j - sum(true_j.values())) < in_step.uncertainty_j
    assert in_step.by_label["b"].uncertainty_j > 2 * drifting.by_label["b"].uncertainty_j


def test_a_label_whose_power_is_not_steady_is_named_and_widened():
    chance = np.random.default_rng(0)
    kinds = THREE | {"backward": (0.016, lambda: [chance.choice([0.3, 1.0])])}
    result, true_j = measured(*three(kinds=kinds))
    assert result.warning_codes == ["label_unsteady"]
    assert 'of "backward" differs' in result.warnings[0]
    assert all(holds(result, true_j))
    steady = measured(*three())[0].by_label["backward"]
    assert result.by_label["backward"].uncertainty_j > 2 * steady.uncertainty_j


def test_a_slow_first_pass_and_a_lone_phase_do_not_disturb_the_loop():
    spans, loads = three(4)
    spans = [Span("forward", 0.5, START_S), *spans, Span("save", end_s := spans[-1].end_s, 8)]
    rig = Rig("h100", "buffer", [*loads, (end_s, 8, 0.1)], until_s=9)
    result = summarise([rig.trace()], 0.5, 8, spans)
    for label, usage in result.by_label.items():
        true_j = sum(rig.true_j(*span[1:]) for span in spans if span.label == label)
        assert usage.energy_j == pytest.approx(true_j, rel=0.03)
    assert not result.by_label["save"].pooled


def test_windows_with_gaps_and_around_others_are_pooled_too():
    spans, loads = three()
    rig = Rig("h100", "buffer", loads, until_s=12)
    windows = [Span("all", START_S, 11), *(span for span in spans if span.label != "forward")]
    found = summarise([rig.trace()], 2, 11.5, windows).by_label
    true_j = sum(rig.true_j(*span[1:]) for span in spans if span.label == "update")
    assert found["update"].energy_j == pytest.approx(true_j, rel=0.05)
    assert found["all"].energy_j == pytest.approx(rig.true_j(START_S, 11), rel=0.01)


def test_missing_readings_leave_labels_incomplete_and_phases_unknown():
    spans, loads = three()
    rig = Rig("h100", "buffer", loads, until_s=12)
    rig.drop(5, 7)
    result = summarise([rig.trace()], START_S, spans[-1].end_s, spans)
    assert [one.complete for one in result.by_label.values()] == [False] * 3
    assert sum(one.energy_j for one in result.by_label.values()) == pytest.approx(result.energy_j)
    assert {p.energy_j for p in result.phases if 2.1 < p.start_s < 3.9} == {None}


@pytest.mark.parametrize("names", [("a", "b"), None], ids=["two labels", "all different"])
@pytest.mark.parametrize("gpus", [1, 2])
def test_no_peak_is_higher_than_the_readings_support(names, gpus):
    kinds = {"a": (0.008, lambda: [1.0]), "b": (0.004, lambda: [0.15])}
    spans, loads = three(1.2, kinds, jitter=0.4)
    spans = spans if names else [span._replace(label=str(n)) for n, span in enumerate(spans)]
    rig = Rig("h100", "buffer", loads, until_s=5)
    result = summarise([rig.trace()] * gpus, START_S, spans[-1].end_s, spans)
    assert result.mean_power_w < result.peak_power_w < 1.05 * gpus * rig.model.full_load_w


@pytest.fixture(scope="module")
def many():
    return ge.Measurement(measured(*three(5, {n: (4e-4, THREE[n][1]) for n in THREE}))[0])


def test_very_many_phases_are_made_when_asked_for_and_act_as_a_list(many):
    phases = many.phases
    assert len(phases) == sum(one.count for one in many.by_label.values()) > 12_000
    assert (phases[1].label, phases[-1].end_s) == ("backward", many.duration_s)
    assert [phase.label for phase in phases[3:6]] == list(THREE)
    assert "forward ×4," in repr(many)
    assert phases.lazy
    with pytest.raises(IndexError):
        phases[len(phases)]
    copied = pickle.loads(pickle.dumps(many)).phases
    assert (copied + [None])[7] == phases[7]  # noqa: RUF005


def test_very_many_phases_are_saved_in_brief_and_open_again(many, tmp_path):
    many.save(path := tmp_path / "many.json")
    saved = json.loads(path.read_text())
    assert set(saved["phases"][5]) == {
        *("label", "start_s", "end_s", "energy_j", "uncertainty_j", "complete")
    }
    assert path.stat().st_size < 130 * len(many.phases)
    again = ge.load(path)
    assert again.by_label == many.by_label
    assert again.phases[5].energy_j == pytest.approx(many.phases[5].energy_j, abs=1e-6)


def test_labels_past_the_limit_share_an_entry():
    spans = [Span(f"step {n}", 3 + n * 2e-4, 3 + (n + 1) * 2e-4) for n in range(10_500)]
    rig = Rig("h100", "buffer", [(3, 6, 1)], until_s=7)
    result = summarise([rig.trace()], 3, spans[-1].end_s, spans)
    assert (len(result.by_label), result.by_label["(other labels)"].count) == (10_001, 500)
    assert sum(one.energy_j for one in result.by_label.values()) == pytest.approx(result.energy_j)
    assert (result.warning_codes, result.phases[-1].label) == (["labels_merged"], "step 10499")


@pytest.mark.parametrize("seed", range(3))
def test_the_interval_holds_where_a_label_ends_in_stalls_of_any_length(seed):
    chance, spans, loads, at_s = np.random.default_rng(seed), [], [], START_S
    for _ in range(200):
        for label, busy_s, share in (("a", 0.008, 1.0), ("b", 0.004, 0.15)):
            loads.append((at_s, at_s + busy_s, share))
            spans.append(Span(label, at_s, at_s := at_s + busy_s + chance.exponential(0.006)))
    assert all(holds(*measured(spans, loads)))


@pytest.mark.parametrize("model", ["a100", "rtx4090", "unknown"])
@pytest.mark.parametrize(
    ("passes", "steps"),
    [
        (20, [(0.113, 1.0), (0.108, 0.1)]),
        (6, [(0.012, 1.0), (0.31, 0.001)]),
        (250, [(0.0105, 1.0), (0.006, 0.15)]),
    ],
    ids=["alike in length", "rare and high", "too quick"],
)
def test_the_interval_holds_on_a_sensor_that_is_not_known_yet(
    fake_time, simulate, model, passes, steps
):
    world, chance, true_j = simulate(Card(model)), np.random.default_rng(0), {"a": 0.0, "b": 0.0}
    edges = []
    with ge.measure() as m:
        for _ in range(passes):
            for label, (length_s, level) in zip("ab", steps, strict=True):
                ge.label(label)
                start_s = now_s()
                ge.burn(length_s * chance.uniform(0.95, 1.05), level)
                edges.append((label, start_s, now_s()))
    world.refresh()
    for label, start_s, end_s in edges:
        true_j[label] += world.true_energy_j(0, start_s, end_s)
    # A 95% interval may miss one of nine cases narrowly, but none by three deviations.
    assert all(holds(m, true_j, times=1.5))


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_brief_phase_gives_no_label_a_higher_peak_than_the_whole(fake_time, simulate, gpus):
    simulate(*[Card()] * gpus)
    for step in range(20):
        with ge.measure("all") as m:
            ge.label("train")
            ge.burn(0.3 + 0.001 * step, 0.5)
            ge.label("eval")
            ge.burn(0.17, 0.8)
            ge.label("train")
            fake_time.sleep(0.0002)
            ge.label("save")
            ge.burn(0.001)
        peaks_w = [one.peak_power_w or 0 for one in (*m.phases, *m.by_label.values())]
        assert max(peaks_w) <= 1.001 * m.peak_power_w
        assert m.by_label["train"].peak_power_w > m.phases[0].mean_power_w - 1


def test_an_export_of_a_loop_opens_with_no_higher_peak(tmp_path):
    kinds = {"a": (0.008, lambda: [1.0]), "b": (0.004, lambda: [0.15])}
    m = ge.Measurement(measured(*three(1.2, kinds, jitter=0.4))[0])
    m.save(tmp_path / "m.csv")
    assert ge.load(tmp_path / "m.csv").peak_power_w <= m.peak_power_w
