import numpy as np
import pytest

from gpuenergy_magic.devices.protocol import Status
from gpuenergy_magic.estimate.status_log import COLUMNS, StatusLog, with_status_rows


def test_the_columns_are_what_the_sampler_writes():
    assert Status._fields == COLUMNS


def test_merging_rows_keeps_means_peaks_and_unknowns():
    time_s = np.arange(5000.0)
    values = np.random.default_rng(0).uniform(0, 100, (5000, len(COLUMNS)))
    values[:, COLUMNS.index("memory_clock_mhz")] = np.nan
    merged, whole = StatusLog.empty(), np.array([[0.0, 4999.0]])
    for part in np.array_split(np.arange(5000), 9):
        merged = with_status_rows(merged, time_s[part], values[part], 50)
    full = StatusLog(time_s, values)
    assert len(merged.time_s) <= 100
    assert merged.means("sm_clock_mhz", whole) == pytest.approx(full.means("sm_clock_mhz", whole))
    assert merged.peaks("temperature_c", whole) == full.peaks("temperature_c", whole)
    assert np.isnan(merged.means("memory_clock_mhz", whole))
