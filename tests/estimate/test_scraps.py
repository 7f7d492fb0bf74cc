"""The estimator on what a killed job or a failing driver leaves: a few readings, or stuck ones."""

import numpy as np
import pytest

from gpuenergy_magic.estimate.counter import CounterLog, gain_of
from gpuenergy_magic.estimate.status_log import COLUMNS, StatusLog
from gpuenergy_magic.estimate.step_fit import FitOptions
from gpuenergy_magic.results.gpu_summary import summarise_gpu
from gpuenergy_magic.sensors.evidence import CounterEvidence
from tests.estimate.synthetic import SENSORS, Rig, random_loads


def test_a_stalled_counter_has_no_scale():
    assert gain_of(CounterEvidence(scale_sum=0.0, scale_weight=1e4)) is None


def scrap(model, source, seed):
    chance = np.random.default_rng(seed)
    rig = Rig(model, source, random_loads(seed, 1.0, 2) if seed % 3 else (), seed, until_s=3)
    first = chance.integers(len(rig.time_s) - 1)
    rows = slice(first, first + chance.choice([2, 3, 6, 20, 200]))
    rig.time_s, rig.power_w = rig.time_s[rows], rig.power_w[rows]
    spans_s = chance.choice([0.002, 0.1, 0.2, 0.37], chance.integers(9))
    read_s = rig.time_s[0] - 0.05 + np.cumsum(spans_s)
    energy_j = np.array([rig.true_j(0, np.floor(10 * time_s) / 10) for time_s in read_s])
    counter = CounterLog(read_s, 1000 + chance.choice([0, 0.3, 1, 1, 3]) * energy_j, 0 * read_s)
    status = np.full((len(read_s), len(COLUMNS)), np.nan)
    status[:, COLUMNS.index("utilization_pct")] = chance.choice([0, 40, 100], len(read_s))
    start_s = rig.time_s[0] + chance.uniform(-0.1, 0.1)
    window_s = np.array([[start_s, start_s + chance.choice([0.001, 0.1, 1])]])
    return rig.trace(counter=counter, status=StatusLog(read_s, status)), window_s


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("model", "source"), SENSORS)
def test_any_scrap_gives_a_possible_figure_or_none(model, source):
    known = 0
    for seed in range(60):
        gpu = summarise_gpu(*scrap(model, source, seed), FitOptions()).gpu
        if gpu.energy_j is not None:
            known += 1
            assert all(0 <= j < np.inf for j in (gpu.energy_j, gpu.uncertainty_j)), seed
    assert known > 20
