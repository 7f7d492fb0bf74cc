import itertools

import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.devices.simulated.cards import Card
from gpuenergy_magic.system.clock import now_s, sleep


def test_a_steady_drift_favours_neither_function(fake_time, world):
    calls, start_s = [], now_s()

    def step(name):
        calls.append(name)
        ge.burn(1 + (now_s() - start_s) / 100)

    comparison = ge.compare(a=lambda: step("a"), b=lambda: step("b"), number=1, runs=4)
    assert "".join(calls) == "abbaabba"
    assert comparison["b"].energy_ratio.value == pytest.approx(1, abs=0.005)
    assert "made in turns" in comparison.methods()


@pytest.mark.parametrize("card", ["h100", "a100"])
def test_by_default_both_reach_the_precision(fake_time, simulate, card):
    simulate(Card(card))
    comparison = ge.compare(lambda: ge.burn(0.2), lambda: ge.burn(0.1))
    first, second = comparison.entries
    assert (second.name, second.verdict) == ("<lambda> #2", "less")
    assert second.energy_ratio.value == pytest.approx(0.5, abs=0.02)
    assert len(first.result.runs) == len(second.result.runs)
    assert (first.result.stopped, first.result.warning_codes.count("budget_spent")) == (
        "precision",
        0,
    )


def test_the_budget_and_an_interrupt_keep_the_finished_runs(fake_time, world):
    def step():
        ge.burn(1)
        if next(calls) == 4:
            raise KeyboardInterrupt

    calls = itertools.count()
    assert ge.compare(step, step, number=1)[1].result.stopped == "interrupt"
    result = ge.compare(step, step, number=1, budget_s=3)[1].result
    assert (result.stopped, len(result.runs)) == ("budget", 3)


def test_without_a_gpu_each_function_runs_once():
    calls = []
    comparison = ge.compare(a=lambda: calls.append("a"), b=lambda: calls.append("b"))
    assert (calls, comparison["b"].verdict) == (["a", "b"], "unknown")


def test_a_result_may_have_the_name_of_an_option_but_not_stand_beside_a_function(repeated):
    assert ge.compare(runs=repeated(1), number=repeated(2))["number"].verdict == "more"
    with pytest.raises(ge.GpuEnergyError, match="only functions"):
        ge.compare(a=repeated(1), b=print)


@pytest.mark.parametrize("later_work", [False, True])
def test_a_body_that_uses_up_an_iterator_warns_and_one_that_compiles_does_not(
    fake_time, world, later_work
):
    batches = iter(range(5))

    def body():
        for _ in batches:
            ge.burn(0.1)
        ge.burn(0.01) if later_work else sleep(0.01)

    assert ("work_used_up" in ge.repeat(body, runs=2).warning_codes) != later_work


def test_turns_are_claimed_only_if_they_were_taken(fake_time, world, tmp_path):
    comparison = ge.compare(lambda: ge.burn(0.1), lambda: ge.burn(0.1), number=1, runs=2)
    comparison.save(tmp_path / "turns.json")
    assert "in turns" in ge.load(tmp_path / "turns.json").methods()
    assert "in turns" not in ge.compare(comparison[0].result, comparison[0].result).methods()


def test_no_precision_is_claimed_if_a_function_has_no_energy(fake_time, world):
    def lose_the_gpu():
        world.add_fault("lost", 0)
        ge.burn(0.5)

    comparison = ge.compare(a=lambda: ge.burn(0.5), b=lose_the_gpu)
    assert [entry.result.stopped for entry in comparison.entries] == ["unmeasured"] * 2


def test_an_option_that_functions_do_not_take_is_named():
    with pytest.raises(ge.GpuEnergyError, match="power_limit_w is of type int"):
        ge.compare(print, print, power_limit_w=300)
