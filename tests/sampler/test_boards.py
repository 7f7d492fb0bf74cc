"""Which boards count, and which are read, when no GPUs were chosen."""

import os
from pathlib import Path

import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.devices.simulated.cards import Card
from gpuenergy_magic.sampler.client import shared_sampler
from gpuenergy_magic.system.clock import now_s, sleep

pytestmark = pytest.mark.usefixtures("fake_time")


def indices(m):
    return [gpu.nvml_index for gpu in m.gpus]


@pytest.mark.parametrize("also_on_first", [False, True])
@pytest.mark.parametrize(("before_s", "after_s"), [(0.02, 1), (6.0, 0), (6.13, 0.01), (6.25, 3)])
def test_a_child_that_comes_and_goes_between_two_looks(simulate, before_s, after_s, also_on_first):
    world = simulate(*[Card()] * 3)
    with ge.measure() as m:
        (ge.burn if also_on_first else sleep)(before_s)
        world.add_load(1, now_s(), now_s() + 0.05, 300)
        sleep(0.05 + after_s)
    assert indices(m) == [0] * also_on_first + [1]
    assert "owner_unknown" in m.warning_codes


@pytest.mark.parametrize("crowded", [False, True])
@pytest.mark.parametrize("other_stays_s", [0, 5])
@pytest.mark.parametrize("before_s", [0.01, 0.7, 0.83, 6.06, 12.19])
def test_a_brief_child_on_another_programs_board(simulate, before_s, other_stays_s, crowded):
    world = simulate(Card(), Card())
    ge.burn(0.01)
    if crowded:
        ge.measure().start().stop()
    world.add_context(1, 1, end_s=now_s() + before_s + other_stays_s)
    world.add_load(1, now_s(), now_s() + before_s + other_stays_s, 300)
    with ge.measure() as m:
        sleep(before_s)
        world.add_context(1, os.getpid(), end_s=now_s() + 0.11)
        world.add_load(1, now_s(), now_s() + 0.11, 300)
        sleep(1)
    assert indices(m) == [0, 1]


@pytest.mark.parametrize("before_s", [4.2, 4.25, 4.3, 4.35])
def test_a_child_that_only_the_outer_measurements_look_has_seen(simulate, before_s):
    world = simulate(Card(), Card())
    with ge.measure() as outer:
        sleep(before_s)
        with ge.measure() as inner:
            sleep(0.003)
            world.add_context(1, os.getpid(), end_s=now_s() + 0.13)
            world.add_load(1, now_s(), now_s() + 0.13, 300)
            sleep(1)
    assert indices(outer) == indices(inner) == [1]


@pytest.mark.parametrize("before_s", [0.1, 0.2, 0.3, 0.4])
def test_a_list_of_processes_that_is_older_than_the_work_is_not_believed(simulate, before_s):
    world = simulate(Card(), Card())
    ge.burn(0.01)
    with ge.measure(0), ge.measure() as m:
        sleep(before_s)
        world.add_context(1, 1)
        world.add_load(1, now_s(), now_s() + 1, 300)
        sleep(1.2)
    assert indices(m) == [0]


@pytest.mark.parametrize("pause_s", [0.0, 0.05, 0.1])
def test_a_cell_that_is_first_to_use_a_second_board(simulate, pause_s):
    simulate(*[Card()] * 3)
    with ge.measure():
        ge.burn(0.01)
    sleep(pause_s)
    with ge.measure() as m:
        sleep(0.01)
        ge.burn(0.01, gpu=1)
    assert indices(m) == [0, 1]


def test_another_programs_board_stays_out_when_that_program_ends(simulate):
    world = simulate(Card(), Card())
    world.add_context(1, 1, end_s=now_s() + 2.3)
    world.add_load(1, now_s() + 2.1, now_s() + 2.3, 300)
    with ge.measure() as m:
        ge.burn(5)
    assert (indices(m), m.warnings) == ([0], [])


@pytest.mark.parametrize("last_s", [0.01, 5])
def test_another_ranks_board_is_not_read_until_it_is_taken_up(simulate, last_s):
    world = simulate(Card(), Card())
    world.add_context(1, 1)
    world.add_load(1, now_s() + 20, now_s() + 30, 300)
    with ge.measure() as m:
        start_s = now_s()
        ge.burn(12)
        readings = Path(shared_sampler().index.directory, f"{world.uuid(1)}.buffer")
        size = os.path.getsize(readings)
        ge.burn(30)
        assert os.path.getsize(readings) == size
        ge.burn(last_s, gpu=1)
        end_s = now_s()
    assert (indices(m), m.complete) == ([0, 1], True)
    second = m.gpus[1]
    assert abs(second.energy_j - world.true_energy_j(1, start_s, end_s)) < second.uncertainty_j
    assert second.uncertainty_j < 0.03 * second.energy_j


def test_a_board_that_is_first_used_just_after_the_end_stays_out(simulate):
    simulate(Card("a100"), Card("a100"))
    with ge.measure() as first:
        ge.burn(1)
    with ge.measure() as second:
        sleep(0.02)
        ge.burn(1, gpu=1)
    assert (indices(first), indices(second)) == ([0], [0, 1])
