"""Every test has a home directory of its own, and none can reach a real GPU."""

import os
import sys
from pathlib import Path

import pytest

from gpuenergy_magic.engine import recording
from gpuenergy_magic.engine.sampling import shared
from gpuenergy_magic.engine.simulated.cards import Card
from gpuenergy_magic.engine.simulated.world import World

NO_REAL_NVML = str(Path(__file__).with_name("no_real_nvml"))
SHARED = Path(__file__).parents[2] / "shared"

sys.path.insert(0, NO_REAL_NVML)
# Tests run side by side, and BLAS threads would only get in each other's way.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    for name in list(os.environ):
        if name.startswith(("GPUENERGY_", "CUDA_", "SLURM_")) or name == "WORLD_SIZE":
            monkeypatch.delenv(name)
    for name in ("CONFIG", "CACHE", "STATE"):
        monkeypatch.setenv(f"XDG_{name}_HOME", str(home / name.lower()))
    monkeypatch.setenv("IPYTHONDIR", str(home / "ipython"))
    monkeypatch.setenv("PYTHONPATH", NO_REAL_NVML, prepend=os.pathsep)
    yield
    for left_open in recording.open_recordings():
        left_open.stop()
    shared.forget_sampler()


@pytest.fixture
def simulate(monkeypatch, tmp_path_factory):
    """`simulate(Card(), Card("a100"))` switches a fresh simulated host on, and returns it."""

    def create(*cards):
        world = World.create(tmp_path_factory.mktemp("world"), cards or [Card()])
        monkeypatch.setenv("GPUENERGY_SIMULATE", str(world.directory))
        return world

    return create


@pytest.fixture
def world(simulate):
    """One simulated H100."""
    return simulate()


@pytest.fixture
def traces():
    if not (SHARED / "traces").is_dir():
        pytest.skip("the recordings are not in ../shared/traces")
    return SHARED / "traces"
