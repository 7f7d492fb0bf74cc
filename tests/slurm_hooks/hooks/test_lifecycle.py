"""One record for each node and attempt, in whatever order the hooks come."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import msgspec
import pytest

from gpuenergy_magic.clock import now_s
from slurm_hooks.records.job_record import Record
from tests.slurm_hooks.rig import wait_for

SAMPLE = Path(__file__).parents[2] / "samples" / "job-record-v1.jsonl"


def test_a_job_gets_its_true_energy_and_leaves_nothing(rig):
    assert rig.prolog(7, "1", SLURM_HET_JOB_ID=6) == ""
    rig.work(1.5, gpu=1)
    (running,) = wait_for(lambda: rig.records("running"))
    assert len(rig.samplers()) >= 1  # it outlived the killing of the prolog's process group
    assert rig.epilog(7, "1") == ""

    record = rig.record(7)
    (gpu,) = record["gpus"]
    assert gpu["uuid"] == rig.world.uuid(1)
    assert record["energy_j"] == pytest.approx(rig.true_energy_j(record, 1), rel=0.01)
    assert record["complete"]
    assert record["simulated"]
    assert (record["user"], record["account"], record["het_job_id"]) == ("user1", "physics", 6)
    assert gpu["above_idle_energy_j"] == pytest.approx(600, rel=0.03)
    assert gpu["power_limit_w"]["allowed_min"] == 200
    assert max(gpu["curve_w"]) == pytest.approx(475, abs=5)
    assert (running["id"], running["running"], running["complete"]) == (record["id"], True, False)
    wait_for(lambda: not rig.leftovers())
    assert rig.log() == ""

    sample = json.loads(SAMPLE.read_text())
    assert sample.keys() <= record.keys()
    assert sample["gpus"][0].keys() <= gpu.keys()


def test_the_sample_of_version_1_opens():
    record = msgspec.json.decode(SAMPLE.read_bytes(), type=Record)
    assert record.energy_j == record.gpus[0].energy_j > 0


def test_a_job_with_no_gpu_starts_no_python_and_leaves_nothing(rig):
    for hook in ("prolog", "epilog"):
        script = rig.hooks / hook
        script.write_text(script.read_text().replace("set -- /", "set -- /missing/"))
        assert rig.run(hook, 1, None) == ""
    assert not list(rig.state.iterdir())
    assert rig.records() == []


def test_repeated_hooks_add_nothing(rig):
    rig.prolog()
    rig.prolog()
    rig.epilog(1, None)  # as a repeat comes, without the GPU variables
    record = rig.record()
    rig.epilog(1, None)
    rig.epilog()
    assert rig.records() == [record]
    assert record["complete"]
    wait_for(lambda: not rig.leftovers())


def test_an_epilog_with_no_prolog_records_unknown_energy_once(rig):
    rig.epilog()
    rig.epilog()
    record = rig.record()
    assert (record["energy_j"], record["complete"]) == (None, False)
    assert "PrologFlags=Alloc" in record["warnings"][0]


def test_a_requeue_takes_its_attempt_from_the_prolog(rig):
    rig.prolog(attempt=0)
    rig.epilog(attempt=1)
    rig.epilog(attempt=1)
    rig.prolog(attempt=1)
    rig.epilog(1, None, attempt=1)  # the first attempt's, repeated late
    assert len(rig.records()) == 1
    rig.epilog(attempt=1)
    assert [(r["attempt"], r["complete"]) for r in rig.records()] == [(0, True), (1, True)]


def test_the_late_epilog_of_a_requeue_does_not_end_the_next_attempt(rig):
    rig.prolog(attempt=0)
    rig.answer_as_slurm(RUNNING=[1])
    rig.prolog(attempt=1)
    rig.epilog(attempt=1)
    assert [(r["attempt"], r["complete"]) for r in rig.records()] == [(0, False)]
    assert rig.samplers()


def test_a_very_late_epilog_of_a_requeue_makes_no_second_record(rig):
    rig.prolog(1)
    rig.prolog(2)
    rig.epilog(2)
    wait_for(lambda: not rig.leftovers())
    (path,) = rig.accounting.glob("jobs/0/*")
    earlier = [r | {"start": r["start"] - 600, "end": r["end"] - 600} for r in rig.records()]
    path.write_bytes(b"".join(msgspec.json.encode(r) + b"\n" for r in earlier))
    rig.epilog(1, attempt=1)
    assert rig.records() == earlier
    rig.epilog(2, attempt=1)  # this job's first attempt had its epilog, so this is another's
    assert [r["attempt"] for r in rig.records() if r["job_id"] == 2] == [0, 1]


def test_clusters_that_share_a_directory_keep_their_own_prices(rig):
    for job, cluster, price in ((1, "a/b", 0.1), (2, "c", 3.0)):
        rig.set(price_per_kwh=price)
        rig.epilog(job, SLURM_CLUSTER_NAME=cluster)

    def prices(*options):
        done = rig.cli(
            "report", "--accounting-dir", rig.accounting, "--json", "--no-sacct", *options
        )
        return [row["price_per_kwh"] for row in json.loads(done.stdout)], done.stderr

    assert prices("--job", 1) == prices("--by", "user", "--cluster", "a/b") == ([0.1], "")
    both, said = prices()
    assert both == [None, None]
    assert "--cluster picks one" in said


def test_nodes_that_share_a_state_directory_are_kept_apart(rig):
    rig.prolog(SLURMD_NODENAME="n1")
    rig.prolog(SLURMD_NODENAME="n2")
    rig.epilog(SLURMD_NODENAME="n1")
    rig.epilog(SLURMD_NODENAME="n2")
    seen = [(r["node"], r["complete"], r["gpus"][0]["shared"]) for r in rig.records()]
    assert seen == [("n1", True, False), ("n2", True, False)]


def test_the_counter_gives_the_energy_if_the_sampler_died(rig):
    rig.prolog()
    rig.kill_samplers()
    rig.work(3.0)
    time.sleep(2.5)  # the driver's ring forgets the work
    rig.epilog()
    record = rig.record()
    assert record["complete"]
    assert record["energy_j"] == pytest.approx(rig.true_energy_j(record), rel=0.02)
    assert "counter" in record["gpus"][0]["warnings"][0]


def test_a_young_counter_that_stands_in_for_samples_says_what_it_cannot_tell(rig):
    rig.world.add_fault("reload", start_s=now_s() - 0.1, end_s=now_s())
    rig.prolog()
    rig.kill_samplers()
    time.sleep(5)
    rig.epilog()
    assert "If the driver was reloaded" in rig.record()["gpus"][0]["warnings"][-1]


def test_a_reboot_closes_the_job_from_what_was_sampled(rig):
    rig.prolog()
    wait_for(lambda: rig.records("running"))
    rig.kill_samplers()
    (path,) = rig.state.glob("n1/*/job.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"boot": "an earlier one"}))
    time.sleep(0.5)
    rig.prolog(2, "1")
    record = rig.record(1)
    assert not record["complete"]
    assert "restarted" in record["warnings"][0]
    assert record["energy_j"] == pytest.approx(rig.true_energy_j(record), rel=0.02)


def test_a_job_that_slurm_has_forgotten_is_closed_by_a_later_hook(rig):
    rig.prolog(1, "0")
    rig.kill_samplers()
    rig.answer_as_slurm(RUNNING=[2], COMPLETING=[1])
    rig.prolog(2, "1")
    assert rig.records() == []
    rig.answer_as_slurm(COMPLETING=[2])
    rig.epilog(2, "1")
    assert "never came" in rig.record(1)["warnings"][0]
    wait_for(lambda: not rig.leftovers())


def test_a_sampler_closes_a_job_that_is_too_old_and_ends(install):
    rig = install(max_job_days=1 / 86400)
    rig.prolog()
    wait_for(lambda: not rig.leftovers())
    assert not rig.record()["complete"]
    assert rig.record()["energy_j"] > 0


def test_if_its_state_goes_the_sampler_ends_and_the_provisional_record_is_closed(rig):
    rig.prolog()
    (running,) = wait_for(lambda: rig.records("running"))
    (folder,) = rig.state.glob("n1/1.*")
    folder.rename(rig.root / "moved")
    wait_for(lambda: not rig.samplers())
    assert rig.records() == []
    rig.epilog()
    rig.epilog()
    record = rig.record()
    assert (record["id"], record["running"], record["complete"]) == (running["id"], False, False)
    assert record["energy_j"] >= running["energy_j"] > 0
    assert "lost the job's state" in record["warnings"][0]
    assert rig.leftovers() == []


def test_a_stored_process_id_that_now_names_a_stranger_is_not_signalled(rig):
    rig.prolog()
    rig.kill_samplers()
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as stranger:
        (path,) = rig.state.glob("n1/*/sampler.json")
        path.write_text(json.dumps([stranger.pid, json.loads(path.read_text())[1]]))
        rig.epilog()
        assert stranger.poll() is None
        stranger.kill()


@pytest.mark.parametrize("hook", ["prolog", "epilog"])
def test_a_hook_whose_python_is_killed_runs_again(rig, hook):
    if hook == "epilog":
        rig.prolog()
    with rig.start(hook, 1) as script:
        pythons = wait_for(
            lambda: [
                p for p in rig.processes(hook) if "python" in Path(f"/proc/{p}/comm").read_text()
            ]
        )
        os.kill(pythons[0], signal.SIGKILL)
    assert script.returncode == 0
    if hook == "prolog":
        rig.epilog()
    assert rig.record()["complete"]
