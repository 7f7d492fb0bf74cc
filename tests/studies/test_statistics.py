import numpy as np
import pytest

from gpuenergy_magic.studies.pooling import spread_of, student_t
from gpuenergy_magic.studies.side_by_side import ratio_of


@pytest.mark.parametrize(("degrees", "table"), [(2, 4.303), (5, 2.571), (10, 2.228), (60, 2.000)])
def test_student_t_matches_the_tables(degrees, table):
    assert student_t(degrees) == pytest.approx(table, rel=2e-3)


@pytest.mark.parametrize("count", [2, 3, 7, 30])
def test_the_interval_holds_the_true_mean_95_times_in_100(count):
    samples = np.random.default_rng(1).normal(100, 3, (2000, count))
    held = np.mean([abs((s := spread_of(row)).mean - 100) <= s.half_width for row in samples])
    assert 0.94 < held < 0.995


def test_more_runs_do_not_hide_a_drift():
    spread = spread_of(np.linspace(100, 104, 400))
    assert spread.drift_is_clear
    assert spread.half_width >= 2


def test_a_ratio_with_wide_intervals_still_holds_the_truth():
    random = np.random.default_rng(2)
    pairs = zip(random.normal(20, 3, 4000), random.normal(10, 2, 4000), strict=True)
    ratios = [ratio_of(top, 1.96 * 3, bottom, 1.96 * 2) for top, bottom in pairs]
    held = np.mean([one.low <= 2 <= (one.high or np.inf) for one in ratios])
    assert held == pytest.approx(0.95, abs=0.012)


def test_a_baseline_that_may_be_zero_leaves_the_ratio_unbounded():
    ratio = ratio_of(5, 1, 2, 3)
    assert (ratio.value, ratio.low, ratio.high, ratio.excludes_one) == (
        2.5,
        pytest.approx(880**0.5 / 10 - 2),
        None,
        False,
    )
