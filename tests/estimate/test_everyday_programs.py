"""Programs that do not fill their windows neatly, on simulated cards that are new to us."""

import numpy as np
import pytest


@pytest.fixture
def score(monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath / "benchmarks")
    from everyday_programs import score

    return score


def holds(rows):
    return np.mean([abs(r["energy_j"] - r["reference_j"]) <= r["uncertainty_j"] for r in rows])


@pytest.mark.parametrize("program", ["cpu_first", "brief", "in_step", "back_to_back"])
def test_intervals_hold_on_a_part_time_sensor(score, program):
    assert holds(score("a100", program, 0) + score("a100", program, 1)) >= 0.9


def test_work_that_ends_in_stages_does_not_teach_a_slow_sensor(score):
    rows = score("rtx4090", "labels", 1)
    assert holds(rows) >= 0.9
    assert max(row["peak_share"] for row in rows) < 1.2
    profiles = [row["measurement"].gpus[0].profile for row in rows]
    assert max(profile.mean_lag_s for profile in profiles) < 0.1


def test_a_long_loop_shows_what_the_counter_sees(score):
    last = score("a100", "long_loop", 2)[-1]
    assert last["measurement"].gpus[0].counter.sees_more
    assert abs(last["energy_j"] - last["reference_j"]) < last["uncertainty_j"]
    assert last["uncertainty_j"] < 0.03 * last["reference_j"]
