"""What a report says of the jobs that it cannot see, and how it finds the records."""

import csv
import json
import os
import shutil
import time
from pathlib import Path

import msgspec
import pytest
from click.testing import CliRunner

from slurm_hooks.cli import main
from slurm_hooks.records.job_record import NodeHealth, health_path, own_dir
from slurm_hooks.reports import audit
from tests.slurm_hooks.reports.conftest import PLAIN_UID
from tests.slurm_hooks.reports.records import KWH, NOON, deliver, gpu, record, sample

DAY = 86400


@pytest.fixture
def one_missing(accounts, slurm):
    deliver(accounts, record(7), record(8, account="maths"))
    slurm.add(7)
    slurm.add(8, Account="maths")
    slurm.add(9, JobName="=lost", NodeList="n[2-3]")


def audited(run, *arguments, status=1):
    done = run("report", "--audit", "--json", *arguments, status=status)
    return [row["job_id"] for row in json.loads(done.stdout)]


@pytest.mark.usefixtures("one_missing")
def test_an_audit_lists_the_gpu_jobs_that_have_no_record(run, slurm, tmp_path):
    slurm.add(10, AllocTRES="cpu=4,gres/gpumem=1,node=1")
    slurm.add(11, Start="None", AllocTRES="", State="CANCELLED by 0")
    slurm.add(12, start=NOON - DAY)  # before the hooks were installed
    text = run("report", "--audit", status=1).stdout
    assert text.startswith("Audit: no record of 1 of the 3 GPU jobs in sacct\nsince 2026-01-15")
    assert "n[2-3]" in text
    (row,) = csv.DictReader(run("report", "--audit", "--csv", status=1).stdout.splitlines())
    assert (row["job_id"], row["name"], row["nodes"]) == ("9", "'=lost", "n2 n3")
    run("report", "--audit", "--save", tmp_path / "a.html", status=1)
    assert "n[2-3]" in (tmp_path / "a.html").read_text(encoding="utf-8")
    assert audited(run, "--since", "2026-01-01") == [12, 9]
    assert audited(run, "--account", "maths", status=0) == []
    assert audited(run, "--until", "2026-01-15T13:00", status=0) == []


@pytest.mark.usefixtures("one_missing")
def test_an_audit_s_json_keeps_its_fields(run):
    (new,) = json.loads(run("report", "--audit", "--json", status=1).stdout)
    assert new.items() >= sample("slurm-audit-1.json")[0].items()


@pytest.mark.parametrize(
    "other",
    [
        {"start": NOON + 30 * DAY},  # its id was used again
        {"start": NOON + 3730},  # it was requeued
        {"job_id": 8, "AllocTRES": "gres/shard=2"},
        {"job_id": 8, "AllocTRES": "gres/gpu:a100=1"},
        {"job_id": 8, "End": "Unknown", "State": "RUNNING"},
    ],
)
def test_a_record_vouches_for_its_own_attempt_only(accounts, slurm, run, other):
    deliver(accounts, record())
    slurm.add()
    assert "1 GPU job in sacct, none without" in run("report", "--audit").stdout
    slurm.add(**other)
    assert audited(run) == [other.get("job_id", 7)]


@pytest.fixture
def silent_node(accounts, slurm):
    """Job 9 ended on 2 February, but its node has said nothing since 31 January."""
    for job_id, day, user in ((1, -30, "user1"), (2, 0, "user1"), (3, 30, "user1"), (4, 30, "b")):
        deliver(accounts, record(job_id, start=NOON + day * DAY, user=user))
        slurm.add(job_id, start=NOON + day * DAY, User=user)
    slurm.add(9, start=NOON + 16 * DAY, End=int(NOON + 18 * DAY))
    return deliver(accounts, record(9, start=NOON + 16 * DAY, running=True, gpus=[gpu(10 * KWH)]))


@pytest.mark.usefixtures("silent_node", "vouched")
def test_a_provisional_record_counts_in_no_past_period_and_marks_those_it_could(report, run):
    rows = report("--by", "month,user", "--no-sacct")
    assert [(row["month"], row["user"], row["energy_kwh"], row["complete"]) for row in rows] == [
        ("2025-12", "user1", 1, True),
        ("2026-01", "user1", 1, False),
        ("2026-02", "b", 1, True),
        ("2026-02", "user1", 1, False),
        (time.strftime("%Y-%m"), "user1", 10, False),
    ]
    february = ("--since", "2026-02-01", "--until", "2026-02-28")
    assert audited(run, *february) == [9]
    for form in ((), ("--by", "user", "--no-sacct")):
        done = run("report", *form, *february)
        assert ": at least 2.0" in done.stdout
        assert "stopped reporting on 1 job (9)" in done.stderr
        assert run("report", "--csv", *form, *february).stderr == done.stderr
        for unaffected in (("--until", "2026-01-30"), ("--user", "b")):
            done = run("report", *form, *unaffected)
            assert ("at least" in done.stdout, done.stderr) == (False, "")


def test_a_node_that_is_gone_can_be_closed(accounts, silent_node, report, run):
    assert "nothing open for a node named n9" in run("close", "--node", "n9", status=1).stderr
    assert run("close", "--node", "n1").stdout == "Closed n1, with 1 job.\n"
    assert not silent_node.exists()
    assert report("--job", 9)[0]["warning_codes"] == ["node_closed"]
    assert audited(run, status=0) == []
    rows = report("--by", "month", "--since", "2026-01-01")
    assert [(row["energy_kwh"], row["complete"]) for row in rows] == [(11, False), (2, True)]


@pytest.mark.parametrize(
    ("tres", "lacking"), [("gpu=2", True), ("shard=2", True), ("gpu=1", False)]
)
def test_each_node_that_gave_a_job_gpus_needs_a_record(accounts, slurm, run, report, tres, lacking):
    deliver(accounts, record(node_count=2))
    slurm.add(NodeList="n[1-2]", AllocTRES=f"gres/{tres}")
    missing = json.loads(run("report", "--audit", "--json", status=int(lacking)).stdout)
    assert [row["nodes"] for row in missing] == [["n2"]] * lacking
    nodes = {row["node"]: row["complete"] for row in report("--by", "node")}
    assert nodes == {"n1": True} | ({"n2": False} if lacking else {})
    deliver(accounts, record(node="n2", node_count=2))
    assert audited(run, status=0) == []


@pytest.mark.usefixtures("one_missing")
def test_sacct_is_found_beside_squeue_or_else_its_absence_is_noted(rig, programs, run, monkeypatch):
    monkeypatch.setenv("PATH", "/nonexistent")
    assert "not looked for. sacct could not be run" in run("report", "--by", "user").stderr
    rig.set(squeue=str(programs / "squeue"))
    rig.describe("", more=f"Prolog={rig.hooks}/prolog")
    monkeypatch.setenv("SLURM_CONF", str(rig.root / "slurm.conf"))
    assert audited(run) == [9]


@pytest.mark.parametrize("words", [["report"], ["report", "--by", "user"], ["idle"]])
def test_a_bare_mount_point_is_not_a_site_with_no_jobs(accounts, run, words):
    (accounts / "jobs").rmdir()
    assert "Is it mounted?" in run(*words, status=1).stderr


def test_a_job_that_has_only_just_started_is_not_missing(accounts, slurm, run):
    slurm.add(start=time.time() - 5, End="Unknown", State="RUNNING")
    assert run("report", "--audit").stdout.startswith("Audit: no GPU job in sacct")


def test_a_cluster_whose_name_has_capitals(accounts, slurm, run, report):
    deliver(accounts, record(cluster="Lab"))
    slurm.add(7)
    slurm.add(8)
    assert audited(run, "--cluster", "Lab") == [8]
    assert [(row["cluster"], row["missing_jobs"]) for row in report("--by", "cluster")] == [
        ("Lab", 1)
    ]


def test_sacct_cannot_vouch_for_jobs_that_it_has_purged(accounts, slurm, run, report):
    deliver(accounts, record())
    assert "does not know the jobs of 1 record" in run("report", "--audit", status=1).stderr
    assert report("--by", "month")[0]["missing_jobs"] is None
    deliver(accounts, record(8))
    slurm.add(8)
    assert "does not know the jobs of 1 record" in run("report", "--audit", status=1).stderr
    assert not report("--by", "month")[0]["complete"]
    assert run("report", "--audit", "--since", "2026-01-16").stderr == ""
    slurm.set(rows=[])
    slurm.add(9, start=NOON + 2 * DAY, AllocTRES="cpu=1")
    assert (
        "AccountingStorageTRES"
        in run("report", "--audit", "--since", "2026-01-16", status=1).stderr
    )


def test_an_audit_fails_if_sacct_does_not_track_gpus(accounts, slurm, run):
    deliver(accounts, record())
    slurm.add(AllocTRES="cpu=1")
    assert "AccountingStorageTRES" in run("report", "--audit", status=1).stderr


@pytest.mark.usefixtures("one_missing")
@pytest.mark.parametrize(
    ("by", "expected"),
    [
        ("account", {"maths": (0, True), "physics": (1, False)}),
        ("month", {"2026-01": (1, False)}),
        ("node", {"n1": (0, True), "n2": (1, False), "n3": (1, False)}),
        ("model", {"NVIDIA H100": (0, False), "": (1, False)}),
    ],
)
def test_a_total_says_that_it_knows_of_missing_jobs(report, run, by, expected):
    rows = report("--by", by)
    assert {row[by]: (row["missing_jobs"], row["complete"]) for row in rows} == expected
    assert all(row["energy_j"] is None for row in rows if not row["jobs"])
    done = run("report", "--by", by)
    assert "at least 2.0" in done.stdout
    assert "2 jobs · 1 with a record missing" in done.stdout
    assert "--audit lists them" in done.stderr


@pytest.mark.usefixtures("one_missing")
def test_a_total_that_was_not_checked_says_so(run, report, slurm, monkeypatch):
    def maths(*more):
        (row,) = report("--by", "user", "--account", "maths", *more)
        return row["missing_jobs"], row["complete"]

    assert (maths(), maths("--no-sacct")) == ((0, True), (None, False))
    monkeypatch.setattr(audit, "MOST_CHECKED_UNASKED", 1)
    assert (maths(), maths("--audit")) == ((None, False), (0, True))
    assert "Add --audit" in run("report", "--by", "user").stderr
    assert "1 with a record missing" in run("report", "--by", "user", "--audit", status=1).stdout
    monkeypatch.setattr(audit, "MOST_CHECKED_UNASKED", 2)
    slurm.set(down=True)
    assert maths() == (None, False)
    assert "by job: at least 2.0" in run("report").stdout
    assert "not looked for. sacct failed" in run("report", "--by", "user").stderr
    assert run("report", "--by", "user", "--audit", status=1).stdout == ""


@pytest.mark.parametrize("arguments", [(), ("--by", "user", "--no-sacct")])
@pytest.mark.usefixtures("vouched")
def test_a_backlog_makes_the_totals_of_its_period_lower_bounds(accounts, run, arguments):
    deliver(accounts, record(1), record(2, start=NOON + 2 * DAY), record(3, cluster="other"))
    times = {"time": NOON + 3 * DAY, "oldest_waiting": NOON + DAY}
    health = NodeHealth(cluster="lab", node="n7", waiting_jobs=84, **times)
    (path := health_path(accounts, health)).parent.mkdir()
    path.write_bytes(msgspec.json.encode(health))
    done = run("report", *arguments)
    assert ": at least 3.0" in done.stdout
    assert "84 records, on n7" in done.stderr == run("report", "--csv", *arguments).stderr
    for unaffected in (("--until", "2026-01-15"), ("--cluster", "other")):
        done = run("report", *arguments, *unaffected)
        assert ("at least" in done.stdout, done.stderr) == (False, "")
    assert run("report", "--job", 1).stderr == ""
    assert "84 records" in run("report", "--job", 4, status=1).stderr
    assert "84 records" in run("report", *arguments, "--user", "nobody", status=1).stderr


@pytest.fixture
def private(public):
    """A site with `own_jobs`. Job 7 is the plain user's."""
    own = record(7, uid=PLAIN_UID)
    deliver(public, own, record(8, user="user2"), record(9, user="user2", running=True))
    deliver(own_dir(public, PLAIN_UID), own)
    site = {"version": 1, "config": "/absent", "factors": {"price_per_kwh": 2}}
    (public / "site.json").write_text(json.dumps(site))
    for name in ("jobs", "running"):
        (public / name).chmod(0)
    yield public
    for name in ("jobs", "running"):
        (public / name).chmod(0o700)


@pytest.mark.usefixtures("private", "vouched")
@pytest.mark.parametrize("arguments", [(), ("--by", "account", "--no-sacct")])
def test_a_user_who_may_read_only_their_own_jobs_is_told_so(as_user, arguments):
    assert "1 job · your own jobs only" in as_user("report", *arguments).stdout
    done = as_user("report", "--json", *arguments)
    (row,) = json.loads(done.stdout)
    assert (row["energy_kwh"], row["gpu_cost"], row["complete"]) == (1, 2, True)
    assert done.stderr.splitlines() == [
        "gpuenergy: This site lets you read only your own jobs, so no others are counted. Nor are "
        "any that ended before it began to."
    ]


def test_such_a_user_s_other_reports(private, as_user):
    done = as_user("report", "--job", 7)
    assert (done.stdout[:10], done.stderr) == ("Job 7: 1.0", "")
    assert "only your own jobs" in as_user("report", "--job", 8, status=1).stderr
    assert "0 of 0 running jobs\nyour own jobs only" in as_user("idle").stdout
    shutil.rmtree(own_dir(private, PLAIN_UID))
    assert "No jobs\nyour own jobs only" in as_user("report", "--by", "user").stdout


@pytest.mark.cluster  # with the tests that need root
@pytest.mark.usefixtures("vouched")
def test_a_user_reads_their_own_job_as_the_hooks_deliver_it(install_fast, as_user):
    site = install_fast(options=["--own-jobs"], price_per_kwh=2)
    for job_id, uid in ((1, PLAIN_UID), (2, 1000)):
        site.prolog(job_id, SLURM_JOB_UID=uid)
        site.work(5)
        site.epilog(job_id, SLURM_JOB_UID=uid)
    done = as_user("report", "--json", "--by", "user", "--accounting-dir", site.accounting)
    (total,) = json.loads(done.stdout)
    assert (total["jobs"], total["energy_j"]) == (1, site.record(1)["energy_j"])
    assert (total["complete"], total["price_per_kwh"]) == (True, 2)
    assert "only your own jobs" in done.stderr


def test_the_users_copies_do_not_count_twice(accounts, report):
    deliver(accounts, record())
    deliver(own_dir(accounts, os.geteuid()), record())
    assert report("--by", "user")[0]["energy_kwh"] == 1


def test_the_directory_is_found_from_slurm_conf(site, monkeypatch):
    deliver(site.accounting, record())
    site.describe("", more=f"Prolog={site.hooks}/prolog")
    monkeypatch.setenv("SLURM_CONF", str(site.root / "slurm.conf"))
    assert CliRunner().invoke(main, ["report", "--job", "7"]).stdout.startswith("Job 7: 1.0")
    monkeypatch.setenv("GPUENERGY_ACCOUNTING_DIR", str(site.root / "elsewhere"))
    assert "elsewhere cannot be read" in CliRunner().invoke(main, ["report"]).output


def test_records_of_the_first_release_mix_with_new_ones(accounts, report):
    sample = Path(__file__).parents[2] / "samples/node-state-0.1.0/records-of-the-tallies.jsonl"
    old = [json.loads(line) for line in sample.read_text().splitlines()]
    shutil.copy(sample, accounts)
    deliver(accounts, record(cpu_energy_j=9.0, simulated=True, account=old[0]["account"]))
    jobs, (total,) = report(), report("--by", "account")
    assert len(jobs) == total["jobs"] == len(old) + 1
    assert total["energy_j"] == pytest.approx(3.6e6 + sum(one["energy_j"] for one in old))
    assert [job["cpu_energy_j"] for job in jobs] == [9, *[None] * len(old)]


def test_a_node_that_still_reports_is_not_closed(accounts, run):
    path = deliver(accounts, record(start=time.time() - 3610, running=True))
    assert "still running" in run("close", "--node", "n1", status=1).stderr
    assert path.exists()


@pytest.mark.parametrize("others", ["cpu=1", "gres/gpu=1"])
def test_a_job_whose_gpus_sacct_does_not_show_fails_the_audit(accounts, slurm, report, others):
    deliver(accounts, record(7), record(8))
    slurm.add(7, AllocTRES="cpu=1")
    slurm.add(8, AllocTRES=others)
    slurm.add(9, AllocTRES="cpu=1", NodeList="n2")  # its node is off the share
    assert not report("--by", "account", "--audit", status=1)[0]["complete"]


@pytest.mark.parametrize(
    ("record_s", "job_s", "state", "fits"),
    [
        (107, 6, "COMPLETED", False),
        (9, 6, "COMPLETED", True),
        (36, 6, "COMPLETED", False),
        (36, 6, "CANCELLED by 0", True),
        (100, 500, "COMPLETED", False),
        (100, 500, "REQUEUED", True),
    ],
)
def test_an_audit_compares_durations(accounts, slurm, report, record_s, job_s, state, fits):
    deliver(accounts, record(end=NOON + record_s))
    slurm.add(End=int(NOON + job_s), State=state)
    problems = [row["problem"] for row in report("--audit", status=int(not fits))]
    assert problems == ([] if fits else [f"its record lasts {record_s} s, and the job {job_s} s"])
    assert report("--by", "account")[0]["complete"] == fits


@pytest.mark.usefixtures("one_missing")
def test_a_known_loss_can_be_acknowledged_but_stays_a_loss(accounts, slurm, run, report):
    (accounts / "old.jsonl.gz").write_bytes(b"damaged")
    run("report", "--audit", "--acknowledge", "n2 burnt")
    assert [row["acknowledged"] for row in report("--audit")] == ["n2 burnt"]
    assert not report("--by", "month", "--audit")[0]["complete"]
    slurm.add(10)
    assert audited(run) == [9, 10]


def test_a_file_cut_mid_line_is_not_complete_with_no_sacct(accounts, report):
    path = deliver(accounts, *map(record, range(10)))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 + 9])
    assert [(row["jobs"], row["complete"]) for row in report("--by", "user")] == [(5, False)]


def test_simulated_records_are_left_out_beside_real_ones(accounts, report, run):
    deliver(accounts, record(7), record(8, simulated=True))
    for arguments in ((), ("--by", "user"), ("--by", "user", "--user", "user1")):
        assert [(row["energy_kwh"], row["simulated"]) for row in report(*arguments)] == [(1, False)]
    assert "Left out: 1 simulated record" in run("report").stderr
    assert report("--job", 8)[0]["simulated"]


@pytest.mark.usefixtures("one_missing")
def test_an_account_is_found_in_any_case_and_an_unknown_one_is_named(report, run):
    (row,) = report("--by", "account", "--account", "Physics", "--cluster", "LAB")
    assert (row["jobs"], row["missing_jobs"]) == (1, 1)
    assert "No record has the account phisics" in run("report", "--account", "phisics").stderr


def test_attempts_by_state_and_totals_by_qos(accounts, slurm, report, run):
    deliver(accounts, record(7), record(7, attempt=1, start=NOON + DAY, gpus=[gpu(2 * KWH)]))
    slurm.add(7, State="NODE_FAIL", QOS="low", ConsumedEnergyRaw="5000000")
    slurm.add(7, start=NOON + DAY, QOS="high", ConsumedEnergyRaw="9000000")
    slurm.add(8, State="NODE_FAIL", QOS="low")

    def totals(*words):
        rows = report("--by", "qos", *words)
        return [
            (r["qos"], r["energy_kwh"], r["consumed_energy_raw_j"], r["complete"]) for r in rows
        ]

    assert totals() == [("high", 2, 9e6, True), ("low", 1, 5e6, False)]
    assert totals("--state", "not:node_fail") == totals("--state", "COMPLETED") == totals()[:1]
    assert [job["energy_kwh"] for job in report("--state", "NODE_FAIL")] == [1]
    assert report("--job", 7)[0]["consumed_energy_raw_j"] == 14e6
    assert "is none of" in run("report", "--state", "NODEFAIL", status=2).stderr
