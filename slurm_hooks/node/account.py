"""Replaces a sampler of release 0.1.0 by the installed one, if it imports this module.

That sampler imports it about a second after it starts. If the package was upgraded in that second,
the code that it wants is gone, and it could never fold its readings: they would fill the disk.
"""

import os
import sys

_RELEASED, _INSTALLED = "slurm_hooks.node.sampler", "slurm_hooks.hooks.job_sampler"

if _RELEASED in sys.orig_argv:
    # The process keeps its id and start time, so sampler.json stays true.
    os.execv(sys.executable, [_INSTALLED if word == _RELEASED else word for word in sys.orig_argv])
