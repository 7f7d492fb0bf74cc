"""The versions of Slurm on which the cluster tests run."""

import os
import subprocess
import tempfile
from pathlib import Path

SYSTEM, NEWER = "system", "24.11"
VERSIONS = (SYSTEM, NEWER)


def slurm_environment(version):
    """The variables that make a version's programs, and cluster.sh, the ones that run."""
    if version == SYSTEM:
        return {"PATH": os.environ["PATH"]}
    prefix = os.environ.get("TEST_SLURM_PREFIX", f"{tempfile.gettempdir()}/gpuenergy-slurm-{NEWER}")
    assert not os.path.lexists(prefix) or os.lstat(prefix).st_uid == 0, f"{prefix} is not root's"
    subprocess.run([Path(__file__).with_name("newer_slurm.sh"), prefix], check=True)
    assert NEWER in Path(prefix, "finished").read_text()
    return {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "SLURM_PREFIX": prefix}
