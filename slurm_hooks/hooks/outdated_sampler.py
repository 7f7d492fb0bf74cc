"""Replaces a sampler of an earlier release by the installed one, if it imports this module.

Such a sampler imports some modules only when it needs them, and after an upgrade those do not fit
the ones that it has. So they import this first. The present sampler does so as it starts.
"""

import os
import sys

_SAMPLER = f"{__package__}.job_sampler"

if _SAMPLER in sys.orig_argv and hasattr(sys.modules.get(_SAMPLER), "JobSampler"):
    # The process keeps its id and start time, so sampler.json stays true.
    os.execv(sys.executable, sys.orig_argv)
