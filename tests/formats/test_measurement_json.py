import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.devices.simulated.cards import Card
from gpuenergy_magic.measurement import result_of

SAMPLE = Path(__file__).parents[1] / "samples/measurement-v1.json"


def test_version_1_opens_whole():
    m = ge.load(SAMPLE)
    assert (m.simulated, m.complete, m.work.unit) == (True, False, "tokens")
    assert [phase.label for phase in m.phases] == ["load", "train"]
    assert m.gpus[1].energy_j is None


def test_what_the_first_release_left_implicit_is_filled_in(read):
    m = ge.load(SAMPLE.with_name("measurement-v1-live.json"))
    assert (m.origin, m.gpus[0].trace, m.warning_codes) == ("live", None, ["uncoded"] * 2)
    document = json.loads(SAMPLE.read_text()) | {"started_at": None}
    document["gpus"][0]["profile"]["name"] = "Cautious buffer"
    result = read(json.dumps(document))
    assert (result.origin, result.gpus[0].profile.cautious) == ("log", True)


def test_a_round_trip_keeps_figures_unknowns_and_any_text(fake_time, simulate, tmp_path):
    simulate(Card(), Card("jetson"))
    with ge.measure("all") as m:
        ge.label('<b>"é"\n')
        ge.burn(0.1)
    m.save(tmp_path / "m.json")
    again = ge.load(tmp_path / "m.json")
    first, second = (replace(result_of(one), gpus=[], notices=[]) for one in (m, again))
    assert first == second
    assert (again.warnings, again.warning_codes) == (m.warnings, ["no_power"])
    assert again.gpus[0].series.corrected_w == pytest.approx(m.gpus[0].series.corrected_w)
    assert np.isnan(again.gpus[1].series.raw_w).all()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda document: document.update(version=2), "version 2"),
        (lambda document: document.update(format="other"), "not a saved measurement"),
        (lambda document: document.update(energy_j="much"), r"\$.energy_j"),
        (lambda document: document["gpus"][0]["series"]["raw_w"].pop(), "differ in length"),
        (lambda document: document["gpus"][0]["series"].update(raw_w={}), "raw_w"),
    ],
)
def test_a_damaged_file_names_the_cause(read, change, cause):
    document = json.loads(SAMPLE.read_text())
    change(document)
    with pytest.raises(ge.GpuEnergyError, match=cause):
        read(json.dumps(document))


def test_a_file_from_before_by_label_and_the_memorys_power_opens_whole():
    path = Path(__file__).parents[1] / "samples" / "measurement-v1-trace-1.json"
    m = ge.load(path)
    first, train, last = m.phases
    assert m.by_label["load"].energy_j == pytest.approx(first.energy_j + last.energy_j)
    assert (m.by_label["load"].count, m.memory_energy_j) == (2, None)
    (again,) = ge.load(path, windows=[(train.start_s, train.end_s)]).phases
    assert again.energy_j == pytest.approx(train.energy_j, abs=train.uncertainty_j)
    assert again.sm_clock_mhz == train.sm_clock_mhz
