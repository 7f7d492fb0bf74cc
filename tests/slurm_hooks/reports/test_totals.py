import random
from collections import defaultdict

import pytest

from slurm_hooks.reports import parquet_files
from tests.slurm_hooks.reports.records import KWH, NOON, deliver, gpu, record

pytestmark = pytest.mark.usefixtures("vouched")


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
    assert run("report", "--by", "user").stdout.split()[-4:] == ["unknown", "1", *["unknown"] * 2]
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
            gpu(
                rng.choice([None, 10.0, 20.0, 30.0, 40.0]),
                name=rng.choice(["H100", "A100"]),
                shared=rng.random() < 0.02,
                utilization_pct=rng.choice([None, 10.0, 95.5]),
                enforced_limit_w=rng.choice([None, 300.0]),
            )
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
            cpu_energy_j=rng.choice([None, 7.0]),
        )
        yield from [one] * rng.choice([1, 1, 2])


@pytest.fixture
def cached(monkeypatch, tmp_path):
    """Even small, new files are cached. Returns a function that lists the cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(parquet_files, "_LEAST_CACHED_BYTES", 0)
    monkeypatch.setattr(parquet_files, "_LEAST_AGE_S", -1)
    return lambda: list((tmp_path / "cache").rglob("*.parquet"))


def test_the_cache_follows_the_files_and_hides_no_fault(accounts, report, run, cached):
    path = deliver(accounts, record())
    assert (report("--by", "user", "--no-cache")[0]["jobs"], cached()) == (1, [])
    assert (report("--by", "user")[0]["jobs"], len(cached())) == (1, 1)
    deliver(accounts, record(8))
    assert report("--by", "user")[0]["jobs"] == 2
    path.write_bytes(path.read_bytes() + b"torn")
    assert all("line 3" in run("report", "--by", "user").stderr for _ in range(2))


def test_a_damaged_cache_is_named(accounts, report, run, cached):
    deliver(accounts, record())
    report("--by", "user")
    (entry,) = cached()
    entry.write_bytes(b"damaged")
    assert f"Remove {entry.parent}" in run("report", "--by", "user", status=1).stderr


def test_a_cache_that_others_can_write_is_not_used(accounts, report, cached):
    deliver(accounts, record())
    report("--by", "user")
    (entry,) = cached()
    entry.write_bytes(b"forged")
    entry.parents[1].chmod(0o777)
    assert report("--by", "user")[0]["energy_kwh"] == 1


@pytest.mark.usefixtures("cached")
@pytest.mark.parametrize("seed", range(2))
def test_totals_agree_with_the_jobs_that_they_add(accounts, report, seed):
    deliver(accounts, *messy_records(random.Random(seed)))
    by_user = defaultdict(list)
    for job in report():
        by_user[job["user"]].append(job)
    first, rows = report("--by", "user"), report("--by", "user")  # the second is from the cache
    assert first == rows
    assert {row["user"] for row in rows} == {"user1", "user2"}
    for row in rows:
        jobs = by_user[row["user"]]
        assert row["jobs"] == len(jobs)
        assert row["incomplete_jobs"] == sum(not job["complete"] for job in jobs)
        for name in ("energy_j", "uncertainty_j", "idle_energy_j", "gpu_time_s", "cpu_energy_j"):
            assert row[name] == pytest.approx(sum(job[name] or 0 for job in jobs))
        for name in ("shared", "simulated"):
            assert row[name] == any(job[name] for job in jobs)


@pytest.mark.parametrize("by", [("--by", "account,user"), ("--by", "account", "--by", "user,user")])
def test_several_keys_keep_each_account_together(accounts, report, run, by):
    for job_id, (account, user, kwh) in enumerate(
        [("a", "x", 4), ("b", "x", 3), ("b", "y", 1), ("b", "y", 1.5), ("a", "y", 1)]
    ):
        deliver(accounts, record(job_id, account=account, user=user, gpus=[gpu(kwh * KWH)]))
    rows = [(row["account"], row["user"], row["energy_kwh"], row["jobs"]) for row in report(*by)]
    assert rows == [("b", "x", 3, 1), ("b", "y", 2.5, 2), ("a", "x", 4, 1), ("a", "y", 1, 1)]
    assert run("report", "--csv", *by).stdout.startswith("account,user,jobs,")
    assert run("report", *by).stdout.startswith("GPU energy by account, user: 10.5")


def test_months_are_local_and_in_order(accounts, report, time_zone):
    before_february = NOON + 16 * 86400 + 10 * 3600  # it ends at 23:00 UTC on 31 January
    deliver(
        accounts, record(1, start=NOON - 31 * 86400), record(2), record(3, start=before_february)
    )
    months = [(row["month"], row["jobs"]) for row in report("--by", "month")]
    assert months == [("2025-12", 1), ("2026-01", 2)]
    time_zone("EAST-1")
    months = [(row["month"], row["jobs"]) for row in report("--by", "month")]
    assert months == [("2025-12", 1), ("2026-01", 1), ("2026-02", 1)]


@pytest.mark.parametrize("name", ["user", "account", "partition", "cluster"])
@pytest.mark.parametrize("words", ["{0} a {0} b", "{0} a,b", "{0} b,a {0} nobody"])
def test_every_filter_takes_several_names(accounts, report, run, name, words):
    deliver(accounts, *(record(job_id, **{name: text}) for job_id, text in enumerate("abc")))
    words = words.format(f"--{name}").split()
    assert [job[name] for job in report(*words)] == ["a", "b"]
    assert [row[name] for row in report("--by", name, *words)] == ["a", "b"]
    assert "2 jobs" in run("report", *words).stdout


@pytest.mark.parametrize("arguments", [(), ("--by", "user")])
def test_utilisation_and_the_limit_are_means_over_gpu_time(accounts, report, arguments):
    long = [gpu(utilization_pct=100, enforced_limit_w=300), gpu(utilization_pct=213_066_706)]
    deliver(accounts, record(gpus=long, end=NOON + 3000))
    deliver(
        accounts,
        record(attempt=1, start=NOON + 4000, end=NOON + 5000, gpus=[gpu(utilization_pct=20)]),
    )
    (row,) = report(*arguments)
    assert row["utilization_pct"] == (100 * 3 + 20) / 4
    assert row["mean_power_limit_w"] == round((300 * 3 + 700 * 3 + 700) / 7, 2)
