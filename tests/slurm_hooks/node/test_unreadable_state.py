"""A state file that is damaged or from a newer release is kept and reported, and stops nothing."""

import json

import pytest

from gpuenergy_magic.devices.simulated.cards import Card
from gpuenergy_magic.system.clock import now_s, sleep
from slurm_hooks.node.state_files import decode_samples

NEWER = b'{"version": 99, "another": "shape"}'
SPOILT = {"damaged": b"\xff\0 not JSON", "misshapen": b'{"time_s": "then"}', "newer": NEWER}
each_content = pytest.mark.parametrize("content", SPOILT.values(), ids=SPOILT)


def spoil(site, pattern, content):
    """Replace a file, and see that `check` finds it before any hook has."""
    path = min(site.state.glob(pattern))
    path.write_bytes(content)
    assert f"{path} cannot be used" in site.check(site.hooks)
    return path


def assert_kept_and_reported(site, path, content):
    """Also, another job gets its record, and its hooks log nothing more."""
    logged = site.log()
    assert site.fast_forward(9, 2, "1")["complete"]
    assert site.log() == logged
    (line,) = (line for line in logged.splitlines() if f"{path} cannot be used" in line)
    assert ("newer release" in line) == (b"99" in content)
    (kept,) = site.state.glob("n1/unreadable/*")
    assert content in (kept / path.name if kept.is_dir() else kept).read_bytes()
    assert str(kept) in site.check(site.hooks)
    record = site.record(1)
    assert str(kept) in record["warnings"][record["warning_codes"].index("state_unreadable")]
    assert site.leftovers() == []
    return record


@each_content
def test_a_job_file_leaves_the_provisional_record_as_a_lower_bound(site, content):
    site.prolog()
    sleep(3)
    (running,) = site.records("running")
    site.kill_samplers()
    path = spoil(site, "n1/1.*/job.json", content)
    site.epilog()
    record = assert_kept_and_reported(site, path, content)
    assert (record["complete"], record["energy_j"]) == (False, running["energy_j"])
    assert list(site.state.glob("n1/unreadable/*/samples.jsonl"))


def test_a_job_file_with_no_provisional_record_leaves_one_of_unknown_energy(site):
    site.prolog()
    site.kill_samplers()
    path = spoil(site, "n1/1.*/job.json", NEWER)
    site.epilog(1, None)
    record = assert_kept_and_reported(site, path, NEWER)
    assert (record["complete"], record["energy_j"], record["user"]) == (False, None, "user1")


def test_the_neighbour_of_an_unreadable_job_gets_the_whole_board_once_that_ends(site):
    site.describe("AutoDetect=nvml", gres="gpu:2,shard:8")
    site.prolog(1)
    site.prolog(2)
    spoil(site, "n1/1.*/job.json", b"")
    site.epilog(1)
    sleep(30)
    site.epilog(2)
    assert site.record(2)["energy_j"] == pytest.approx(site.true_energy_j(site.record(2)), rel=0.02)


@each_content
def test_the_totals_file_takes_the_jobs_share_with_it_so_the_energy_is_unknown(site, content):
    site.prolog()
    sleep(65)
    site.kill_samplers()
    path = spoil(site, "n1/1.*/tally.json", content)
    site.epilog()
    record = assert_kept_and_reported(site, path, content)
    assert (record["complete"], record["energy_j"]) == (False, None)
    assert record["gpus"][0]["board_energy_j"] > 0


def test_a_sampler_whose_totals_file_is_damaged_charges_the_job_again_after_its_next_fold(site):
    site.prolog()
    sleep(65)
    (path := next(site.state.glob("n1/1.*/tally.json"))).write_bytes(b"{}")
    sleep(155)
    site.epilog()
    record = assert_kept_and_reported(site, path, b"{}")
    assert not record["complete"]
    assert "share_unknown" in record["gpus"][0]["warning_codes"]
    assert record["energy_j"] == pytest.approx(100 * 75, rel=0.02)


@each_content
def test_after_a_handover_the_job_is_charged_nothing_until_its_share_is_known(site, content):
    site.describe("AutoDetect=nvml", gres="gpu:2,shard:8")
    site.prolog(1)
    sleep(10)
    site.prolog(2)
    (path := max(site.state.glob("n1/1.*/edge.*"))).write_bytes(content)
    assert f"{path} cannot be used" in site.check(site.hooks)
    sleep(10)
    site.epilog(2)
    sleep(10)
    site.epilog(1)
    record = assert_kept_and_reported(site, path, content)
    assert not record["complete"]
    assert record["energy_j"] == pytest.approx(20 * 75, rel=0.05)


def test_a_lost_handover_stays_lost_in_a_record_that_is_cut_short(site):
    site.describe("AutoDetect=nvml", gres="gpu:2,shard:8")
    site.prolog(1)
    sleep(10)
    site.prolog(2)
    max(site.state.glob("n1/1.*/edge.*")).write_bytes(NEWER)
    sleep(10)
    del site.steps[1]
    site.kill_samplers()
    site.answer_as_slurm(RUNNING=[2])
    (path,) = site.state.glob("n1/1.*/confirmed.json")
    path.write_text(json.dumps({"time_s": now_s() - 5}))
    site.flush()
    record = site.record(1)
    assert record["energy_j"] == pytest.approx(10 * 75, rel=0.05)
    assert record["unconfirmed_energy_j"] == 0  # it held the whole board only before the handover


@each_content
@pytest.mark.parametrize("has_counter", [True, False])
def test_samples_are_a_gap_that_only_a_counter_fills(install_fast, content, has_counter):
    site = install_fast(Card(unsupported=[] if has_counter else ["TotalEnergyConsumption"]), Card())
    site.prolog()
    sleep(20)
    site.kill_samplers()
    lines = next(site.state.glob("n1/1.*/samples.jsonl")).read_bytes().splitlines()
    lines[5:10] = [content]
    path = spoil(site, "n1/1.*/samples.jsonl", b"\n".join(lines))
    site.epilog()
    record = assert_kept_and_reported(site, path, content)
    assert record["complete"] == has_counter
    missing_j = 0 if has_counter else 5 * 75
    assert record["energy_j"] == pytest.approx(site.true_energy_j(record) - missing_j, rel=0.02)


def test_a_torn_line_is_only_a_gap(site):
    site.prolog()
    sleep(5)
    site.kill_samplers()
    (path,) = site.state.glob("n1/1.*/samples.jsonl")
    first = path.read_bytes().splitlines()[1]
    assert b"limits" in first  # so some cuts end on a brace
    assert all(decode_samples(first[:size]) == ([], []) for size in range(len(first)))
    path.write_bytes(path.read_bytes()[:-100])
    site.epilog()
    assert (site.record()["complete"], site.record()["warnings"]) == (True, [])
    assert (site.log(), list(site.state.glob("n1/unreadable"))) == ("", [])


@each_content
def test_the_samplers_process_file_costs_no_energy(site, content):
    site.prolog()
    sleep(5)
    path = spoil(site, "n1/1.*/sampler.json", content)
    site.epilog()
    sleep(6)  # its sampler finds that the job has gone
    assert assert_kept_and_reported(site, path, content)["complete"]


@each_content
@pytest.mark.parametrize("was_shown", [True, False])
def test_a_pending_record_is_replaced_by_one_that_says_so(site, content, was_shown):
    site.prolog()
    sleep(3 if was_shown else 0)
    away = site.accounting.rename(site.root / "unmounted")
    site.epilog()
    away.rename(site.accounting)
    path = spoil(site, "n1/pending/*", content)
    site.epilog(2, "1")
    record = assert_kept_and_reported(site, path, content)
    assert not record["complete"]
    assert (record["energy_j"] is not None) == (record["user"] == "user1") == was_shown


@pytest.mark.parametrize("content", [b"", b"\xff", b"version=99\0SLURM_JOB_ID=1\0"])
def test_a_note_still_ends_its_job(site, content):
    site.prolog()
    sleep(3)
    (site.state / "epilog.1.n1").touch()
    site.date(path := spoil(site, "epilog.1.n1", content))
    site.epilog(2, "1")
    record = assert_kept_and_reported(site, path, content)
    assert not record["complete"]
    assert record["energy_j"] == pytest.approx(site.true_energy_j(record), rel=0.02)


def test_a_second_file_of_one_name_does_not_replace_the_first(site):
    site.prolog()
    for content in (b"first", b"second"):
        next(site.state.glob("n1/1.*")).joinpath("tally.json").write_bytes(content)
        sleep(35)
    kept = sorted(site.state.glob("n1/unreadable/*"))
    assert [path.read_bytes() for path in kept] == [b"first", b"second"]


def test_a_job_file_that_others_can_write_is_kept_but_not_used(site):
    site.prolog()
    next(site.state.glob("n1/1.*/job.json")).chmod(0o666)
    site.epilog()
    assert "Others can write" in site.log()
    assert site.record()["energy_j"] is None
    assert list(site.state.glob("n1/unreadable/*/job.json"))


def test_the_real_hooks_exit_quietly_on_a_folder_of_rubbish(rig):
    (folder := rig.state / "n1" / "5.123").mkdir(parents=True)
    (folder / "job.json").mkdir()
    (rig.state / "n1" / "6.123").write_text("not a folder")
    assert rig.prolog() == rig.epilog() == ""
    assert rig.record()["complete"]
    assert len(rig.log().splitlines()) == len(list(rig.state.glob("n1/unreadable/*"))) == 2
