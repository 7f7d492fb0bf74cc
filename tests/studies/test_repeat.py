from functools import partial

import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.devices.simulated.cards import Card
from gpuenergy_magic.recording.ownership import open_recordings
from gpuenergy_magic.system.clock import now_s, sleep


def test_a_repeat_finds_the_true_power(fake_time, world):
    world.add_load(0, now_s(), now_s() + 60, 400)
    result = ge.repeat(lambda: sleep(0.002), budget_s=1, per=(8, "images"), label="x")
    assert result.mean_power_w == pytest.approx(475, rel=0.01)
    assert result.energy_per_unit_j == pytest.approx(result.energy_j / 8)
    assert result.runs[0].work.count == 8 * result.number
    assert repr(result).startswith("SIMULATED: x: ")
    assert not open_recordings()


def test_work_counted_in_the_body_is_for_one_execution(fake_time, world):
    result = ge.repeat(lambda: ge.count(32, "tokens"), number=5, runs=2)
    assert (result.work.count, result.work.unit) == (32, "tokens")


def failing_at(call, error):
    calls = iter(range(1, 1000))

    def body():
        if next(calls) == call:
            raise error

    return body


def test_an_interrupt_keeps_the_finished_runs(fake_time, world):
    result = ge.repeat(failing_at(8, KeyboardInterrupt), number=3, runs=5)
    assert (result.stopped, len(result.runs)) == ("interrupt", 2)
    assert result.warning_codes[0] == "repeat_interrupted"
    assert not open_recordings()


@pytest.mark.parametrize(("call", "error"), [(1, KeyboardInterrupt), (8, ValueError)])
def test_other_endings_reach_the_caller_and_restore_the_limit(fake_time, world, call, error):
    with pytest.raises(error):
        ge.repeat(failing_at(call, error), number=3, runs=5, power_limit_w=300)
    world.refresh()
    assert world.requested_limits_w == [700]
    assert not open_recordings()


def test_a_precision_out_of_reach_says_what_to_change(fake_time, world):
    result = ge.repeat(lambda: ge.burn(0.01), precision=1e-6, budget_s=0.4)
    assert result.stopped == "budget"
    assert result.warning_codes[0] == "budget_spent"


def test_without_a_gpu_the_body_runs_once_and_the_reason_is_given():
    calls = []
    result = ge.repeat(lambda: calls.append(1))
    assert (result.energy_j, result.stopped, calls) == (None, "unmeasured", [1])
    assert result.warning_codes[0] == "not_measured"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"number": 0}, "loops"),
        ({"number": 2.5}, "loops"),
        ({"runs": 10**6}, "10,000"),
        ({"precision": 1}, "0.01 is for 1%"),
        ({"precision": "1%"}, "fraction"),
        ({"precision": float("nan")}, "fraction"),
        ({"budget_s": -1}, "budget"),
        ({"per": 4096}, "tokens"),
        ({"per": (0, "tokens")}, "above 0"),
        ({"gpus": [5]}, "5"),
    ],
)
def test_bad_options_are_refused_before_the_body_runs(fake_time, world, options, cause):
    with pytest.raises(ge.GpuEnergyError, match=cause):
        ge.repeat(lambda: pytest.fail("the body ran"), **options)


def test_counts_add_to_the_work_given_as_in_a_single_measurement(fake_time, world):
    def body():
        ge.count(100, "tokens")

    assert ge.repeat(body, number=3, runs=2, per=(8, "tokens")).work.count == 108
    other = ge.repeat(body, number=3, runs=2, per=(8, "images"))
    assert other.work.count == 8
    assert other.counts == {"images": 8, "tokens": 100}


def test_a_body_whose_call_does_no_work_is_refused():
    async def step(**_values):
        pass

    for attempt in (lambda: ge.repeat(step), lambda: ge.sweep(step, {"x": [1]})):
        with pytest.raises(ge.GpuEnergyError, match="async"):
            attempt()


@pytest.mark.parametrize("card", ["h100", "a100", "rtx4070"])
def test_the_interval_holds_for_runs_that_are_shorter_than_a_reading(fake_time, simulate, card):
    full_load_w = simulate(Card(card)).models[0].full_load_w
    for duration_s in (0.004, 0.006, 0.017):
        found = ge.repeat(partial(ge.burn, duration_s), number=1, runs=7)
        assert found.energy_j == pytest.approx(full_load_w * duration_s, abs=found.uncertainty_j)
