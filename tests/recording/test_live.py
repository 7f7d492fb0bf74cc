import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.measurement import window_of
from gpuenergy_magic.meters.simulated.cards import Card


def test_snapshots_follow_the_gpu_in_use_from_the_first_moment(fake_time, simulate):
    world = simulate(Card(), Card())
    with ge.measure() as m:
        first = window_of(m).snapshot()
        ge.label("work")
        ge.burn(1.5, gpu=1)
        later = window_of(m).snapshot()
    assert (first.energy_j or 0) < later.energy_j < m.energy_j
    assert later.peak_power_w == pytest.approx(680, rel=0.02)
    assert [gpu.uuid for gpu in later.gpus] == [world.uuid(1)]
    assert (later.simulated, later.phases[-1].label) == (True, "work")
