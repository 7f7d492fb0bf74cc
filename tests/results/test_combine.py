"""Copies, nested work, share groups and labels, through `total` and through a run log."""

import json
import threading
from dataclasses import replace
from math import nan

import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.devices.simulated.cards import Card
from gpuenergy_magic.measurement import result_of
from gpuenergy_magic.results.combine import combine
from gpuenergy_magic.results.cpu_energy import CpuResult
from gpuenergy_magic.results.usage import Energy
from gpuenergy_magic.system import clock
from tests.studies.test_total import SAMPLES, rank, steady


def train(steps=2):
    for _ in range(steps):
        ge.label("train")
        ge.burn(3)
        ge.count(400, "tokens")
        ge.label("eval")
        ge.burn(2, 0.3)
        ge.count(100, "tokens")


def labels_of(found):
    return {
        name: (pytest.approx(one.energy_j, rel=0.01), one.work and one.work.count)
        for name, one in found.by_label.items()
        if name
    }


def test_a_sum_has_no_interval_if_some_of_its_energy_has_none():
    known = Energy(energy_j=1.0, uncertainty_j=0.5, complete=True)
    assert vars(known + known) == {"energy_j": 2, "uncertainty_j": 1, "complete": True}
    assert vars(known + Energy()) == {"energy_j": 1, "uncertainty_j": 0.5, "complete": False}
    assert (known + Energy(energy_j=1.0)).uncertainty_j is None


def test_a_log_of_nested_measurements_is_its_total(fake_time, world, tmp_path):
    log = tmp_path / "e.log"
    with ge.measure(log=log, label="outer") as outer:
        with ge.measure(log=log, label="inner") as inner:
            train()
        ge.count(7, "tokens")
    for found in (ge.load(log), ge.total(log), ge.total(inner, outer), ge.total(log, inner)):
        assert (found.work.count, found.label, found.warning_codes[1:]) == (1007, "", [])
        assert found.energy_j == pytest.approx(outer.energy_j, rel=0.001)
        assert labels_of(found) == {
            k: (v.energy_j, v.work.count) for k, v in outer.by_label.items() if k
        }
    assert ge.load(log).by_label == ge.total(log).by_label
    assert ge.load(log).started_unix_s == outer.started_unix_s
    assert ge.total(inner).work.count == 1000


def test_nested_work_leaves_no_count_of_zero_under_another_label(fake_time, world):
    with ge.measure() as outer:
        ge.label("train")
        with ge.measure() as inner:
            ge.burn(1)
            ge.count(5, "tokens")
    labels = ge.total(outer, inner).by_label.items()
    assert {name: one.counts for name, one in labels if one.counts} == {"train": {"tokens": 5}}


@pytest.mark.parametrize("names", ["m.json m.csv", "m.csv e.log", "e.log m.json", "t.json m.csv"])
def test_copies_count_once_in_any_form(fake_time, world, tmp_path, names):
    with ge.measure(log=tmp_path / "e.log") as m:
        train(1)
    m.save(tmp_path / "m.json")
    m.save(tmp_path / "m.csv")
    ge.total(m).save(tmp_path / "t.json")
    total = ge.total(tmp_path / name for name in names.split())
    assert (total.energy_j, total.work.count) == (pytest.approx(m.energy_j), 500)
    assert (len(total.parts), total.warning_codes) == (1, ["given_twice"])


def test_a_rotated_log_counts_once(fake_time, world, tmp_path):
    with ge.measure(log=tmp_path / "e.log") as m:
        train()
    lines = (tmp_path / "e.log").read_text().splitlines(keepends=True)
    middle = len(lines) // 2
    (first := tmp_path / "1.log").write_text("".join(lines[:middle]))
    (second := tmp_path / "2.log").write_text("".join([lines[0], *lines[middle:]]))
    total = ge.total(first, second)
    assert (total.energy_j, total.work, total.complete) == (pytest.approx(m.energy_j), m.work, True)
    assert total.by_label["train"].work.count == 800


def test_the_export_of_a_log_with_attempts_is_a_copy_of_it(fake_time, world, tmp_path):
    for _ in range(2):
        with ge.measure(log=(log := tmp_path / "e.log")):
            ge.burn(1)
        clock.sleep(5)
    ge.load(log).save(export := tmp_path / "e.csv")
    total = ge.total(export, log)
    assert total.energy_j == pytest.approx(ge.load(log).energy_j)
    assert total.warning_codes == ["given_twice"]


def test_the_export_of_a_log_is_placed_in_time_around_its_waits(fake_time, world, tmp_path):
    def attempt():
        with ge.measure(log=log) as m:
            ge.burn(1)
        return m

    log, export = tmp_path / "e.log", tmp_path / "e.csv"
    attempt()
    with ge.measure() as in_the_wait:
        clock.sleep(5)
    second = attempt()
    ge.load(log).save(export)
    exported_j = ge.load(log).energy_j
    attempt()
    for others, energy_j in [
        ([export], exported_j),
        ([second], exported_j),
        ([in_the_wait], exported_j + in_the_wait.energy_j),
        ([log], ge.load(log).energy_j),
    ]:
        total = ge.total(export, *others)
        assert total.energy_j == pytest.approx(energy_j, rel=1e-3)
        assert "overlap_unknown" not in total.warning_codes


@pytest.mark.parametrize("name", ["e.log", "e.csv"])
def test_a_total_has_only_the_gpus_chosen_from_a_log(fake_time, simulate, tmp_path, name):
    simulate(Card(), Card())
    for _ in range(2):
        with ge.measure(gpus="all", log=tmp_path / "e.log"):
            clock.sleep(1)
        clock.sleep(5)
    ge.load(tmp_path / "e.log").save(tmp_path / "e.csv")
    one_gpu = ge.load(tmp_path / name, gpus=1)
    assert ge.total(one_gpu).energy_j == pytest.approx(one_gpu.energy_j)


def test_a_killed_log_keeps_each_labels_power_and_work(fake_time, world, tmp_path):
    with ge.measure(log=(log := tmp_path / "e.log")) as m:
        train()
        clock.sleep(8)
    lines = log.read_text().splitlines(keepends=True)
    log.write_text("".join(one for one in lines if '"ended":true' not in one))
    found = ge.load(log).by_label["train"]
    assert (found.complete, found.work.count) == (False, 800)
    assert found.mean_power_w == pytest.approx(m.by_label["train"].mean_power_w, rel=0.03)


def test_a_log_that_lost_a_heading_stays_incomplete_in_a_total(fake_time, world, tmp_path):
    with ge.measure(log=(log := tmp_path / "e.log")):
        ge.burn(1)
    log.write_text(log.read_text() + json.dumps(["lost", 1.0, None, None, []]) + "\n")
    assert (ge.load(log).complete, ge.total(log).complete) == (False, False)


def test_files_with_no_id_are_still_known_as_copies():
    log = ge.load(SAMPLES / "0.3.0/run-log.jsonl")
    saved = replace(result_of(log), id=None, attempts=[])
    saved = replace(saved, gpus=[replace(gpu, energy_j=gpu.energy_j + 1) for gpu in saved.gpus])
    assert len(ge.total(log, ge.Measurement(saved)).parts) == 1


def test_copies_that_hold_different_gpus_complete_each_other(fake_time, simulate, tmp_path):
    simulate(Card(), Card())
    with ge.measure("all") as m:
        train(1)
    m.save(path := tmp_path / "m.json")
    total = ge.total(ge.load(path, gpus=0), ge.load(path, gpus=1))
    assert (total.energy_j, total.work) == (pytest.approx(m.energy_j), m.work)


@pytest.mark.parametrize("name", ["m.json", "e.log", "e.csv"])
@pytest.mark.parametrize("choices", [([0, 1], [1, 2]), ([0], [1, 2]), ([2], [1], [0, 2])])
def test_no_gpu_is_lost_with_a_copy(fake_time, simulate, tmp_path, name, choices):
    """The first copy is of a log with two attempts. The others are of that log in any form."""
    simulate(Card(), Card(), Card())
    for gpus, duration_s in [([0], 3), ([0, 1, 2], 1)]:
        with ge.measure(gpus, log=(log := tmp_path / "e.log")):
            ge.burn(duration_s)
            ge.count(5, "steps")
        clock.sleep(5)
    whole = ge.load(log)
    whole.save(tmp_path / "m.json")
    whole.save(tmp_path / "e.csv")
    first, *others = choices
    copies = [ge.load(log, gpus=first), *(ge.load(tmp_path / name, gpus=own) for own in others)]
    for total in (ge.total(copies), ge.total(copies[::-1]), ge.total(ge.total(copies), copies[0])):
        assert total.energy_j == pytest.approx(whole.energy_j, rel=1e-3)
    assert ge.total(copies).work.count == (10 if 0 in first or name != "e.csv" else 5)


def test_a_complete_copy_does_not_hide_a_gpu_that_has_a_gap():
    good, gappy = result_of(steady(0, 1, id="m")), result_of(rank(0, [100, nan, 100, 100], 1))
    both = replace(good, gpus=good.gpus + gappy.gpus, energy_j=175, complete=False)
    total = ge.total(ge.Measurement(good), ge.Measurement(both))
    assert (total.energy_j, total.complete) == (175, False)


def test_boards_of_several_hosts_go_by_their_uuids_since_their_numbers_repeat():
    def names(*boards):
        results = [result_of(steady(0, 10, uuid=f"GPU-{host}{n}", host=host)) for host, n in boards]
        for result, (_, number) in zip(results, boards, strict=True):
            result.gpus[0] = replace(result.gpus[0], nvml_index=number)
        return [gpu.known_as for gpu in combine(results).gpus]

    assert names(("a", 0), ("a", 1)) == ["GPU 0", "GPU 1"]
    assert names(("a", 0), ("a", 1), ("b", 0)) == ["GPU-a0", "GPU-a1", "GPU-b0"]


def test_boards_whose_uuid_could_not_be_read_are_known_by_their_host():
    total = ge.total(steady(0, 10, uuid="GPU-unknown-0", host=host) for host in "aab")
    assert total.energy_j == 2000


@pytest.mark.parametrize(
    ("start_s", "host", "warns"),
    [(5, None, True), (5, "node1", True), (5, "node2", False), (10, None, False)],
)
def test_a_log_with_no_uuid_may_repeat_a_board_that_has_one(start_s, host, warns):
    total = ge.total(steady(0, 10), steady(start_s, 10, uuid="index-0", host=host))
    assert (total.energy_j, total.warning_codes) == (2000, ["overlap_unknown"] * warns)


def test_a_label_that_an_outer_measurement_hides_is_incomplete(fake_time, simulate):
    simulate(Card(), Card())
    trials = {"train": ge.measure(0), "eval": ge.measure(1)}
    ready, done = threading.Barrier(2), threading.Event()

    def trial(label):
        trials[label].start()
        ge.label(label)
        ready.wait(30)
        done.wait(30)

    with ge.measure("all") as outer:
        clock.sleep(0.1)
        for label in trials:
            threading.Thread(target=trial, args=[label]).start()
            ready.wait(30)
        ge.burn(2)
        for m in trials.values():
            m.stop()
        done.set()
    first = ge.total(outer, *trials.values())
    for total in (first, ge.total(first), ge.total(ge.total(trials), outer)):
        assert (total.energy_j, total.complete) == (pytest.approx(outer.energy_j), True)
        assert (total.by_label["train"].complete, total.warning_codes) == (False, ["labels_hidden"])
    assert (ge.total(trials).by_label["train"].complete, ge.total(trials).warnings) == (True, [])


def test_the_cpus_energy_is_a_lower_bound_if_a_part_lacks_it():
    cpu = CpuResult(name="package-0", kind="package", energy_j=50.0, complete=True)
    read = [steady(start_s, 1, cpus=[cpu], host_energy_j=50.0) for start_s in (0, 5)]
    assert "CPU: 100 J besides" in repr(ge.total(read))
    assert "CPU: at least 100 J besides" in repr(ge.total(*read, steady(10, 1)))


def request(name, start_s, duration_s, power_w):
    return steady(start_s, duration_s, power_w, id=name, share_group=name[0])


def test_a_moment_counts_once_among_share_groups():
    a1, a2, b1 = request("a1", 0, 4, 350), request("a2", 0, 4, 350), request("b1", 2, 4, 700)
    assert ge.total(a1, a2, a2).energy_j == 2800
    total = ge.total(a1, a2, b1)
    assert (total.energy_j, total.warning_codes) == (4200, ["share_groups_overlap"])
    assert ge.total(total).energy_j == 4200
    assert ge.total(a1, b1).energy_j == 700 + 2800
    assert ge.total(a1, a2, b1, steady(1, 2, 700)).energy_j == 4200


def test_the_series_of_a_sum_holds_its_energy_and_its_gaps():
    parts = [rank(0, [100, 200, nan, 400]), rank(0.75, [400, 500]), steady(60, 1)]
    (gpu,) = combine(map(result_of, parts)).gpus
    assert gpu.series.time_s[:6].tolist() == [0, 0.25, 0.5, 0.75, 1, 1.25]
    expected = [100, 200, nan, 400, 500, 100]
    assert gpu.series.corrected_w[:6] == pytest.approx(expected, nan_ok=True)
    assert (gpu.energy_j, gpu.complete) == (400, False)


def test_labels_are_cut_with_their_board_and_survive_saving(fake_time, simulate, tmp_path):
    simulate(Card(), Card())
    with ge.measure("all") as whole:
        first = ge.measure("all").start()
        train(1)
        second = ge.measure("all").start()
        train(1)
        ge.label("train")
        ge.burn(1)
        first.stop()
        train(1)
        second.stop()
    first.save(tmp_path / "first.json")
    second.save(tmp_path / "second.json")
    (total := ge.total(tmp_path.glob("*.json"))).save(saved := tmp_path / "total.json")
    expected = {k: (v.energy_j, v.work.count) for k, v in whole.by_label.items() if k}
    for found in (total, ge.load(saved), ge.total(saved), ge.total(saved, first)):
        assert labels_of(found) == expected
        assert sum(one.energy_j for one in found.by_label.values()) == pytest.approx(found.energy_j)
        assert found.by_label["train"].duration_s == pytest.approx(10, abs=0.05)
    assert "eval" in repr(total)


def test_nested_work_counts_once_however_many_labels_a_log_has(fake_time, world, tmp_path):
    with ge.measure(log=(log := tmp_path / "e.log")), ge.measure(log=log):
        for number in range(105):
            ge.label(f"step {number}")
            ge.burn(0.01)
            ge.count(1, "steps")
    counts = [one.work.count for name, one in ge.load(log).by_label.items() if name]
    assert counts == [1] * 105


def test_threads_on_one_gpu_add_up_without_their_warning(fake_time, world):
    with ge.measure() as whole:
        trials, ready = [ge.measure(), ge.measure()], threading.Barrier(3)

        def trial(m):
            m.start()
            ge.count(400, "samples")
            ready.wait(30)
            ready.wait(30)

        for m in trials:
            threading.Thread(target=trial, args=[m]).start()
        ready.wait(30)
        ge.burn(2)
        for m in trials:
            m.stop()
        ready.wait(30)
    total = ge.total(trials)
    assert (total.energy_j, total.work.count) == (pytest.approx(whole.energy_j, rel=0.01), 800)
    assert ("other_measurement" in trials[0].warning_codes, total.warnings) == (True, [])
    assert ge.total(*trials, whole).work.count == 800


def test_the_parts_of_a_rotated_log_are_joined_after_a_kill(fake_time, world, tmp_path):
    first, log = tmp_path / "e.log.1", tmp_path / "e.log"
    with ge.measure(log=log):
        ge.label("load")
        ge.burn(1)
        ge.count(1, "tokens")
        train(1)
        fake_time.follower.flush()
        log.rename(first)
        train()
        fake_time.follower.flush()
        (joined := tmp_path / "joined.log").write_text(first.read_text() + log.read_text())
        assert ge.total(log, first).by_label == ge.total(joined).by_label
        assert ge.total(log, first).by_label["load"].work.count == 1
        assert {"", "load"}.isdisjoint(ge.load(log).by_label)
