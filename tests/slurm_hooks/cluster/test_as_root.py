"""What takes root to set up: other users, mounts, a disk that is really full, and cgroups."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.slurm_hooks.rig import wait_for

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize("name", ["config", "state"])
def test_what_another_user_owns_is_refused(rig, name):
    shutil.chown(getattr(rig, name), "nobody")
    assert "failed" in rig.prolog()
    assert rig.leftovers() == []


def test_check_names_an_accounting_directory_that_another_user_owns(rig):
    shutil.chown(rig.accounting, "nobody")
    assert "Others can forge records" in rig.cli("check", rig.hooks).stdout
    rig.set(write_as="nobody")
    subprocess.run(["chown", "-R", "nobody", rig.accounting], check=True)
    assert "nobody can write" in rig.cli("check", rig.hooks).stdout


def test_only_the_chosen_group_can_read(install):
    rig = install(options=("--write-as", "nobody", "--readers", "daemon"))
    rig.epilog()
    (path,) = rig.accounting.glob("jobs/0/*")
    for user, allowed in (("daemon", True), ("bin", False)):
        assert bool(as_user(user, "cat", path).stdout) == allowed


def as_user(user, *command):
    identity = {"user": user, "group": user, "extra_groups": []}
    return subprocess.run(command, capture_output=True, text=True, **identity)


@pytest.mark.parametrize("writer", ["root", "nobody"])
def test_users_can_read_their_own_records_and_change_none(install, writer):
    rig = install(options=("--write-as", writer, "--own-jobs"))
    for job, uid in ((11, 1), (22, 2)):  # daemon and bin
        rig.prolog(job, uid - 1, SLURM_JOB_UID=uid)
    wait_for(lambda: len(rig.records("running")) == 2)
    rig.epilog(11, SLURM_JOB_UID=1)
    assert "Each user can read their own jobs" in rig.cli("check", rig.hooks).stdout
    everything = list(rig.accounting.rglob("*"))
    for user, jobs in (("daemon", {"11"}), ("bin", {"22"}), ("sys", set())):
        readable = as_user(user, "grep", "-ohsP", r'"job_id":\K\d+', *everything).stdout
        assert set(readable.split()) == jobs
        assert as_user(user, "find", *everything, "-maxdepth", "0", "-writable").stdout == ""
        assert as_user(user, "cat", rig.accounting / "site.json").stdout


def test_without_acls_the_copies_stay_closed_and_check_says_so(install):
    rig = install(options=("--own-jobs",))
    subprocess.run(["mount", "-t", "ramfs", "-o", "mode=755", "none", rig.accounting], check=True)
    try:
        rig.epilog(SLURM_JOB_UID=1)
        assert rig.records(".users") == [rig.record()]
        assert as_user("daemon", "ls", rig.accounting / ".users" / "1").returncode != 0
        assert "no POSIX ACLs" in rig.cli("check", rig.hooks).stdout
    finally:
        subprocess.run(["umount", "--lazy", rig.accounting], check=True)


def test_records_wait_while_the_share_is_not_mounted(rig):
    (share := rig.root / "share").mkdir()
    mount = ["mount", "--bind", share, rig.accounting]
    subprocess.run(mount, check=True)
    rig.epilog(1)
    subprocess.run(["umount", rig.accounting], check=True)
    assert "not mounted" in rig.cli("install", rig.hooks).stderr
    rig.epilog(2)
    assert rig.records() == []
    subprocess.run(mount, check=True)
    try:
        rig.flush()
        assert [record["job_id"] for record in rig.records()] == [1, 2]
    finally:
        subprocess.run(["umount", "--lazy", rig.accounting], check=True)


def test_the_sampler_leaves_slurmds_cgroup_empty(rig):
    """The cgroups are the test's own, and the hook is shown no systemd."""
    mounts = map(str.split, Path("/proc/self/mounts").read_text().splitlines())
    unified = next(point for _, point, kind, *_ in mounts if kind == "cgroup2")
    top = Path(tempfile.mkdtemp(prefix="gpuenergy-test-", dir=unified))
    (service := top / "slurmd.service").mkdir()
    rig.set(leave_cgroup=True)
    join = f'mount -t tmpfs none /run && echo $$ >{service}/cgroup.procs && exec "$0"'
    try:
        rig.prolog(before=["/usr/bin/unshare", "--mount", "sh", "-c", join])
        wait_for(lambda: not (service / "cgroup.procs").read_text())
        assert str(min(rig.samplers())) in (top / "gpuenergy" / "cgroup.procs").read_text().split()
        service.rmdir()  # as systemd does when it restarts a service
        rig.work(1.0)
        rig.epilog()
        assert (rig.record()["complete"], rig.log()) == (True, "")
    finally:
        rig.kill_samplers()
        for folder in filter(Path.exists, (service, top / "gpuenergy", top)):
            wait_for(lambda folder=folder: not (folder / "cgroup.procs").read_text())
            folder.rmdir()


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
