from dataclasses import replace

import pytest

from slurm_hooks.reports import job_lookup
from tests.slurm_hooks.reports.records import KWH, NOON, deliver, gpu, record

DAY = 86400

pytestmark = pytest.mark.usefixtures("vouched")


def test_a_job_has_the_promised_shape(accounts, report):
    deliver(accounts, record(), record(8))
    (job,) = report("--job", 7)
    assert (job["job_id"], job["user"], job["account"]) == (7, "user1", "physics")
    assert (job["energy_j"], job["energy_kwh"], job["complete"]) == (KWH, 1, True)
    (board,) = job["gpus"]
    expected = {"node": "n1", "uuid": "GPU-0051a7ed-0000", "energy_j": KWH, "shared": False}
    assert board.items() >= expected.items()
    limits = {"start": 700, "end": 700, "default": 700, "allowed_min": 200, "allowed_max": 700}
    assert board["power_limit_w"].items() >= limits.items()


def test_nodes_and_attempts_are_merged(accounts, report):
    for attempt, nodes in enumerate((["n1", "n2"], ["n2", "n3"])):
        start = NOON + 40 * DAY * attempt
        deliver(
            accounts, *(record(7, n, node_count=2, attempt=attempt, start=start) for n in nodes)
        )
    (job,) = report("--job", 7)
    assert (job["energy_kwh"], job["complete"], job["warnings"]) == (4, True, [])
    assert (job["attempts"], job["nodes"], job["gpu_count"]) == (2, ["n1", "n2", "n3"], 2)
    assert (job["duration_s"], job["gpu_time_s"], job["idle_energy_j"]) == (7200, 4 * 3600, KWH)


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"node_count": 2}, "only 1 of 2 nodes"),
        ({"attempt": 1}, "only 1 of the job's 2 attempts"),
        ({"running": True}, "not final"),
        ({"gpus": [gpu(), gpu(None, warnings=["It fell off the bus."])]}, "n1: It fell off"),
    ],
)
def test_a_missing_part_makes_a_lower_bound(accounts, report, run, changes, why):
    deliver(accounts, record(**changes))
    (job,) = report("--job", 7)
    assert (job["energy_j"], job["complete"]) == (KWH, False)
    text = run("report", "--job", 7).stdout
    assert text.startswith("Job 7: at least 1.0")
    assert why in text


def test_warnings_come_with_their_codes(accounts, report):
    boards = [gpu(warnings=["A gap."], warning_codes=["gap"]), gpu(warnings=["From 0.1.0."])]
    deliver(accounts, record(node_count=2, gpus=boards))
    (job,) = report("--job", 7)
    assert job["warnings"][1:] == ["n1: A gap.", "n1: From 0.1.0."]
    assert job["warning_codes"] == ["nodes_missing", "gap", "uncoded"]


def test_unknown_energy_is_not_zero(accounts, report, run):
    deliver(accounts, record(gpus=[]))
    for arguments in (("--job", 7), (), ("--by", "user"), ("--by", "model")):
        (row,) = report(*arguments)
        assert (row["energy_j"], row["idle_energy_j"], row["complete"]) == (None, None, False)
        assert "Energy unknown" in run("report", *arguments).stdout


def test_a_record_counts_once_and_the_final_one_wins(accounts, report):
    final = record()
    provisional = replace(final, running=True, complete=False, energy_j=5.0, end=final.end + 1)
    deliver(accounts, final, provisional, final)
    for arguments in (("--job", 7), ("--by", "account")):
        (row,) = report(*arguments)
        assert (row["energy_j"], row["complete"], row["running"]) == (KWH, True, False)


@pytest.mark.parametrize(
    "second",
    [
        {"cluster": "other"},
        {"node": "n2", "uid": 1002, "start": NOON + 10},
        {"start": NOON + 3700},
        {"node": "n2", "start": NOON + 30 * DAY},
    ],
)
def test_jobs_with_one_id_are_told_apart(accounts, report, run, second):
    deliver(accounts, record(), record(**second))
    assert [job["energy_kwh"] for job in report("--job", 7)] == [1, 1]
    assert "2 jobs had the id 7" in run("report", "--job", 7).stderr
    assert report("--by", "account")[0]["jobs"] == 2


@pytest.mark.parametrize(
    ("state", "user", "codes"),
    [
        ("REQUEUED", "user1", ["attempts_missing"]),
        ("NODE_FAIL", "user1", ["attempts_missing"]),
        ("NODE_FAIL", "other", []),  # here and below, its id was used again
        ("COMPLETED", "user1", []),
    ],
)
def test_a_job_whose_last_attempt_has_no_record(accounts, slurm, report, state, user, codes):
    deliver(accounts, record())
    slurm.add(State=state)
    slurm.add(start=NOON + 3730, User=user)
    (job,) = report("--job", 7)
    assert (job["complete"], job["warning_codes"]) == (not codes, codes)


def test_a_job_warns_of_a_record_that_outlasts_it(accounts, slurm, run):
    deliver(accounts, record())
    slurm.add(End=int(NOON + 8))
    assert "on n1 lasts longer than the job's 8 s in sacct" in run("report", "--job", 7).stdout


def test_a_requeue_with_no_first_prolog_is_one_job(accounts, report):
    deliver(accounts, record(attempt=1, gpus=[], end=NOON), record(attempt=1, start=NOON + DAY))
    assert [(job["energy_kwh"], job["complete"]) for job in report("--job", 7)] == [(1, False)]
    assert report("--by", "account")[0]["jobs"] == 1


def test_cluster_and_dates_pick_among_jobs_with_one_id(accounts, report):
    deliver(accounts, record(), record(cluster="other"), record(start=NOON + 30 * DAY))
    assert [job["cluster"] for job in report("--job", 7, "--cluster", "other")] == ["other"]
    assert [job["start"][:10] for job in report("--job", 7, "--since", "2026-02-01")] == [
        "2026-02-14"
    ]


def test_het_components_need_no_sacct(accounts, report, run):
    components = [record(job_id, het_job_id=9999) for job_id in (9999, 10000)]
    deliver(accounts, *components, record(10001))
    assert [job["job_id"] for job in report("--job", "9999+1")] == [10000]
    assert [job["job_id"] for job in report("--job", "9999+*")] == [9999, 10000]
    assert "'9999+*' gives them all" in run("report", "--job", 9999).stderr
    assert "no record of job 9999+2" in run("report", "--job", "9999+2", status=1).stderr


def test_an_absent_job_is_named(accounts, run):
    deliver(accounts, record())
    assert "no record of job 8" in run("report", "--job", 8, status=1).stderr
    assert "no record of job 8" in run("report", "--job", "7,8").stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--job", "7; rm"], 1, "is not a job id"),
        (["--job", ""], 1, "is not a job id"),
        (["--since", "01/02/2026"], 2, "is not like 2026-01-31"),
        (["--since", "2026-02-01", "--until", "2026-01-01"], 2, "must come before"),
        (["--job", "7", "--by", "user"], 2, "not both"),
        (["--by", "user,colour"], 2, "and not 'colour'"),
        (["--audit", "--job", "7"], 2, "not both"),
        (["--audit", "--no-sacct"], 2, "not both"),
        (["--audit"], 1, "sacct could not be run"),
        (["--json", "--csv"], 2, "not both"),
        (["--save", "report.pdf"], 1, ".json, .csv, .html"),
        (["--accounting-dir", "/nonexistent"], 1, "/nonexistent cannot be read"),
    ],
)
def test_bad_arguments(run, arguments, status, message):
    assert message in run("report", *arguments, status=status).stderr


def test_only_a_table_has_a_limit_on_its_rows(accounts, run, report, monkeypatch):
    monkeypatch.setattr(job_lookup, "MOST_RECORDS", 2)
    deliver(accounts, record(1), record(2))
    assert "2 jobs" in run("report").stdout
    deliver(accounts, record(3))
    assert "at most 2 records" in run("report", status=1).stderr
    assert len(report()) == 3
    assert len(run("report", "--csv").stdout.splitlines()) == 1 + 3


def test_an_empty_directory(run, report):
    assert report() == report("--by", "user") == []
    assert run("report", "--by", "user").stdout == "GPU energy by user: No jobs\n"


@pytest.mark.parametrize("period", [("--until", "2026-01-15"), ("--since", "2026-01-16")])
def test_a_job_that_the_period_cuts_is_a_lower_bound(accounts, report, period):
    deliver(accounts, record(), record(attempt=1, start=NOON + DAY))
    (job,) = report(*period)
    assert (job["energy_kwh"], job["complete"], len(job["warnings"])) == (1, False, 1)
