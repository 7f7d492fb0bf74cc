"""A card teaches us its sensor through ordinary measurements. All of it is simulated."""

import json
import random
import shutil
from pathlib import Path

import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.devices.simulated.cards import Card, Sensor
from gpuenergy_magic.recording import selected_gpus as host
from gpuenergy_magic.sampler.client import forget_sampler
from gpuenergy_magic.sensors import profile_store
from gpuenergy_magic.sensors.profile_store import learnt_directory, recall, user_profile_directory
from gpuenergy_magic.system.clock import now_s, sleep

pytestmark = pytest.mark.usefixtures("fake_time")
SAMPLES = Path(__file__).parents[1] / "samples"
NAME, DRIVER = "Simulated NVIDIA Z900", "580"
QUICK, SLOW = Sensor("lag", 0.02, 0.03, 0.005), Sensor("mean", 0.02, 0.25, 0.01)


def card(sensor, counter="absent", **faults):
    return Card("unknown", changes={"buffer": sensor, "counter": counter}, **faults)


def burst(world, busy_s, rest_s=0.0):
    """A measurement whose result has been read, and its true energy."""
    sleep(2.013)
    with ge.measure() as m:
        start_s = now_s()
        ge.burn(busy_s)
        sleep(rest_s)
    assert m.complete
    return m, world.true_energy_j(0, start_s, start_s + m.duration_s)


def teach(world, count=5):
    for number in range(count):
        m, _ = burst(world, 0.6 + 0.037 * number)
    return m.gpus[0].profile


def as_a_new_process():
    forget_sampler()
    profile_store._known.clear()


@pytest.mark.parametrize(
    ("sensor", "kind"),
    [(QUICK, "lag"), (SLOW, "average"), (Sensor("mean", 0.1, 0.3, 0, 0.02), "average")],
)
def test_ordinary_measurements_find_the_sensor(simulate, sensor, kind):
    profile = teach(simulate(card(sensor)))
    assert (profile.provenance, profile.kind) == ("learnt", kind)
    assert profile.period_s == pytest.approx(sensor.period_s, rel=0.05)
    assert profile.response_s == pytest.approx(sensor.response_s, rel=0.15)
    true_lag_s = sensor.delay_s + sensor.response_s / (1 if kind == "lag" else 2)
    assert abs(profile.mean_lag_s - true_lag_s) < 2 * profile.timing_error_s


@pytest.mark.parametrize("model", ["a100", "b200", "rtx4090", "l4", "unknown"])
def test_the_very_first_second_needs_no_set_up(simulate, model):
    m, true_j = burst(simulate(Card(model)), 1)
    assert abs(m.energy_j - true_j) < m.uncertainty_j < 0.05 * true_j
    assert m.warnings == []


def test_the_next_process_starts_with_what_was_learnt(simulate):
    world = simulate(card(QUICK))
    first, _ = burst(world, 0.1)
    teach(world)
    as_a_new_process()
    assert host.select_gpus().profiles.popitem()[1].provenance == "learnt"
    m, true_j = burst(world, 0.1)
    assert abs(m.energy_j - true_j) < m.uncertainty_j < first.uncertainty_j / 2


def test_another_model_or_driver_starts_afresh(simulate):
    teach(simulate(card(QUICK)))
    assert recall(NAME, f"{DRIVER}.99", "buffer").trusted
    assert recall(NAME, "590.1", "buffer").profile is None
    assert recall("NVIDIA Z901", DRIVER, "buffer").profile is None


def test_it_is_dropped_when_the_readings_disagree(simulate):
    assert teach(simulate(card(QUICK)), 14).kind == "lag"
    as_a_new_process()
    world = simulate(card(SLOW))
    for busy_s in (0.1, 0.7, 0.15):  # not even the first is trusted to the old profile
        m, true_j = burst(world, busy_s)
        assert abs(m.energy_j - true_j) < m.uncertainty_j
    profile = teach(world)
    assert (profile.kind, profile.response_s) == ("average", pytest.approx(0.25, rel=0.1))


def test_one_odd_load_does_not_drop_it(simulate):
    world = simulate(card(QUICK))
    before = teach(world, 14)
    sleep(2)
    with ge.measure() as ramp:
        for level in (*range(1, 20), *range(20, 0, -1)):
            ge.burn(0.02, level / 20)
    assert ramp.complete
    assert burst(world, 0.1)[0].gpus[0].profile == before


def test_brief_loads_through_a_long_mean_do_not_teach_a_quick_sensor(simulate):
    world = simulate(card(Sensor("mean", 0.1, 1.0, 0, 0.02)))
    for _ in range(6):
        m, true_j = burst(world, 0.15, rest_s=2)
        assert abs(m.energy_j - true_j) < m.uncertainty_j
    assert not recall(NAME, DRIVER, "buffer").trusted


@pytest.mark.parametrize("whose", ["user", "site"])
def test_an_installed_profile_comes_first(simulate, monkeypatch, tmp_path, whose):
    world = simulate(card(QUICK))
    teach(world)
    monkeypatch.setattr(host, "SITE_PROFILE_DIRECTORY", tmp_path)
    directory = user_profile_directory() if whose == "user" else tmp_path
    directory.mkdir(parents=True, exist_ok=True)
    rules = json.loads((SAMPLES / "profile-rules-v1.json").read_text())
    rules["rules"][0]["gpu"] = "Z900"
    (directory / "mine.json").write_text(json.dumps(rules))
    assert burst(world, 0.5)[0].gpus[0].profile.name == "Site H100"


def test_a_measured_profile_is_left_alone(world):
    assert teach(world, 2).provenance == "measured"
    assert not learnt_directory().exists()


def test_a_home_that_cannot_be_written_is_no_error(simulate, monkeypatch, tmp_path):
    (tmp_path / "file").touch()  # root can write anywhere, but not below a file
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    world = simulate(card(QUICK))
    assert teach(world).provenance == "learnt"
    assert recall(NAME, DRIVER, "buffer").trusted
    assert burst(world, 0.1)[0].warnings == []


@pytest.mark.parametrize("content", [b"", b"\xff{", b'{"version": 1, "gpu": 3}', b"[" * 100_000])
def test_a_damaged_file_is_learnt_again(simulate, content):
    world = simulate(card(QUICK))
    teach(world, 1)
    (path := next(learnt_directory().glob("*buffer.json"))).write_bytes(content)
    as_a_new_process()
    assert teach(world).kind == "lag"
    assert json.loads(path.read_text())["settled"]


@pytest.mark.parametrize(
    "damage",
    [lambda file: file["steps"][0]["power_w"].pop(), lambda file: file.update(period_s=-1)],
    ids=["step", "period"],
)
def test_a_file_with_an_impossible_value_is_learnt_again(simulate, damage):
    world = simulate(card(QUICK))
    teach(world, 1)
    stored = json.loads((path := next(learnt_directory().glob("*buffer.json"))).read_text())
    damage(stored)
    path.write_text(json.dumps(stored))
    as_a_new_process()
    assert recall(NAME, DRIVER, "buffer").profile is None
    assert teach(world).kind == "lag"


def test_a_later_releases_file_is_left_as_it_is(simulate):
    world = simulate(card(QUICK))
    teach(world, 1)
    (path := next(learnt_directory().glob("*buffer.json"))).write_text('{"version": 2}')
    as_a_new_process()
    assert teach(world).provenance == "learnt"
    assert path.read_text() == '{"version": 2}'


def test_the_stored_sample_opens_and_is_built_on(simulate):
    learnt_directory().mkdir(parents=True)
    name = "simulated-nvidia-z900-driver-580-buffer.json"
    shutil.copy(SAMPLES / "learnt-sensor-v1.json", learnt_directory() / name)
    profile = burst(simulate(card(QUICK)), 0.5)[0].gpus[0].profile
    assert (profile.kind, profile.reference) == ("lag", "8 steps in power, driver 580")


def test_a_saved_result_never_changes(simulate, tmp_path):
    world = simulate(card(QUICK))
    m, _ = burst(world, 0.3)
    m.save(path := tmp_path / "m.json")

    def figures():
        loaded = [ge.load(path), ge.load(path, windows=[(0.1, 0.2)]).phases[0]]
        return [(one.energy_j, one.uncertainty_j) for one in (m, *loaded)], m.methods()

    before = figures()
    teach(world)
    assert figures() == before


@pytest.mark.parametrize("taught", [False, True])
@pytest.mark.parametrize("unsupported", [[], ["Samples"]], ids=["buffer", "polled"])
@pytest.mark.parametrize("model", ["a100", "b200", "rtx4090", "unknown"])
def test_steady_idle_power_has_a_narrow_interval(simulate, model, unsupported, taught):
    world = simulate(Card(model, unsupported=unsupported))
    if taught:
        teach(world, 1)
    m, true_j = burst(world, 0, rest_s=0.1)
    assert abs(m.energy_j - true_j) < m.uncertainty_j < 0.15 * true_j


def restless(world, seed):
    chance = random.Random(seed)
    sleep(2.013)
    with ge.measure() as m:
        start_s = now_s()
        while now_s() < start_s + 3:
            ge.burn(chance.uniform(0.01, 0.08))
            sleep(chance.uniform(0.01, 0.08))
    assert m.complete
    return m, world.true_energy_j(0, start_s, start_s + m.duration_s)


@pytest.mark.parametrize(("counter", "trusted"), [("true", True), ("readings", False)])
def test_a_counter_is_trusted_only_if_it_sees_what_the_samples_miss(simulate, counter, trusted):
    world = simulate(Card("a100", changes={"counter": counter}))
    for seed in range(6):
        m, true_j = restless(world, seed)
        assert abs(m.energy_j - true_j) < m.uncertainty_j
    assert m.gpus[0].counter.sees_more == trusted
    assert (m.uncertainty_j < 0.04 * true_j) == trusted


@pytest.mark.parametrize("faults", [{"counter": "readings"}, {"counter_gain": 0.9}])
def test_a_counter_that_is_late_or_off_scale_does_not_pull_a_short_burst_down(simulate, faults):
    world = simulate(card(SLOW, **{"counter": "true"} | faults))
    teach(world, 8)
    for busy_s in (0.05, 0.1, 0.13):
        m, true_j = burst(world, busy_s)
        assert abs(m.energy_j - true_j) < min(m.uncertainty_j, 0.08 * true_j)
