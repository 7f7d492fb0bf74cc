"""What takes root to set up: other owners, a group of readers, and a disk that is really full."""

import os
import shutil
import subprocess

import pytest

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize("name", ["config", "state"])
def test_what_another_user_owns_is_refused(rig, name):
    shutil.chown(getattr(rig, name), "nobody")
    assert "failed" in rig.prolog()
    assert rig.leftovers() == []


def test_check_names_an_accounting_directory_that_another_user_owns(rig):
    shutil.chown(rig.accounting, "nobody")
    assert "Its owner can forge records" in rig.cli("check", rig.hooks).stdout
    rig.set(write_as="nobody")
    subprocess.run(["chown", "-R", "nobody", rig.accounting], check=True)
    assert "nobody can write" in rig.cli("check", rig.hooks).stdout


def test_only_the_chosen_group_can_read(install):
    rig = install(options=("--write-as", "nobody", "--readers", "daemon"))
    rig.epilog()
    (path,) = rig.accounting.glob("jobs/0/*")
    for user, allowed in (("daemon", True), ("bin", False)):
        identity = {"user": user, "group": user, "extra_groups": []}
        assert (
            bool(subprocess.run(["cat", path], capture_output=True, **identity).stdout) == allowed
        )


def test_a_record_is_delivered_although_the_nodes_disk_is_full(rig):
    subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m,mode=755", "none", rig.state], check=True
    )
    try:
        rig.prolog()
        subprocess.run(["dd", "if=/dev/zero", f"of={rig.state}/filler"], capture_output=True)
        assert os.statvfs(rig.state).f_bavail == 0
        rig.work(1.0)
        rig.epilog()
        record = rig.record()
        assert record["complete"]
        assert record["energy_j"] == pytest.approx(rig.true_energy_j(record), rel=0.02)
    finally:
        rig.kill_samplers()
        subprocess.run(["umount", "--lazy", rig.state], check=True)
