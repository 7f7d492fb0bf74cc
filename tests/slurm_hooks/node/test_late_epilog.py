"""A job is charged until it ended, whenever its epilog comes."""

import pytest

from gpuenergy_magic.system.clock import now_s, sleep, wall_s


def slurm_says_ended(site, second, state="COMPLETING"):
    """Stand in for squeue, which gives a job's end time if it is asked for all states."""
    script = f'case "$*" in *states*) echo 1 {state} {second};; *) echo 1 COMPLETING;; esac'
    (site.root / "squeue").write_text(f"#!/bin/sh\n{script}\n")


@pytest.mark.parametrize(("duration_s", "late_s"), [(6, 50), (6, 5), (100, 200)])
@pytest.mark.parametrize("evidence", ["the batch step", "squeue"])
def test_the_wait_for_the_epilog_is_not_charged(site, evidence, duration_s, late_s):
    if evidence == "squeue":
        site.answer_as_slurm(RUNNING=[1])
    site.prolog()
    if evidence == "squeue":
        site.steps.clear()
    site.work(duration_s)
    site.steps.clear()
    slurm_says_ended(site, int(ended := wall_s()))
    site.work(late_s, above_idle_w=300)  # the site's diagnostic
    site.epilog()
    record = site.record()
    assert (record["complete"], record["warning_codes"]) == (True, ["late_epilog"])
    assert record["end"] == pytest.approx(ended, abs=1.05)
    assert record["energy_j"] == pytest.approx(site.true_energy_j(record), rel=0.005)
    assert record["unconfirmed_energy_j"] == pytest.approx(375 * late_s, abs=600)
    span_s = record["end"] - record["start"]
    assert record["energy_curve"][-1][:2] == pytest.approx([span_s, record["energy_j"]], abs=0.02)


@pytest.mark.parametrize("mishap", ["killed", "overtaken"])
@pytest.mark.parametrize("step", ["batch", "0"])
def test_a_late_epilog_that_does_not_finish_adds_nothing_either(site, mishap, step):
    site.host.step_name = step
    site.prolog()
    site.work(6)
    site.steps.clear()
    site.work(50)
    site.write_note(site.state / "epilog.1.n1", site.environment(1))
    if mishap == "overtaken":
        with site.host.hook("python", str(site.config), "epilog", "n1", "1"):
            site.prolog(2)
    site.flush()
    assert 5 * 475 < site.record()["energy_j"] < 6.1 * 475


def test_with_no_sampler_either_the_interval_is_wide_enough(site):
    site.answer_as_slurm(RUNNING=[1])
    site.prolog()
    site.kill_samplers()
    site.work(6, above_idle_w=0)
    slurm_says_ended(site, int(wall_s()))
    site.work(50, above_idle_w=600)
    site.epilog()
    record = site.record()
    assert abs(record["energy_j"] - site.true_energy_j(record)) < record["uncertainty_j"] < 5000


@pytest.mark.parametrize("state", ["COMPLETED", "OUT_OF_MEMORY", "DEADLINE"])
def test_the_end_counts_also_when_slurm_has_stopped_waiting_for_the_epilog(site, state):
    site.answer_as_slurm(RUNNING=[1])
    site.prolog()
    site.work(6)
    site.kill_samplers()
    slurm_says_ended(site, int(ended := wall_s()), state)
    sleep(50)
    site.epilog()
    assert site.record()["end"] == pytest.approx(ended, abs=1.05)


def test_a_cancelled_job_pays_for_as_long_as_its_processes_run(site):
    site.answer_as_slurm(RUNNING=[1])
    site.prolog()
    sleep(10)
    slurm_says_ended(site, int(wall_s()))
    site.work(30)
    site.epilog()
    record = site.record()
    assert (record["end"] - record["start"], record["warnings"]) == (pytest.approx(40, abs=1), [])


def test_an_end_that_is_learnt_too_late_gives_a_lower_bound(site):
    site.answer_as_slurm(RUNNING=[1])
    site.prolog()
    site.steps.clear()
    sleep(20)
    (site.root / "squeue").write_text("#!/bin/sh\nexit 1\n")
    sleep(20)
    ended, _ = wall_s(), site.world.add_load(0, now_s(), now_s() + 200, 600)
    sleep(200)
    slurm_says_ended(site, int(ended))
    site.epilog()
    record = site.record()
    assert not record["complete"]
    assert 0 < record["energy_j"] < 40 * 75


@pytest.mark.parametrize("late_s", [0, 50, 200])
@pytest.mark.parametrize("squeue", ["none", "silent"])
def test_an_end_that_nothing_tells_is_flagged_and_within_the_interval(site, squeue, late_s):
    if squeue == "silent":
        site.answer_as_slurm()
        (site.root / "squeue").write_text("#!/bin/sh\nexit 1\n")
    site.host.step_name = "0"  # the job may go on after this step, unlike after its batch script
    site.prolog()
    site.work(20)
    site.steps.clear()
    ended = wall_s()
    site.work(late_s, above_idle_w=300)
    site.epilog()
    record = site.record()
    assert (record["complete"], record["warning_codes"]) == (True, ["end_unknown"] * bool(late_s))
    assert record["energy_j"] == pytest.approx(site.true_energy_j(record), rel=0.005)
    if late_s:
        excess_j = record["energy_j"] - site.true_energy_j(record | {"end": ended})
        assert excess_j < record["uncertainty_j"] < excess_j + 1000


def test_the_provisional_record_stops_growing_when_the_batch_script_ends(site):
    site.prolog()
    site.work(40)
    site.steps.clear()
    site.work(100)
    (provisional,) = site.records("running")
    assert 10 * 475 < provisional["energy_j"] < 40.2 * 475  # it is renewed every 30 s
