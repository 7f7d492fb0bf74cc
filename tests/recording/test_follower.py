"""The one follower of a process, and what happens when it or its files fail."""

import os
import shutil
import signal
import socket
import subprocess
import threading
from itertools import pairwise
from unittest import mock

import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.measurement import recording_of
from gpuenergy_magic.recording import follower_link, follower_messages
from gpuenergy_magic.recording.running_boards import RunningBoard, RunningBoards
from gpuenergy_magic.sampler.client import shared_sampler
from gpuenergy_magic.sampler.spool import Appender
from gpuenergy_magic.system import clock
from tests.cli.commands import eventually, python
from tests.fake_time import use_link
from tests.programs.scripts import helpers


def true_j(world, m, duration_s):
    start_s = recording_of(m).start_s
    return world.true_energy_j(0, start_s, start_s + duration_s)


def test_reading_and_the_log_go_on_after_the_follower_is_killed(fake_time, world, tmp_path):
    log, readings = tmp_path / "run.log", []
    with ge.measure(log=log) as m:
        for step in range(140):
            if step % 35 == 0:
                ge.label(f"from {step}")
            if step == 40:
                fake_time.follower.kill()
            ge.burn(0.1)
            ge.count(1, "steps")
            readings.append(m.read())
        fake_time.follower.flush()
        unfinished = ge.load(log)
    assert all(a["energy_j"] <= b["energy_j"] for a, b in pairwise(readings))
    assert max(reading["age_s"] for reading in readings) < 1
    last = readings[-1]
    assert last["energy_j"] == pytest.approx(true_j(world, m, last["duration_s"]), rel=0.005)
    assert unfinished.duration_s > 10.5
    assert unfinished.energy_j == pytest.approx(true_j(world, m, unfinished.duration_s), rel=0.005)
    logged = ge.load(log)
    assert (logged.energy_j, logged.work.count, logged.warnings) == (m.energy_j, 140, [])
    assert [phase.label for phase in logged.phases] == [phase.label for phase in m.phases]


def test_a_reading_is_incomplete_while_no_follower_answers(fake_time, world, monkeypatch):
    def refuse(_jobs):
        raise ConnectionRefusedError

    with ge.measure() as m:
        m.read()
        ge.burn(2)
        with monkeypatch.context() as patch:
            patch.setattr(fake_time.follower, "exchange", refuse)
            ge.burn(0.5)
            assert m.read()["complete"] == 0
            ge.burn(2)
        ge.burn(3)
        assert m.read()["complete"] == 1
    assert (m.complete, m.warning_codes) == (True, ["follower_fault"])


def test_a_share_is_incomplete_as_soon_as_its_follower_is_found_dead(fake_time, world):
    with ge.measure(share=True) as m:
        ge.burn(2)
        assert m.read()["complete"] == 1
        with mock.patch.object(fake_time.follower, "exchange", side_effect=ConnectionRefusedError):
            ge.burn(0.5)
            assert m.read()["complete"] == 0
        ge.burn(3)
        assert m.read()["complete"] == 1


def test_a_measurement_that_is_logged_and_read_is_added_up_once(fake_time, world, tmp_path):
    def times_added_up(**options):
        with ge.measure(**options) as m:
            m.read()
            ge.burn(1)
            real = RunningBoard.read
            with mock.patch.object(RunningBoard, "read", autospec=True, side_effect=real) as read:
                ge.burn(10)
        return read.call_count

    assert times_added_up(log=tmp_path / "run.log") == pytest.approx(times_added_up(), abs=1)


def test_a_fault_in_the_follower_shows_in_the_result(fake_time, world, monkeypatch):
    with ge.measure() as m:
        m.read()
        ge.burn(1)
        monkeypatch.setattr(RunningBoards, "advance", lambda *_: 1 / 0)
        ge.burn(1)
        assert m.read()["complete"] == 0
    assert m.warning_codes == ["follower_fault"]
    assert "ZeroDivisionError" in m.warnings[0]


def test_a_first_reading_does_not_raise_when_the_files_have_gone(fake_time, world):
    with ge.measure() as m:
        ge.burn(1)
        shutil.rmtree(shared_sampler().index.directory)
        assert m.read()["complete"] == 0


@pytest.mark.parametrize("fault", ["killed", "removed"])
def test_reading_and_the_log_outlast_the_sampler_and_its_files(fake_time, world, tmp_path, fault):
    sampler = shared_sampler()
    with ge.measure(log=tmp_path / "run.log") as m:
        for step in range(140):
            if step == 40:
                sampler.kill() if fault == "killed" else shutil.rmtree(sampler.index.directory)
            ge.burn(0.1)
            last = m.read()
            if last["complete"]:
                true_so_far_j = true_j(world, m, last["duration_s"])
                assert last["energy_j"] == pytest.approx(true_so_far_j, rel=0.02, abs=10)
        fake_time.follower.flush()
        logged = ge.load(tmp_path / "run.log")
    assert (last["complete"], last["age_s"] < 0.5, logged.duration_s > 10.5) == (1, True, True)
    assert logged.energy_j == pytest.approx(true_j(world, m, logged.duration_s), rel=0.01)


def test_a_tmpdir_that_fills_just_before_the_end_holds_up_no_log(
    fake_time, world, tmp_path, monkeypatch
):
    with ge.measure(log=tmp_path / "run.log") as m:
        ge.burn(8)
        monkeypatch.setattr(Appender, "write", lambda *_: None)
        monkeypatch.setattr(shared_sampler(), "out_of_room", lambda: True)
        clock.sleep(2)
    assert clock.now_s() - recording_of(m).end_s < 2
    clock.sleep(10)
    fake_time.follower.flush()
    logged = ge.load(tmp_path / "run.log")
    assert (logged.complete, "disk_full" in logged.warning_codes) == (False, True)
    assert true_j(world, m, 7) < logged.energy_j == m.energy_j < true_j(world, m, 10)


def test_messages_keep_unknown_figures_and_names_that_are_not_utf8():
    name = os.fsdecode(b"caf\xe9")
    sent = {7: follower_messages.SoFar(1.0, {name: float("nan")}, {}, False)}
    assert repr(
        follower_messages.decode(follower_messages.encode(sent), follower_messages.Reply)
    ) == repr(sent)


def test_one_real_follower_serves_all_is_replaced_and_ends(world, tmp_path):
    def grows(m):
        earlier_s = clock.now_s() - recording_of(m).start_s
        eventually(lambda: m.read()["duration_s"] > earlier_s and m.read()["complete"])

    log = tmp_path / "run.log"
    with use_link(follower_link.FollowerLink()):
        with ge.measure(log=log) as outer, ge.measure() as inner:
            outer.read(), inner.read()
            eventually(lambda: ge.load(log).energy_j)
            (first,) = helpers("follower")
            os.kill(first, signal.SIGKILL)
            logged_s = ge.load(log).duration_s
            eventually(lambda: ge.load(log).duration_s > logged_s + 1)
            grows(outer), grows(inner)
            assert len(helpers("follower")) == 1
        eventually(lambda: not helpers("follower"))
    assert (outer.warnings, ge.load(log).energy_j) == ([], outer.energy_j)


def test_the_follower_talks_only_to_its_program():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        follower_messages.require_peer(ours, os.getpid())
        with pytest.raises(ConnectionRefusedError):
            follower_messages.require_peer(ours, os.getpid() + 1)


def test_an_interrupt_in_the_first_reading_leaves_no_job_behind(fake_time, world, monkeypatch):
    start, interrupted = fake_time.follower.start, threading.Event()

    def interrupt_and_start():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        interrupted.wait(30)
        start()

    monkeypatch.setattr(fake_time.follower, "start", interrupt_and_start)
    with pytest.raises(KeyboardInterrupt), ge.measure() as m:
        m.read()
    interrupted.set()
    for thread in threading.enumerate():
        if thread.name == "gpuenergy":
            thread.join()
    clock.sleep(2)
    assert fake_time.follower.follower is None


def test_a_log_goes_on_while_the_program_holds_the_gil(world, tmp_path):
    log = tmp_path / "run.log"
    code = (
        f"import ctypes\nwith ge.measure(log={str(log)!r}):\n"
        "  input(); print(flush=True); ctypes.PyDLL(None).sleep(100)"
    )
    with subprocess.Popen(python(code), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        try:
            eventually(lambda: log.exists() and b'"uuid"' in log.read_bytes())
            program.stdin.write(b"\n"), program.stdin.flush(), program.stdout.readline()
            logged_s = ge.load(log).duration_s
            eventually(lambda: ge.load(log).duration_s > logged_s + 1)
        finally:
            program.kill()
    eventually(lambda: not helpers("follower"))
