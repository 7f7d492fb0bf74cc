"""A hook that dies at each point at which it changes a file."""

import os
import sys
import traceback
from itertools import count

import pytest

from gpuenergy_magic.system.clock import now_s
from slurm_hooks.node import processes
from slurm_hooks.node.hooks import run_epilog, run_prolog

KILLED = 9
HOOKS = [run_prolog, run_epilog]


def run_until(rig, hook, job, change):
    """Run a hook in a fork that dies before its nth change of a file. True if it did."""
    if (pid := os.fork()) == 0:
        changes = count()

        def die(event, _arguments):
            if event in ("os.rename", "os.remove", "os.rmdir") and next(changes) == change:
                os._exit(KILLED)

        try:
            sys.addaudithook(die)
            os.environ.update(rig.environment(job))
            processes.start = lambda *_: 0  # no sampler
            hook(str(rig.config), now_s() - 1)
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, KILLED)
    return status == KILLED


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("victim", HOOKS)
def test_each_job_gets_exactly_one_record(rig, victim):
    for job in count(1):
        died = [run_until(rig, h, job, job - 1 if h is victim else -1) for h in HOOKS]
        if not any(died):
            break
    assert job > 4
    rig.epilog(job)  # the last to die may have been the child that delivers
    assert sorted(record["job_id"] for record in rig.records()) == list(range(1, job + 1))
    assert rig.leftovers() == []
