from contextlib import ExitStack

import pytest

from gpuenergy_magic.meters.simulated.cards import Card
from tests.slurm_hooks.rig import Rig


@pytest.fixture
def install():
    """Hooks on simulated cards, with time enough for a loaded machine."""
    with ExitStack() as stack:

        def create(*cards, options=(), **settings):
            settings = {"time_limit_s": 60} | settings
            return stack.enter_context(Rig(cards or [Card(), Card()], *options, **settings))

        yield create


@pytest.fixture
def rig(install):
    return install()
