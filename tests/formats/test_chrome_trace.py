"""The Chrome trace, and the memory's own energy."""

import gzip
import json

import numpy as np
import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.devices.simulated.cards import Card
from gpuenergy_magic.system.clock import sleep, wall_s
from tests.cli.commands import gpuenergy

LABEL = 'a "quoted"\n<label>'


@pytest.fixture
def burst(fake_time, world):
    """A measurement, and the wall clock's time at which its load began."""
    with ge.measure() as m:
        sleep(0.3)
        with ge.label(LABEL):
            began_s = wall_s()
            ge.burn(0.5)
        sleep(0.3)
    return m, began_s


def power_track(events):
    track = [e for e in events if e["name"] == "SIMULATED GPU 0 power"]
    return np.array([(e["ts"], e["args"]["W"]) for e in track]).T


def test_a_trace_holds_the_energy_and_the_phases(burst, tmp_path):
    m, _ = burst
    m.save_trace(tmp_path / "t.json")
    m.save(tmp_path / "t.trace")
    text = (tmp_path / "t.json").read_text()
    assert text == (tmp_path / "t.trace").read_text()
    events = json.loads(text)["traceEvents"]
    time_us, power_w = power_track(events)
    assert power_w[:-1] @ np.diff(time_us) / 1e6 == pytest.approx(m.energy_j, rel=1e-3)
    (phase,) = (event for event in events if event["name"] == LABEL)
    assert (phase["ts"], phase["dur"]) == (300_000, 500_000)
    assert phase["args"]["energy_j"] == m.phases[1].energy_j
    assert any(event["name"].endswith("SM clock") for event in events)


@pytest.mark.parametrize(("name", "base_s"), [("p.json", 1_690_000_000), ("p.json.gz", 0)])
def test_tracks_are_added_to_a_profilers_trace_on_its_clock(burst, tmp_path, name, base_s):
    m, began_s = burst
    kernel = {"ph": "X", "name": "gemm", "ts": (began_s - base_s) * 1e6, "dur": 5e5}
    document = {"traceEvents": [kernel], "schemaVersion": 1}
    document |= {"baseTimeNanoseconds": base_s * 10**9} if base_s else {}
    with (gzip.open if name.endswith("gz") else open)(tmp_path / name, "wt") as file:
        json.dump(document, file)
    m.save_trace(tmp_path / "both.json", tmp_path / name)
    both = json.loads((tmp_path / "both.json").read_text())
    assert (both["traceEvents"][0], both["schemaVersion"]) == (kernel, 1)
    time_us, power_w = power_track(both["traceEvents"])
    assert time_us[power_w > 400][0] == pytest.approx(kernel["ts"], abs=5)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"traceEvents": [{"ph": "X", "ts": 5}]}', "no events from the time"),
        ('{"other": 1}', "not a trace from torch.profiler"),
        (None, "Cannot read"),
    ],
)
def test_a_trace_that_does_not_fit_is_refused(burst, tmp_path, text, cause):
    if text:
        (tmp_path / "p.json").write_text(text)
    with pytest.raises(ge.GpuEnergyError, match=cause):
        burst[0].save_trace(tmp_path / "both.json", tmp_path / "p.json")
    assert not (tmp_path / "both.json").exists()


def test_a_measurement_whose_start_is_damaged_cannot_join_a_profilers_trace(burst, tmp_path):
    burst[0].save(path := tmp_path / "m.json")
    damage = {"started_unix_s": None, "started_at": "last Tuesday"}
    path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    (tmp_path / "p.json").write_text('{"traceEvents": [{"ph": "X", "ts": 5}]}')
    with pytest.raises(ge.GpuEnergyError, match="does not say when it began"):
        ge.load(path).save_trace(tmp_path / "both.json", tmp_path / "p.json")


@pytest.mark.frameworks
def test_an_operator_of_the_real_profiler_lies_within_its_label(world, tmp_path):
    import torch

    with torch.profiler.profile() as profiler, ge.measure() as m:
        sleep(0.05)
        with ge.label("product"):
            sleep(0.005)
            torch.ones(8, 8) @ torch.ones(8, 8)
            sleep(0.005)
    m.save_trace(tmp_path / "both.json", profiler)
    events = {e["name"]: e for e in json.loads((tmp_path / "both.json").read_text())["traceEvents"]}
    assert 0 < events["aten::mm"]["ts"] - events["product"]["ts"] < events["product"]["dur"]


def test_a_run_writes_a_trace_and_a_repeat_refuses_before_it_runs(world, tmp_path):
    assert gpuenergy("run", "--save", tmp_path / "t.trace", "true").returncode == 0
    assert json.loads((tmp_path / "t.trace").read_text())["traceEvents"]
    refused = gpuenergy("run", "--repeat", 2, "--save", tmp_path / "r.trace", "echo", "ran")
    assert (refused.returncode, refused.stdout) == (125, "")


def test_the_memorys_energy_is_given_only_where_it_is_known(fake_time, simulate):
    for model, share in (("h100", pytest.approx(0.2, rel=0.03)), ("a100", None)):
        simulate(Card(model))
        with ge.measure() as m:
            ge.label("brief")
            sleep(1)
            ge.label("long")
            ge.burn(5)
        assert (m.memory_energy_j and m.memory_energy_j / m.energy_j) == share
        assert m.phases[0].memory_energy_j is None
        assert ("went to the GPU" in m._repr_html_()) == (model == "h100")
