"""Lists of jobs as CSV or JSON, which are made some thousands at a time."""

import json
import random

from slurm_hooks.reports import job_lookup
from tests.slurm_hooks.reports.records import deliver, line, record
from tests.slurm_hooks.reports.test_totals import messy_records


def test_a_long_list_has_the_same_jobs_wherever_their_records_lie(accounts, report, monkeypatch):
    rng = random.Random(1)
    records = list(messy_records(rng))
    deliver(accounts / "tidy", *records)
    whole = report("--accounting-dir", accounts / "tidy")
    (accounts / "tidy").rename(accounts / ".tidy")
    with (accounts / "archive.jsonl").open("wb") as archive:
        for one in records:
            archive.write(line(one)) if rng.random() < 0.3 else deliver(accounts, one)
    monkeypatch.setattr(job_lookup, "_JOBS_AT_ONCE", 7)
    assert sorted(report(), key=lambda job: job["start"]) == whole


def test_a_record_in_a_later_folder_than_its_own_is_never_doubled(accounts, run):
    first = record(7)
    deliver(accounts, first)
    path = deliver(accounts, record(10_007))
    path.write_bytes(path.read_bytes() + line(first))
    done = run("report", "--json")
    assert [job["job_id"] for job in json.loads(done.stdout)] == [7, 10_007]


def test_sacct_is_asked_no_more_once_it_has_failed(accounts, slurm, run, monkeypatch):
    monkeypatch.setattr(job_lookup, "_JOBS_AT_ONCE", 1)
    deliver(accounts, record(7), record(10_007))
    slurm.set(down=True)
    assert run("report", "--csv").stderr.count("Connection refused") == 1
