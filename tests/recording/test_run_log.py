import errno
import fcntl
import json
import os
import signal
import socket
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import gpuenergy_magic as ge
from gpuenergy_magic.cli.main import main
from gpuenergy_magic.devices.simulated.cards import Card
from gpuenergy_magic.measurement import recording_of, result_of
from gpuenergy_magic.recording import attempt_log
from gpuenergy_magic.system import clock
from tests.cli.commands import eventually, gpuenergy, python
from tests.powercap import Powercap

SAMPLE = Path(__file__).parents[1] / "samples/run-log-1.jsonl"


@pytest.fixture
def log(tmp_path):
    return tmp_path / "run.log"


def true_j(world, m, until_s=None, gpu=0):
    window = recording_of(m)
    return world.true_energy_j(gpu, window.start_s, until_s or window.end_s)


@pytest.mark.parametrize("model", ["h100", "a100", "rtx4090", "k20"])
def test_a_log_has_the_figures_of_its_measurement(fake_time, simulate, log, model):
    simulate(Card(model))
    with ge.measure(log=log, label="é\n") as m:
        for name, level in (("load", 0.2), ("train", 1.0), ("eval", 0.6)):
            ge.label(name)
            ge.burn(11, level)
            ge.count(100, "tokens")
    logged = ge.load(log)
    assert (logged.complete, logged.simulated, logged.label) == (True, True, "é\n")
    assert (logged.work, logged.host, logged.started_at) == (m.work, m.host, m.started_at)
    assert logged.duration_s == pytest.approx(m.duration_s, abs=1e-4)
    assert (logged.energy_j, logged.uncertainty_j) == (m.energy_j, m.uncertainty_j)
    assert (logged.id, logged.started_unix_s) == (m.id, m.started_unix_s)
    assert logged.by_label == m.by_label
    assert logged.gpus[0].power_limit_w == m.gpus[0].power_limit_w
    assert [phase.label for phase in logged.phases] == ["load", "train", "eval"]
    for ours, theirs in zip(logged.phases, m.phases, strict=True):
        assert abs(ours.energy_j - theirs.energy_j) < ours.uncertainty_j + theirs.uncertainty_j
    assert logged.phases[1].uncertainty_j < 0.08 * logged.phases[1].energy_j


def test_wherever_the_file_ends_it_opens_as_a_lower_bound(fake_time, world, log, tmp_path):
    moments = []
    with ge.measure(log=log) as m:
        for step in range(30):
            ge.burn(0.83, 1.0 if step % 7 < 4 else 0.1)
            fake_time.follower.flush()
            moments.append((clock.now_s(), log.read_bytes()))
    cut = tmp_path / "cut.log"
    for time_s, content in moments:
        cut.write_bytes(content)
        logged = ge.load(cut)
        assert (logged.complete, logged.warning_codes) == (False, ["log_unfinished"])
        earlier_s = max(time_s - 3.5, recording_of(m).start_s)
        assert true_j(world, m, earlier_s) <= (logged.energy_j or 0) <= true_j(world, m, time_s)
    assert "at least" in repr(logged)
    for size in range(content.index(b"\n"), len(content), 97):
        cut.write_bytes(content[:size])
        assert (ge.load(cut).energy_j or 0) <= logged.energy_j


def test_attempts_add_up_and_the_wait_between_them_is_left_out(fake_time, world, log, tmp_path):
    attempts = []
    for level in (1.0, 0.5):
        with ge.measure(log=log) as m:
            ge.label("train")
            ge.burn(6, level)
            ge.count(5, "steps")
        attempts.append(m)
        clock.sleep(3600)
    logged = ge.load(log)
    assert logged.energy_j == pytest.approx(sum(true_j(world, m) for m in attempts), rel=0.002)
    assert logged.duration_s == pytest.approx(12, abs=0.01)
    assert (logged.complete, logged.work.count, len(logged.gpus)) == (True, 10, 1)
    assert sum(phase.energy_j for phase in logged.phases) == pytest.approx(logged.energy_j)
    assert [one.started_at for one in logged.attempts] == [m.started_at for m in attempts]
    for suffix in (".json", ".csv", ".html", ".svg"):
        logged.save(tmp_path / f"saved{suffix}")
    again = ge.load(tmp_path / "saved.json")
    assert [one.energy_j for one in again.attempts] == [one.energy_j for one in logged.attempts]


def test_ranks_with_one_name_count_each_board_once(fake_time, simulate, log):
    world = simulate(Card(), Card())
    first = ge.measure(0, log=log).start()
    ge.burn(4)
    second, third = (ge.measure(gpus, log=log).start() for gpus in ("all", 1))
    ge.burn(5, 0.5)
    first.stop()
    third.stop()
    ge.burn(3, gpu=1)
    second.stop()
    end_s = recording_of(second).end_s
    logged = ge.load(log)
    boards_j = [true_j(world, first, end_s), true_j(world, second, gpu=1)]
    assert [gpu.energy_j for gpu in logged.gpus] == pytest.approx(boards_j, rel=0.02)
    assert logged.duration_s == pytest.approx(end_s - recording_of(first).start_s, abs=0.01)
    assert (logged.complete, len(logged.attempts)) == (True, 3)


def test_each_socket_counts_once_too(fake_time, world, log):
    Powercap(world, fake_time)
    with ge.measure(log=log):
        clock.sleep(5)
        assert ge.load(log).complete is False
        later = ge.measure(log=log).start()
        clock.sleep(5)
    clock.sleep(5)
    later.stop()
    logged = ge.load(log)
    assert logged.host_energy_j == pytest.approx(330 * logged.duration_s, rel=0.005)
    assert logged.attempts[1].host_energy_j == pytest.approx(later.host_energy_j, rel=0.005)


@pytest.mark.parametrize("last_s", np.arange(0.9, 3.6, 0.3).round(1))
def test_a_label_that_both_the_follower_and_the_end_write_is_one_phase(
    fake_time, world, log, last_s
):
    with ge.measure(log=log):
        for name, duration_s in (("train", last_s), ("eval", last_s)):
            ge.label(name)
            ge.burn(duration_s)
        fake_time.follower.flush()
    assert [phase.label for phase in ge.load(log).phases] == ["train", "eval"]


def test_a_log_keeps_the_factors_of_its_time(fake_time, world, log, monkeypatch):
    monkeypatch.setenv("GPUENERGY_PRICE_PER_KWH", "0.25")
    with ge.measure(log=log), ge.measure(share=True) as request:
        ge.burn(1)
    monkeypatch.setenv("GPUENERGY_PRICE_PER_KWH", "9")
    for m in (ge.load(log), request):
        assert m.cost == pytest.approx(0.25 * m.energy_kwh)


def test_the_limit_is_the_one_of_its_own_time(fake_time, world, log):
    with ge.measure():
        ge.burn(1)
        world.set_limit(0, 500)
        ge.burn(1)
        with ge.measure(log=log):
            ge.burn(12)
            world.set_limit(0, 400)
            ge.burn(12)
    limit = ge.load(log).gpus[0].power_limit_w
    assert (limit.start, limit.end, len(limit.changes)) == (500, 400, 1)


def test_a_card_with_only_a_counter_is_logged(fake_time, simulate, log):
    world = simulate(Card(unsupported=["PowerUsage", "FieldValues", "Samples"]))
    with ge.measure(log=log) as m:
        ge.burn(100)
    logged = ge.load(log)
    assert (logged.complete, logged.gpus[0].source) == (True, "counter")
    assert logged.energy_j == pytest.approx(true_j(world, m), rel=0.005)
    assert log.read_text().count('"format"') < 14


def test_a_heading_that_comes_late_replaces_no_newer_one(log):
    lines = SAMPLE.read_text().splitlines(keepends=True)
    log.write_text("".join([*lines, lines[0]]))
    assert ge.load(log).energy_j == ge.load(SAMPLE).energy_j


def test_total_counts_a_boards_time_once_over_logs_and_results(fake_time, world, log):
    with ge.measure() as whole:
        for level in (1.0, 0.3):
            with ge.measure(log=log):
                ge.burn(5, level)
            clock.sleep(2)
    assert ge.total([log]).energy_j == pytest.approx(ge.load(log).energy_j)
    assert ge.total([log, whole]).energy_j == pytest.approx(whole.energy_j, rel=0.002)


def test_only_the_gpus_that_were_used_count_and_from_the_start(fake_time, simulate, log):
    world = simulate(*[Card()] * 3)
    with ge.measure(log=log) as m:
        clock.sleep(6)
        ge.burn(6, gpu=1)
        ge.burn(6, gpu=2)
    logged = ge.load(log)
    assert [gpu.uuid for gpu in logged.gpus] == [world.uuid(1), world.uuid(2)]
    assert logged.energy_j == pytest.approx(m.energy_j, rel=0.002)


def test_a_gap_in_the_readings_is_in_the_log(fake_time, simulate, log):
    world = simulate(Card(unsupported=["TotalEnergyConsumption"]))
    with ge.measure(log=log) as m:
        world.add_fault("lost", start_s=clock.now_s() + 5, end_s=clock.now_s() + 20)
        ge.burn(30)
    logged = ge.load(log)
    assert (logged.complete, np.isnan(logged.gpus[0].series.corrected_w).any()) == (False, True)
    assert {"gap", "gpu_lost"} <= set(logged.warning_codes)
    assert logged.energy_j == pytest.approx(m.energy_j, rel=0.01)


def test_a_flood_of_labels_does_not_swell_the_log(fake_time, world, log):
    with ge.measure(log=log) as m:
        for step in range(400):
            ge.label(f"step {step}")
            ge.burn(0.025)
        ge.label("save")
        clock.sleep(8)
    logged = ge.load(log)
    assert max(logged.phases[:-1], key=lambda phase: phase.duration_s).label == "(many labels)"
    assert logged.phases[-1].label == "save"
    assert len(log.read_text().splitlines()) < 40
    assert logged.energy_j == pytest.approx(m.energy_j, rel=0.002)


def test_a_label_that_every_rank_gives_is_one_phase_of_a_killed_log(fake_time, world, log):
    with ge.measure(log=log):
        for name in ("train", "eval", "train"):
            for _rank in range(8):
                ge.label(name)
                ge.burn(0.002)
                ge.count(10, "tokens")
            ge.burn(6)
        fake_time.follower.flush()
        killed = ge.load(log)
    assert [phase.label for phase in killed.phases] == ["train", "eval", "train"]
    assert [one.work.count for one in killed.by_label.values()] == [160, 80]


def test_a_disk_that_was_full_loses_nothing(fake_time, world, log, monkeypatch):
    write = os.write

    def half_then_full(descriptor, data):
        if os.readlink(f"/proc/self/fd/{descriptor}") == str(log):
            return write(descriptor, data[: len(data) // 2])
        return write(descriptor, data)

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", half_then_full)
        m = ge.measure(log=log).start()
        ge.burn(8)
        fake_time.follower.flush()
        assert not log.read_text().endswith("\n")
    ge.burn(2)
    m.stop()
    logged = ge.load(log)
    assert (logged.complete, logged.warning_codes, m.warnings) == (True, ["log_damaged"], [])
    assert logged.energy_j == pytest.approx(m.energy_j, rel=0.002)


@pytest.mark.parametrize(("fault", "words"), [("full", "No space"), ("stalled", "not answer")])
def test_a_bad_disk_is_only_a_warning(fake_time, world, log, monkeypatch, caplog, fault, words):
    monkeypatch.setattr(attempt_log, "_DISK_WAIT_S", 0.2)
    log.symlink_to("/dev/full") if fault == "full" else os.mkfifo(log)
    with ge.measure(log=log) as m:
        ge.burn(6)
        assert m.read()["age_s"] < 0.5
    assert (m.complete, m.warning_codes) == (True, ["log_not_written"])
    assert words in m.warnings[0]
    assert words in caplog.text


def test_an_exit_handler_that_can_start_no_thread_ends_the_log(fake_time, world, log, monkeypatch):
    def refuse(_thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    with ge.measure(log=log) as m:
        ge.burn(1)
        monkeypatch.setattr("threading.Thread.start", refuse)
    assert (m.warning_codes, ge.load(log).complete) == ([], True)
    assert ge.load(log).energy_j == pytest.approx(m.energy_j)


def test_a_log_that_is_removed_meanwhile_is_begun_again(fake_time, world, log):
    with ge.measure(log=log) as m:
        ge.burn(20)
        fake_time.follower.flush()
        log.unlink()
        ge.burn(3)
        fake_time.follower.flush()
        assert ge.load(log).energy_j > true_j(world, m, clock.now_s() - 3.5)


def test_a_name_that_will_not_do_is_refused_at_the_start(fake_time, world, tmp_path):
    (taken := tmp_path / "train.log").write_text("loss 0.3\n")
    for path, cause in (
        (taken, "holds something else"),
        (tmp_path / "no/such.log", "No such file"),
        (tmp_path, "directory"),
    ):
        with pytest.raises(ge.GpuEnergyError, match=cause):
            ge.measure(log=path).start()
    assert taken.read_text() == "loss 0.3\n"
    with pytest.raises(ge.GpuEnergyError, match="name of a file"):
        ge.measure(log=True)


def test_a_file_system_without_locks_takes_only_a_name_of_this_hosts_own(
    fake_time, world, tmp_path, monkeypatch
):
    def no_locks(*_arguments):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    monkeypatch.setattr(socket, "gethostname", lambda: "node7")
    with pytest.raises(ge.GpuEnergyError, match=r"cannot be locked.*node7"):
        ge.measure(log=tmp_path / "shared.log").start()
    with ge.measure(log=tmp_path / "node7.log") as m:
        ge.burn(5)
    assert ge.load(tmp_path / "node7.log").energy_j == m.energy_j


def test_after_a_kill_work_is_known_by_label_and_counts_once(fake_time, world, log):
    with ge.measure(log=log), ge.measure(log=log):
        for name, tokens in (("train", 900), ("eval", 100)):
            ge.label(name)
            ge.count(tokens, "tokens")
            ge.burn(6)
        fake_time.follower.flush()
        killed = ge.load(log)
    for logged in (killed, ge.load(log)):
        assert logged.work.count == 1000
        assert [one.work.count for one in logged.by_label.values()] == [900, 100]
        assert logged.by_label["train"].mean_power_w == pytest.approx(680, rel=0.03)


def test_a_killed_log_has_one_interval_however_it_is_opened(fake_time, simulate, log, tmp_path):
    simulate(Card(), Card())
    killed, copy, total = (tmp_path / name for name in ("killed.log", "copy.json", "total.json"))
    with ge.measure(0, log=log):
        ge.burn(4)
        second = ge.measure("all", log=log).start()
        ge.burn(3.3, 0.3)
    for level in (1.0, 0.2, 1.0):
        ge.burn(2.5, level)
        fake_time.follower.flush()
    killed.write_bytes(log.read_bytes())
    second.stop()
    logged = ge.load(killed)
    logged.save(copy)
    ge.total(killed).save(total)
    assert ge.load(total).overlap_j > 0
    found = [ge.total(one) for one in (killed, logged, copy, total, ge.total(killed))]
    figures = [(one.energy_j, one.uncertainty_j, one.complete) for one in found]
    for command in ("analyze", "total"):
        printed = json.loads(CliRunner().invoke(main, [command, str(killed), "--json"]).stdout)
        figures.append((printed["energy_j"], printed["uncertainty_j"], printed["complete"]))
    expected = pytest.approx((logged.energy_j, logged.uncertainty_j, False), rel=1e-4)
    assert figures == [expected] * 7


def test_a_start_that_fails_leaves_the_log_complete(fake_time, world, log):
    with ge.measure(log=log):
        ge.burn(1)
    with pytest.raises(ge.GpuEnergyError):
        ge.measure(log=log, power_limit_w=5).start()
    assert ge.load(log).complete


def test_with_no_gpu_the_log_says_why(log):
    with ge.measure(log=log):
        clock.sleep(0.01)
    logged = ge.load(log)
    assert (logged.energy_j, logged.warning_codes) == (None, ["not_measured"])


def test_real_ranks_killed_and_restarted(simulate, log):
    simulate(Card(), Card())
    code = "with ge.measure({0}, log={1!r}):\n  ge.label('train'); ge.burn({2}, gpu={0})"
    ranks = [subprocess.Popen(python(code.format(gpu, str(log), 100))) for gpu in (0, 1)]
    try:
        eventually(lambda: log.exists() and log.read_text().count('"uuid"') > 1)
        eventually(lambda: len(ge.load(log).gpus) == 2)
    finally:
        ranks[0].send_signal(signal.SIGTERM)
        ranks[1].kill()
    assert [rank.wait() for rank in ranks] == [-signal.SIGTERM, -signal.SIGKILL]
    subprocess.run(python(code.format(0, str(log), 0.5)), check=True)
    logged = ge.load(log)
    assert [attempt.complete for attempt in logged.attempts] == [False, False, True]
    assert logged.warnings[0].startswith("2 of 3 attempts")
    assert logged.energy_j > logged.attempts[-1].energy_j > 300


def test_version_1_opens_whole():
    logged = ge.load(SAMPLE)
    lines = list(map(json.loads, SAMPLE.read_text().splitlines()))
    last_steps = {line[0]: line for line in lines if isinstance(line, list)}.values()
    assert logged.energy_j == pytest.approx(sum(step[4][0][1] for step in last_steps), rel=1e-4)
    assert [attempt.exit_status for attempt in logged.attempts] == [None, 0]
    assert (logged.complete, logged.simulated, logged.work.unit) == (False, True, "tokens")
    assert logged.uncorrected_energy_j is None
    assert {"train", "eval"} <= {phase.label for phase in logged.phases}


def test_version_2_opens_whole():
    logged = ge.load(SAMPLE.with_name("run-log-2.jsonl"))
    killed, ended = logged.attempts
    assert (killed.complete, ended.complete, logged.work.count) == (False, True, 1000)
    assert [one.work.count for one in killed.by_label.values()] == [900, 100]
    assert [one.also_in for one in ended.nested_work] == [[killed.id]]
    assert ended.by_label["eval"].energy_j == pytest.approx(ended.energy_j)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version":1', '"version":99', "Update gpuenergy"),
        ('"place":0,', "", "not a valid run log"),
        ('"started_at":"', '"started_at":"x', "not a valid run log"),
        ('"host"', '"guest"', "no whole heading"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(log, old, new, cause):
    log.write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(ge.GpuEnergyError, match=cause):
        ge.load(log)


def test_long_labels_beside_a_loop_keep_their_energy(fake_time, world, log):
    with ge.measure(log=log) as m:
        ge.label("load")
        clock.sleep(1.5)
        for step in range(100):
            ge.label("ab"[step % 2])
            ge.burn(0.01)
        ge.label("eval")
        ge.burn(1.5)
        ge.label("at the very end")
    logged = ge.load(log)
    assert [one.label for one in logged.phases] == ["load", "a", "b", "(many labels)", "eval"]
    assert logged.phases[-1].energy_j == pytest.approx(m.by_label["eval"].energy_j, rel=0.02)
    assert logged.by_label == m.by_label


def test_a_run_does_not_save_over_its_log(world, tmp_path):
    path = tmp_path / "same.json"
    done = gpuenergy("run", "--log", path, "--save", path, "echo", "ran")
    assert (done.returncode, done.stdout, path.exists()) == (125, "", False)


@pytest.mark.filterwarnings("error")
def test_logs_can_be_compared_and_exported_as_lower_bounds(fake_time, world, log, tmp_path):
    with ge.measure(log=log):
        ge.burn(3)
    assert ge.Repeated.from_runs([ge.load(log)]).energy_j == ge.load(log).energy_j
    ge.Measurement(replace(result_of(ge.load(log)), complete=False)).save(tmp_path / "cut.csv")
    assert not ge.load(tmp_path / "cut.csv").complete


def test_a_shared_request_says_that_it_cannot_tell_brief_labels_apart(fake_time, world):
    with ge.measure(share=True) as m:
        for step in range(100):
            ge.label("ab"[step % 2])
            ge.burn(0.008, 1 - 0.8 * (step % 2))
        for _ in range(100):
            ge.label("decode")
            ge.burn(0.008)
    for label in "ab":
        usage, start_s = m.by_label[label], recording_of(m).start_s
        phases = [(one.start_s, one.end_s) for one in m.phases if one.label == label]
        true_j = sum(world.true_energy_j(0, start_s + a, start_s + b) for a, b in phases)
        assert usage.energy_j == pytest.approx(true_j, abs=usage.uncertainty_j)
    assert m.uncertainty_j is None
    assert "too short for this sensor" in repr(m)


@pytest.mark.parametrize("setup_s", [6.1, 7.3, 8.5])
def test_unused_gpus_leave_the_log_as_soon_as_one_is_used(fake_time, simulate, log, setup_s):
    simulate(*[Card()] * 4)
    with ge.measure(log=log):
        clock.sleep(setup_s)
        ge.burn(0.55, gpu=2)
        fake_time.follower.flush()
        assert [gpu.nvml_index for gpu in ge.load(log).gpus] == [2]


def test_nested_work_is_kept_when_the_outer_log_has_no_end(fake_time, simulate, log):
    simulate(Card())
    with ge.measure(log=log), ge.measure() as inner:
        for step in range(10):
            if step == 6:
                fake_time.follower.flush()
                cut_short = ge.load(log)
            ge.burn(1)
            ge.count(1, "tokens")
    assert 0 < cut_short.work.count < 7
    assert ge.total(cut_short, inner).counts == {"tokens": 10}
