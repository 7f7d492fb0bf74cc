import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.engine.live import LiveFeed
from gpuenergy_magic.engine.simulated.cards import Card
from gpuenergy_magic.measurement import recording_of


def test_snapshots_follow_the_gpu_in_use_from_the_first_moment(simulate):
    world = simulate(Card(), Card())
    with ge.measure() as m:
        feed = LiveFeed(recording_of(m))
        first = feed.snapshot()
        ge.label("work")
        ge.burn(1.5, gpu=1)
        later = feed.snapshot()
    assert (first.energy_j or 0) < later.energy_j < m.energy_j
    assert later.peak_power_w == pytest.approx(680, rel=0.02)
    assert [gpu.uuid for gpu in later.gpus] == [world.uuid(1)]
    assert (later.simulated, later.phases[-1].label) == (True, "work")
