"""The state that each release leaves on a node leads to right records under this one.

The samples were copied from running hooks on four simulated H100s. Job 101 has folded twice, as
have 102 and 103, which share a board. 104 has not yet. 105's record waits, and 106 is only a note.
"""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

from gpuenergy_magic.devices.simulated.cards import Card
from gpuenergy_magic.system.clock import boot_id, sleep
from slurm_hooks.node.job_totals import JobTotals
from slurm_hooks.node.state import Node
from slurm_hooks.node.state_files import Confirmation, Delivery, HeldLimit
from slurm_hooks.records.job_record import Record, published_health
from tests.fake_time import FakeClock

SAMPLES = Path(__file__).parents[2] / "samples"
RELEASED, VERSIONED = SAMPLES / "node-state-0.1.0", SAMPLES / "node-state-versioned"
each_sample = pytest.mark.parametrize("sample", [RELEASED, VERSIONED], ids=lambda path: path.name)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines() if line]


@pytest.fixture
def resume(install_fast):
    """Makes a site that goes on from a sample, a moment after its samplers died."""

    def create(sample):
        (folder,) = sample.glob("n1/104.*")
        (job,), last = lines(folder / "job.json"), lines(folder / "samples.jsonl")[-1]
        clock = FakeClock(last["statuses"][-1][0] + 0.5, job["wall_offset_s"])
        site = install_fast(*[Card()] * 4, clock=clock)
        shutil.copytree(sample / "n1", site.state / "n1", copy_function=shutil.copyfile)
        (site.state / "n1" / "pending").mkdir(exist_ok=True)  # git keeps no empty folder
        shutil.copy(sample / "simulated-events.jsonl", site.world.directory / "events.jsonl")
        for note in sample.glob("epilog.*"):
            site.date(shutil.copy(note, site.state))
        here = {"boot": boot_id(), "simulate": str(site.world.directory)}
        for path in site.state.glob("n1/*/job.json"):
            path.write_text(json.dumps(lines(path)[0] | here))
        for path in site.state.rglob("*"):
            path.chmod(0o700)
        return site

    return create


@pytest.mark.parametrize("job_id", [101, 102, 103])
def test_a_released_tally_gives_the_record_that_the_release_made_of_it(resume, job_id):
    node = Node(str(resume(RELEASED).config), "n1")
    (job,) = (job for job in node.jobs() if job.request.job_id == job_id)
    (tally,) = lines(node.folder(job) / "tally.json")[0].values()
    job.end_s = tally["until_s"]
    record = msgspec.json.decode(msgspec.json.encode(JobTotals(node, job).record()))
    del record["warning_codes"], record["energy_curve"], record["step_times_s"]
    codes = record["gpus"][0].pop("warning_codes")
    released = {one["id"]: one for one in lines(RELEASED / "records-of-the-tallies.jsonl")}
    old = released[record["id"]]
    if job_id != 101:  # that release took the uncertainty off a shared board's energy
        for part in (old, old["gpus"][0]):
            half_j = part["uncertainty_j"] / 2
            for name in {"energy_j", "above_idle_energy_j"} & part.keys():
                part[name] = part[name] and pytest.approx(part[name] + half_j, abs=0.02)
            part["uncertainty_j"] = pytest.approx(half_j, abs=0.02)
    for new_part, old_part in ((record.pop("gpus")[0], old.pop("gpus")[0]), (record, old)):
        assert new_part == dict.fromkeys(new_part) | old_part  # later fields are unknown
    assert codes == (["job_limit_changed"] if job_id == 101 else ["board_shared"])


@each_sample
@pytest.mark.parametrize("sampled", [False, True], ids=["no sampler", "new sampler"])
def test_a_folded_job_ends_with_its_true_energy(resume, sample, sampled):
    site = resume(sample)
    if sampled:
        assert "samplers were restarted" in site.cli("install", site.hooks).stdout
    sleep(100)
    (path,) = site.state.glob("n1/101.*/tally.json")
    assert ("version" in lines(path)[0]) == (sampled or sample is VERSIONED)
    site.epilog(101)

    record = site.record(101)
    (gpu,) = record["gpus"]
    assert record["complete"]
    assert record["energy_j"] == pytest.approx(site.true_energy_j(record), rel=0.001)
    assert record["energy_curve"][-1][1] == pytest.approx(record["energy_j"], abs=0.02)
    assert record["energy_curve"][1][2] > 0.3 * record["energy_j"]  # its early shape is unknown
    assert gpu["memory_energy_j"] is None  # the earlier release did not read it
    assert gpu["curve_w"][2] == pytest.approx(700, abs=2)
    assert gpu["thermal_throttled_s"] == pytest.approx(8, abs=1)
    assert [change["enforced_w"] for change in gpu["power_limit_w"]["changes"]] == [500]
    assert gpu["warning_codes"] == ["job_limit_changed"] + ([] if sampled else ["gap_bridged"])
    assert all("was given one" in line for line in site.log().splitlines())


def test_a_job_of_release_0_3_0_gets_one_whole_record_after_install(resume):
    site = resume(SAMPLES / "0.3.0" / "node-state")
    (path,) = site.state.glob("n1/104.*/sampler.json")
    path.write_text(json.dumps([1, "a process that has ended"]))
    site.steps[104] = site.host.new_pid()
    assert "samplers were restarted: 1" in site.cli("install", site.hooks).stdout
    site.work(70, gpu=2)
    site.epilog(104)
    (record,) = site.records()
    assert (record["complete"], record["warnings"], record["gpus"][0]["warnings"]) == (True, [], [])
    assert record["end"] - record["start"] > 130
    assert record["energy_j"] == pytest.approx(site.true_energy_j(record, 2), rel=0.001)
    assert (site.leftovers(), site.log()) == ([], "")


@each_sample
def test_a_young_job_a_pending_record_and_a_note_are_finished(resume, sample):
    site = resume(sample)
    site.epilog(104)
    young, pending, noted = map(site.record, (104, 105, 106))
    assert young["complete"]
    assert young["energy_j"] == pytest.approx(site.true_energy_j(young, 2), rel=0.01)
    (waiting,) = lines(next(sample.glob("n1/pending/*")))
    for name in ("id", "energy_j", "warnings"):
        assert pending[name] == waiting["record"][name]
    assert pending["warning_codes"] == ["board_given_away"]
    assert (noted["account"], noted["warning_codes"]) == ("physics", ["no_prolog"])
    assert all("was given one" in line for line in site.log().splitlines())


def test_released_jobs_share_their_board_with_a_new_one(resume):
    site = resume(RELEASED)
    site.prolog(107, "1", CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=30)
    sleep(30)
    for job_id in (102, 103, 107):
        site.epilog(job_id, "1")
    first, _, new = records = [site.record(job_id) for job_id in (102, 103, 107)]
    board_j = site.true_energy_j({"start": first["start"], "end": new["end"]}, 1)
    assert sum(record["energy_j"] for record in records) == pytest.approx(board_j, rel=0.001)
    assert new["energy_j"] == pytest.approx(site.true_energy_j(new, 1) / 3, rel=0.03)
    assert all(record["complete"] for record in records)


def test_the_samples_of_the_smaller_files_open(tmp_path):
    def content(name):
        return (SAMPLES / f"node-{name}-v1.json").read_bytes()

    assert HeldLimit.decode(content("limit")).earlier_w == 700
    assert Confirmation.decode(content("confirmed")).time_s == 3730.52
    assert Delivery.decode(content("delivery")).cluster == "lab"
    (tmp_path / ".nodes").mkdir()
    (tmp_path / ".nodes" / "lab.n1.json").write_bytes(content("health"))
    (tmp_path / ".nodes" / "lab.n2.json").write_bytes(content("health")[:50])
    assert [health.node for health in published_health(tmp_path)] == ["n1"]
    line = (SAMPLES / "job-record-v1-limited.jsonl").read_bytes()
    assert msgspec.json.decode(line, type=Record).gpus[0].job_limit_w == 300
