import grp
import os

import pytest

from slurm_hooks.records.accounting_dir import AccountingDir
from slurm_hooks.site.config import Config
from tests.slurm_hooks.reports.records import line, record

BILLING_FOLDERS = ("closed", ".invoices", ".acknowledged")


@pytest.fixture
def writer(tmp_path):
    places = {"state_dir": str(tmp_path / "state"), "accounting_dir": str(tmp_path)}
    return lambda **settings: AccountingDir(Config(version=1, **places, **settings))


@pytest.mark.parametrize("own_jobs", [False, True])
def test_closing_the_records_closes_the_invoices_too(tmp_path, writer, own_jobs):
    for name in BILLING_FOLDERS:
        (tmp_path / name).mkdir(0o755)
    writer(readers="owner", own_jobs=own_jobs).prepare("/absent")
    assert {(tmp_path / name).stat().st_mode & 0o777 for name in BILLING_FOLDERS} == {0o700}


def test_a_link_in_place_of_the_invoices_is_left_alone(tmp_path, writer):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere").chmod(0o755)
    (tmp_path / ".invoices").symlink_to("elsewhere")
    writer(readers="owner").prepare("/absent")
    assert (tmp_path / "elsewhere").stat().st_mode & 0o777 == 0o755


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("name", ["7.lab.n1.jsonl", ".7.lab.n1.jsonl"])
def test_a_provisional_record_is_never_written_through_a_link(tmp_path, writer, link, name):
    (other := tmp_path / "other").write_text("kept")
    (tmp_path / "running").mkdir()
    link(other, tmp_path / "running" / name)
    writer(readers="owner").publish_running(provisional := record(running=True))
    (path,) = (tmp_path / "running").iterdir()
    assert (path.read_bytes(), path.lstat().st_mode & 0o777) == (line(provisional), 0o600)
    assert other.read_text() == "kept"


def test_a_provisional_record_belongs_to_the_readers_group(tmp_path, writer):
    group = grp.getgrgid(os.getegid() if os.geteuid() else 1)  # root can use a group not its own
    writer(readers=group.gr_name).publish_running(record(running=True))
    status = (tmp_path / "running/7.lab.n1.jsonl").stat()
    assert (status.st_gid, status.st_mode & 0o777) == (group.gr_gid, 0o640)
