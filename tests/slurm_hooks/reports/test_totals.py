import random
from collections import defaultdict

import duckdb
import pytest

from slurm_hooks.reports.figures import totals
from slurm_hooks.reports.reading import record_columns
from tests.slurm_hooks.reports.records import KWH, NOON, deliver, gpu, record


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        ("user", [("user2", 6, 1), ("user1", 2, 1)]),
        ("account", [("physics", 8, 2)]),
        ("partition", [("long", 6, 1), ("main", 2, 1)]),
        ("node", [("n1", 7, 2), ("n2", 1, 1)]),
        ("model", [("NVIDIA A100", 5, 1), ("NVIDIA H100", 3, 2)]),
    ],
)
def test_totals(accounts, report, by, expected):
    mixed = record(
        8, user="user2", partition="long", gpus=[gpu(), gpu(5 * KWH, name="NVIDIA A100")]
    )
    deliver(accounts, record(7, "n1", node_count=2), record(7, "n2", node_count=2), mixed, mixed)
    rows = report("--by", by)
    assert [(row[by], row["energy_kwh"], row["jobs"]) for row in rows] == expected
    assert all(row["complete"] and row["idle_energy_j"] == row["energy_j"] / 4 for row in rows)
    assert sum(row["gpu_time_s"] for row in rows) == 4 * 3600


def test_gpus_that_were_never_identified_do_not_count_as_none(accounts, report, run):
    deliver(accounts, record(gpus=[]))
    (job,), (total,) = report(), report("--by", "user")
    assert (job["gpu_count"], job["gpu_time_s"], total["gpu_time_s"]) == (None, None, None)
    assert run("report", "--by", "user").stdout.split()[-3:] == ["unknown"] * 3
    deliver(accounts, record(8))
    assert run("report", "--by", "user").stdout.count("at least 1.00") == 3  # hours, and kWh twice


def test_a_missing_node_lowers_its_account_but_not_the_other_node(accounts, report, run):
    deliver(accounts, record(node_count=2), record(8), record(9, account="maths"))
    rows = report("--by", "account")
    assert [(row["complete"], row["incomplete_jobs"]) for row in rows] == [(False, 1), (True, 0)]
    assert report("--by", "node")[0]["complete"]
    assert run("report", "--by", "node").stdout.startswith("GPU energy by node: at least 3.0")


def test_nodes_of_two_clusters_are_told_apart(accounts, report):
    deliver(accounts, record(), record(cluster="other"))
    assert sorted(row["cluster"] for row in report("--by", "node")) == ["lab", "other"]


def test_periods_add_up_even_across_a_requeue(accounts, report):
    deliver(accounts, record(), record(attempt=1, start=NOON + 86400, gpus=[gpu(2 * KWH)]))
    (first,) = report("--by", "user", "--since", "2026-01-15", "--until", "2026-01-15")
    (second,) = report("--by", "user", "--since", "2026-01-16")
    assert [(row["energy_kwh"], row["complete"]) for row in (first, second)] == [
        (1, True),
        (2, True),
    ]
    assert report("--by", "user", "--until", "2026-01-15T13:00") == []
    assert report("--by", "user", "--since", "2026-01-15T13:00Z")[0]["energy_kwh"] == 3


def test_dates_are_local(accounts, report, time_zone):
    deliver(accounts, record())
    time_zone("EAST-12")
    assert report("--by", "user", "--until", "2026-01-15") == []
    assert len(report("--by", "user", "--until", "2026-01-16")) == 1


@pytest.mark.parametrize("name", ["user", "account", "partition", "cluster"])
def test_filters_take_text_as_text(accounts, report, name):
    odd = "x' OR '1'='1"
    deliver(accounts, record(), record(8, **{name: odd}))
    assert [job["job_id"] for job in report(f"--{name}", odd)] == [8]
    assert report("--by", "model", f"--{name}", odd)[0]["jobs"] == 1


def messy_records(rng):
    for _ in range(300):
        boards = [
            gpu(rng.choice([None, 10.0, 20.0, 30.0, 40.0]), shared=rng.random() < 0.02)
            for _ in range(rng.randrange(3))
        ]
        user = rng.choice([1, 1, 1, 2])
        one = record(
            rng.randrange(60) * 1000,
            rng.choice(["n1", "n2"]),
            gpus=boards if rng.random() < 0.2 else [gpu(5.0)],
            cluster=rng.choice(["lab", "other"]),
            uid=user,
            user=f"user{user}",
            attempt=rng.choice([0, 0, 0, 1]),
            node_count=rng.choice([None, 1, 2]),
            start=NOON + rng.uniform(0, 20_000),
            simulated=rng.random() < 0.01,
        )
        yield from [one] * rng.choice([1, 1, 2])


@pytest.mark.parametrize(("seed", "batch_bytes"), [(1, 1 << 30), (2, 1 << 30), (3, 1)])
def test_totals_agree_with_the_jobs_that_they_add(accounts, report, monkeypatch, seed, batch_bytes):
    """Small batches bring in the worker processes."""
    monkeypatch.setattr(record_columns, "_BATCH_BYTES", batch_bytes)
    monkeypatch.setattr(totals, "_ROWS_PER_INSERT", 50)
    deliver(accounts, *messy_records(random.Random(seed)))
    by_user = defaultdict(list)
    for job in report():
        by_user[job["user"]].append(job)
    rows = report("--by", "user")
    assert {row["user"] for row in rows} == {"user1", "user2"}
    for row in rows:
        jobs = by_user[row["user"]]
        assert row["jobs"] == len(jobs)
        assert row["incomplete_jobs"] == sum(not job["complete"] for job in jobs)
        for name in ("energy_j", "uncertainty_j", "idle_energy_j", "gpu_time_s"):
            assert row[name] == pytest.approx(sum(job[name] or 0 for job in jobs))
        for name in ("shared", "simulated"):
            assert row[name] == any(job[name] for job in jobs)


def test_the_query_engine_fetches_nothing():
    names = ("autoinstall_known_extensions", "autoload_known_extensions", "enable_external_access")
    with totals.connect() as database:
        for name in names:
            assert database.execute("SELECT current_setting(?)", [name]).fetchone() == (False,)
        with pytest.raises(duckdb.PermissionException):
            database.execute("FROM read_text(?)", [__file__])
