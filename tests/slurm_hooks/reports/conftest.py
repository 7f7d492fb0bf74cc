import json
import os
import shlex
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import pytest

from slurm_hooks.cli import main
from slurm_hooks.reports import audit, sacct
from tests.cli.commands import run_in_process
from tests.slurm_hooks.reports.records import NOON

PLAIN_UID = os.geteuid() or 65534


@pytest.fixture(autouse=True)
def programs(request, monkeypatch, tmp_path_factory):
    """The only directory on PATH, so that no test asks the sacct of the host that it runs on."""
    directory = tmp_path_factory.mktemp("bin")
    if not request.node.get_closest_marker("cluster"):
        monkeypatch.setenv("PATH", str(directory))
    monkeypatch.setattr(sacct, "REPORT_LIMIT_S", 60.0)
    return directory


@pytest.fixture(autouse=True)
def time_zone():
    with pytest.MonkeyPatch.context() as patch:

        def enter(zone):
            patch.setenv("TZ", zone)
            time.tzset()

        enter("UTC")
        yield enter
    time.tzset()


@pytest.fixture
def accounts(tmp_path):
    (tmp_path / "accounts" / "jobs").mkdir(parents=True)
    return tmp_path / "accounts"


@pytest.fixture
def run(accounts):
    """Runs a subcommand, and checks its status."""

    def invoke(command, *arguments, status=0):
        words = [command, "--accounting-dir", accounts, *arguments]
        result = run_in_process(main, *words)
        assert result.exit_code == status, result.stderr
        return result

    return invoke


@pytest.fixture
def report(run):
    return lambda *words, **more: json.loads(run("report", "--json", *words, **more).stdout)


class FakeSlurm:
    def __init__(self, directory):
        self._path = directory / "database.json"
        self._path.write_text("{}")
        self.set(rows=[], version="22.05.8", admin=True, down=False, delay_s=0, writes=0)
        script = Path(__file__).with_name("fake_slurm.py")
        for name in ("sacct", "sacctmgr"):
            words = shlex.join([sys.executable, "-IS", str(script), str(self._path), name])
            (directory / name).write_text(f'#!/bin/sh\nexec {words} "$@"\n')
            (directory / name).chmod(0o755)

    def __getitem__(self, name):
        return json.loads(self._path.read_text())[name]

    def set(self, **changes):
        self._path.write_text(json.dumps(json.loads(self._path.read_text()) | changes))

    def add(self, job_id=7, start=NOON, **changes):
        row = {"Cluster": "lab", "JobIDRaw": str(job_id), "JobID": str(job_id), "JobName": "train"}
        row |= {"State": "COMPLETED", "Start": int(start), "End": int(start) + 3600}
        row |= {"User": "user1", "UID": 1001, "Account": "physics", "Partition": "main"}
        row |= {"NodeList": "n1", "AllocTRES": "cpu=1,gres/gpu=1,node=1"}
        row |= {"QOS": "normal", "ConsumedEnergyRaw": "0"}
        self.set(rows=[*self["rows"], row | {"AdminComment": ""} | changes])

    @property
    def comments(self):
        return [row["AdminComment"] for row in self["rows"]]


@pytest.fixture
def slurm(programs):
    return FakeSlurm(programs)


@pytest.fixture
def vouched(monkeypatch):
    """Totals pass their check against Slurm, for tests of what the records alone show."""
    monkeypatch.setattr(audit, "quick_audit", lambda *_, **__: audit.Audit(0, [], [], None))


@pytest.fixture
def public():
    """An accounting directory that any user can reach, as `tmp_path` is not."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture
def as_user(run, public):
    """Runs a subcommand on `public`, as a user to whom permissions apply."""
    # Python itself may lie where only root can read.
    for module in ("reports.command", "reports.billing_commands", "outputs.idle"):
        import_module(f"slurm_hooks.{module}")

    def invoke(command, *arguments, **options):
        own_uid = os.geteuid()
        os.seteuid(PLAIN_UID)
        try:
            return run(command, "--accounting-dir", public, *arguments, **options)
        finally:
            os.seteuid(own_uid)

    return invoke
