import pytest

from slurm_hooks.reports import sacct
from tests.slurm_hooks.reports.records import NOON, deliver, record


@pytest.fixture
def array(accounts, slurm):
    """As in Slurm, the last task has the array's own id."""
    for task, job_id in enumerate((124, 125, 123)):
        deliver(accounts, record(job_id))
        slurm.add(job_id, JobID=f"123_{task}")


def test_any_name_comes_through(accounts, slurm, report, run):
    deliver(accounts, record(7), record(8))
    slurm.add(7, JobName="a|b\nlab|8|\x1b[2J\udcff", State="CANCELLED by 0")
    slurm.add(8)
    assert [(job["name"], job["state"]) for job in report()] == [
        ("a|b\nlab|8|\x1b[2J\ufffd", "CANCELLED by 0"),
        ("train", "COMPLETED"),
    ]
    assert "a|b\\nlab|8|\\x1b[2J" in run("report").stdout
    assert report("--no-sacct")[0]["name"] is None


def test_a_job_never_takes_the_name_of_another_with_its_id(accounts, slurm, report):
    deliver(accounts, *(record(start=NOON + day * 86400) for day in range(3)))
    deliver(accounts, record(cluster="other", start=NOON + 1))
    slurm.add(JobName="first")
    slurm.add(JobName="elsewhere", Cluster="other")
    slurm.add(JobName="third", start=NOON + 2 * 86400)
    assert [job["name"] for job in report("--job", 7)] == ["first", "elsewhere", None, "third"]


@pytest.mark.usefixtures("array")
def test_array_ids(accounts, report, run):
    deliver(accounts, record(125, start=NOON - 86400), record(125, cluster="other"))
    assert [(job["job_id"], job["slurm_id"]) for job in report("--job", "123_1")] == [
        (125, "123_1")
    ]
    assert sorted(job["slurm_id"] for job in report("--job", "123_*")) == [
        "123_0",
        "123_1",
        "123_2",
    ]
    assert [job["slurm_id"] for job in report("--job", "123")] == ["123_2"]
    assert "'123_*' gives every task" in run("report", "--job", 123).stderr
    assert "knows no array task 123_9" in run("report", "--job", "123_9", status=1).stderr


@pytest.mark.usefixtures("array")
def test_a_task_with_no_record_is_named(slurm, run):
    slurm.add(126, JobID="123_3")
    assert "no record of 1 of the 4 tasks of 123_*" in run("report", "--job", "123_*").stderr


def test_an_array_id_without_sacct_says_what_to_do(run):
    assert "$SLURM_JOB_ID" in run("report", "--job", "123_1", status=1).stderr


def test_a_report_goes_on_when_sacct_fails(accounts, slurm, run):
    deliver(accounts, record())
    slurm.set(down=True)
    result = run("report", "--job", 7)
    assert result.stdout.startswith("Job 7: 1.0")
    assert "Connection refused" in result.stderr


def test_a_report_goes_on_when_sacct_hangs(accounts, slurm, run, monkeypatch):
    deliver(accounts, record())
    slurm.set(delay_s=3600)
    monkeypatch.setattr(sacct, "REPORT_LIMIT_S", 0.2)
    result = run("report", "--job", 7)
    assert result.stdout.startswith("Job 7: 1.0")
    assert "did not answer in time" in result.stderr
