import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.engine.simulated.cards import Card
from gpuenergy_magic.formats import saved
from gpuenergy_magic.measurement import result_of

SAMPLE = Path(__file__).parents[1] / "samples/measurement-v1.json"


def test_version_1_opens_whole():
    m = ge.load(SAMPLE)
    assert (m.simulated, m.complete, m.work.unit) == (True, False, "tokens")
    assert [phase.label for phase in m.phases] == ["load", "train"]
    assert m.gpus[1].energy_j is None
    assert json.loads(saved.encode(result_of(m))) == json.loads(SAMPLE.read_text())


def test_a_round_trip_keeps_figures_unknowns_and_any_text(simulate, tmp_path):
    simulate(Card(), Card("jetson"))
    with ge.measure("all") as m:
        ge.label('<b>"é"\n')
        ge.burn(0.1)
    m.save(tmp_path / "m.json")
    again = ge.load(tmp_path / "m.json")
    assert replace(result_of(again), gpus=[]) == replace(result_of(m), gpus=[])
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
def test_a_damaged_file_names_the_cause(change, cause):
    document = json.loads(SAMPLE.read_text())
    change(document)
    with pytest.raises(ge.GpuEnergyError, match=cause):
        saved.decode(json.dumps(document), "m.json")
