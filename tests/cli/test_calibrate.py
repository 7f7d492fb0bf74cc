"""The whole command, on simulated cards whose clock moves only when it is slept on."""

import json
import os
import random
import re
from pathlib import Path

import msgspec
import pytest
from click.testing import CliRunner

from gpuenergy_magic.cli import calibrate as command_module
from gpuenergy_magic.cli import scorecard
from gpuenergy_magic.cli.main import main
from gpuenergy_magic.devices.backends import open_backend
from gpuenergy_magic.devices.simulated.cards import Card
from gpuenergy_magic.devices.simulated.world import World
from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.sensors import bursts as record
from gpuenergy_magic.sensors import calibration as card
from gpuenergy_magic.sensors import profile_store as profiles
from gpuenergy_magic.system.clock import now_s, sleep

H100 = "NVIDIA H100 80GB HBM3"


class Host:
    """A simulated host, and the load that `calibrate` runs on it."""

    def __init__(self, directory, monkeypatch, cards):
        self.world = World.create(directory, cards)
        self.driver = open_backend(str(directory))
        self.loaded = []
        monkeypatch.setattr(command_module, "open_backend", lambda _setting: self.driver)
        monkeypatch.setattr(card, "BurnLoad", self._load_on)

    def _load_on(self, ordinal):
        self._gpu = ordinal
        return self

    def burst(self, start_s, end_s):
        self.world.add_load(self._gpu, start_s, end_s, 100)

    def start(self, pattern):
        self.loaded.append(self._gpu)
        self.world.add_context(self._gpu, os.getpid())
        self._bursts_s, time_s = [], now_s()
        for rest_s, length_s in pattern:
            self._bursts_s.append((time_s + rest_s, time_s := time_s + rest_s + length_s))
            self.burst(*self._bursts_s[-1])

    def bursts_s(self):
        return self._bursts_s

    def stop(self):
        pass


@pytest.fixture
def host(tmp_path, monkeypatch, fake_time):
    return lambda *cards: Host(tmp_path / "world", monkeypatch, cards)


def calibrate(*arguments):
    return CliRunner().invoke(main, ["calibrate", *arguments])


def saved_rules():
    rules, problems = profiles.installed_rules(profiles.user_profile_directory())
    assert not problems
    return rules


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("a100", {"instant": ("part_time", 0.101, 0.025, 0)}),
        ("rtx4090", {"instant": ("average", 0.1, 0.1, 0), "average": ("average", 0.1, 1, 0)}),
        ("v100", {"average": ("part_time", 0.02, 0.01, 0)}),
        ("k20", {"average": ("lag", 0.014, 0.84, 0)}),
        ("unknown", {"average": ("average", 0.1, 0.6, 0.05)}),
    ],
)
def test_it_finds_the_sensor_and_measurements_then_use_it(host, model, expected):
    world = host(Card(model)).world
    start_s = now_s()
    assert calibrate().exit_code == 0
    assert now_s() - start_s < 50
    assert '"limit"' not in (world.directory / "events.jsonl").read_text()
    for source, (kind, period_s, response_s, delay_s) in expected.items():
        name = world.models[0].name
        found = profiles.choose_profile(f"Simulated {name}", source, "580.1", saved_rules())
        assert (found.provenance, found.kind) == ("calibrated", kind)
        assert found.period_s == pytest.approx(period_s, rel=0.005)
        assert found.response_s == pytest.approx(response_s, rel=0.02, abs=0.0015)
        assert found.delay_s == pytest.approx(delay_s, abs=0.003)
        real = profiles.choose_profile(name, source, "580.1", saved_rules())
        assert real.provenance != "calibrated"


@pytest.mark.parametrize("model", ["t4", "a100"])
def test_a_buffer_that_repeats_each_update_gets_the_sensor_behind_it(host, model):
    sensor = host(Card(model)).world.models[0].buffer
    calibrate()
    found = next(rule.profile for rule in saved_rules() if rule.sources == ("buffer",))
    assert found.period_s == pytest.approx(sensor.period_s, rel=0.005)
    # The buffer dates an update only to within the time between its samples.
    assert found.response_s == pytest.approx(sensor.response_s, abs=sensor.stamp_s / 4)
    assert found.delay_s == pytest.approx(0, abs=sensor.stamp_s / 2)


def test_a_load_that_rises_slowly_does_not_spoil_a_measured_profile(host, tmp_path):
    simulated = host(Card("h100"))

    def burst(start_s, end_s):
        for late_s, power_w in ((0, 250), (0.004, 80), (0.1, 20)):
            simulated.world.add_load(0, start_s + late_s, end_s, power_w)

    simulated.burst = burst
    done = calibrate("--json", "--profile-dir", str(tmp_path / "site"))
    printed = json.loads(done.output[done.output.index("{") :])
    assert (printed["simulated"], saved_rules()) == (True, [])
    buffer = printed["gpus"][0]["sources"][0]
    known = profiles.choose_profile(H100, "buffer", "580")
    assert buffer["fitted"]["response_s"] + buffer["fitted"]["delay_s"] > known.mean_lag_s
    rules = profiles.read_rules(Path(printed["gpus"][0]["path"]))
    assert [rule.sources for rule in rules] == [("buffer",), ("instant",), ("average",)]
    for name in ("response_s", "delay_s", "timing_error_s", "counter_tick_s"):
        assert getattr(rules[0].profile, name) == getattr(known, name)


def test_the_timing_error_owns_up_to_jitter(host):
    simulated, chance = host(Card("t4")), random.Random(0)
    simulated.burst = lambda *edges_s: simulated.world.add_load(
        0, *(edge_s + 0.02 + chance.gauss(0, 0.008) for edge_s in edges_s), 50
    )
    done = calibrate()
    assert ("SIMULATED" in done.output, "fitted" in done.output) == (True, True)
    assert saved_rules()[0].profile.timing_error_s == pytest.approx(0.008, rel=0.35)


@pytest.mark.parametrize("fault", ["noise", "no response"])
def test_a_poor_fit_is_not_saved(host, fault):
    simulated = host(Card("t4", noise_w=15 if fault == "noise" else 0.3))
    if fault == "no response":
        simulated.burst = lambda start_s, end_s: None
    done = calibrate()
    assert (done.exit_code, "not saved" in done.output, saved_rules()) == (1, True, [])


@pytest.mark.parametrize(
    ("one", "spoil", "cause"),
    [
        (Card(), lambda world: world.add_context(0, os.getppid()), "busy: process"),
        (Card(), lambda world: world.add_load(0, 0, 1e6, 300), "busy: utilisation"),
        (Card(mig_instances=2), None, "MIG"),
        (Card("jetson"), None, "no power"),
    ],
)
def test_it_declines_before_any_load(host, one, spoil, cause):
    simulated = host(one)
    if spoil:
        spoil(simulated.world)
    done = calibrate()
    assert (done.exit_code, cause in done.output, simulated.loaded) == (1, True, [])


def test_a_process_that_arrives_meanwhile_spoils_it(host):
    simulated = host(Card("t4"))
    simulated.stop = lambda: simulated.world.add_context(0, os.getppid())
    assert ("Another process" in calibrate().output, saved_rules()) == (True, [])


def test_a_free_card_of_the_model_is_chosen_or_the_one_named(host):
    simulated = host(Card("t4"), Card("t4"), Card("t4"))
    simulated.world.add_context(0, os.getppid())
    assert [calibrate(*gpus).exit_code for gpus in ([], ["--gpus", "2"])] == [0, 0]
    assert simulated.loaded == [1, 2]


def test_the_real_load_runs_its_pattern_and_passes_on_a_failure(world, monkeypatch):
    monkeypatch.setattr(record, "_WARM_UP_S", 0.0)

    def run(pattern):
        load = record.BurnLoad(0)
        load.start(pattern)
        while (bursts_s := load.bursts_s()) is None:
            sleep(0.01)
        return bursts_s

    (start_s, end_s), _ = run([(0.01, 0.05), (0.01, 0.02)])
    above_idle_j = world.true_energy_j(0, start_s, end_s) - 75 * (end_s - start_s)
    assert above_idle_j == pytest.approx(605 * 0.05, rel=0.01)
    with pytest.raises(GpuEnergyError, match="burn"):
        run([(0.0, -1.0)])


def test_a_profile_saved_by_the_first_release_opens():
    rules = profiles.read_rules(Path(__file__).parents[1] / "samples" / "profile-1.json")
    assert profiles.choose_profile(H100, "buffer", "580.178.04", rules).provenance == "calibrated"
    assert profiles.choose_profile(H100, "buffer", "590.1", rules).provenance == "measured"


def test_the_scorecard_agrees_with_the_true_energy(host, tmp_path):
    simulated = host(Card("h100"))
    done = calibrate("--json", "--record", str(tmp_path / "card.json"))
    scores = json.loads(done.output[done.output.index("{") :])["gpus"][0]["scorecard"]
    assert [(one["length_s"], one["bursts"]) for one in scores] == [(0.02, 8), (0.1, 8), (1, 4)]
    assert all(one["error"] < one["interval"] < 0.2 for one in scores), scores
    recording = msgspec.json.decode(
        (tmp_path / "card.json").read_bytes(), type=record.SensorRecording
    )
    true_w = simulated.world.models[0].idle_w + 100
    for trials in (recording.trials[:8], recording.trials[8:16], recording.trials[16:]):
        assert scorecard._reference(trials, 100)[0] == pytest.approx(true_w, rel=0.02)


@pytest.mark.parametrize("seen", [[0] * 8, [0, 0, 4] * 3, [0.5] * 8], ids=["none", "some", "late"])
def test_a_counter_that_misses_bursts_is_no_reference(seen):
    trials = [record.Trial(0.02, 0.33, 0.35, [(0, 0), (0.3, 30), (0.6, 60 + 2 * x)]) for x in seen]
    assert scorecard._reference(trials, 100) is None


def test_the_scorecard_of_a_sensor_that_is_refreshed_every_500_ms(host):
    host(Card("rtx4070"))
    output = calibrate("--json").output
    *_, second = scores = json.loads(output[output.index("{") :])["gpus"][0]["scorecard"]
    assert all(one["error"] < one["interval"] < 2 for one in scores), scores
    assert second["error"] < 0.05


def test_the_error_is_unknown_without_a_counter(host):
    host(Card("k20"))
    output = calibrate().output
    assert "SIMULATED: Scorecard" in output
    assert re.search(r"20 ms +unknown +±[\d.]+% +unknown", output), output


def test_a_recording_is_small_and_names_nobody(host, tmp_path):
    simulated = host(Card("h100"))
    calibrate("--record", str(path := tmp_path / "card.json"))
    saved = json.loads(content := path.read_text())
    assert len(content) < 1e6
    assert list(saved["sources"]) == ["buffer", "instant", "average"]
    name, driver = simulated.driver.board(0).name, simulated.driver.version()
    texts = set(re.findall(r'"([^"]*)"(?!:)[,}]', content))
    assert texts == {"gpuenergy-sensor-recording", name, driver}
    assert saved["trials"][0]["counter"][0][1] == 0
    assert all(-3 < row[0] < 50 for rows in saved["sources"].values() for row in rows)


def test_a_recording_that_cannot_be_saved_is_refused_before_any_load(host, tmp_path):
    simulated = host(Card("t4"), Card("h100"))
    assert "no directory" in calibrate("--record", str(tmp_path / "absent" / "card.json")).output
    assert "--gpus" in calibrate("--record", str(tmp_path / "card.json")).output
    assert simulated.loaded == []
