"""Reading K20Power's `.trace` file, and that program's own formula for true power."""

import re
from dataclasses import replace

import numpy as np

from ...engine.analysis import assemble, window_array
from ...engine.estimate.arrays import Floats, range_maxima, running_total
from ...engine.estimate.samples import MIN_GAP_S
from ...engine.result import Active, GpuResult, Result, Series
from ...engine.sensor import SensorProfile
from ...engine.trace import Window
from . import query_csv
from .options import LoadOptions
from .readings import Readings
from .series import saved_board
from .text import Text
from .timeline import usual_interval_s

PROFILE_NAME = "k20power"
PROFILE = SensorProfile(
    name="K20Power's formula",
    kind="lag",
    period_s=0.014,
    response_s=0.84,
    timing_error_s=0.03,
    provenance="published",
    reference="Burtscher, Zecena and Zong, GPGPU 2014",
)
_ACTIVE_ABOVE_W = 55.0
_K20_LIMIT_W = 225.0
_MOST_ROWS = 500_000


def read(text: Text, options: LoadOptions) -> Readings | None:
    if not any(re.match(r'[\s"]*K20Power \d', line) for line in text.head[:5]):
        return None
    readings = query_csv.read(text, options)
    if readings is None:
        return None
    notes = (re.fullmatch(r'"?(.*?)"?[\s,;]+#([a-z ]+)[\s,;]*', line) for line in text.head[:10])
    facts = {note[2].strip(): note[1].strip() for note in notes if note}
    command = facts.get("command line", "")
    true_w = readings.gpus[0].take("true_power")
    return replace(
        readings,
        host=facts.get("hostname"),
        simulated=command.startswith("GPUENERGY_SIMULATE="),
        highest_true_w=float(np.nan_to_num(true_w).max()),
    )


def true_power_w(time_s: Floats, power_w: Floats, limit_w: float) -> Floats:
    true_w = power_w.copy()
    true_w[1:-1] += PROFILE.response_s * (power_w[2:] - power_w[:-2]) / (time_s[2:] - time_s[:-2])
    return true_w.clip(0, limit_w)


def by_its_formula(
    result: Result, samples: list[tuple[Floats, Floats]], highest_true_w: float
) -> Result:
    """The result with K20Power's true power, energy and active sums in place of the estimator's.

    The file does not record the power limit, but its third column never passes it.
    """
    phases = [Window(phase.label, phase.start_s, phase.end_s) for phase in result.phases]
    windows_s = window_array(0.0, result.duration_s, phases)
    boards, active_s, active_j = [], 0.0, 0.0
    for place, (gpu, (time_s, power_w)) in enumerate(zip(result.gpus, samples, strict=True)):
        boards.append(board := saved_board(result, place))
        if len(time_s) < 2:
            continue
        seen_w = highest_true_w if highest_true_w > _ACTIVE_ABOVE_W else _K20_LIMIT_W
        true_w = true_power_w(time_s, power_w, gpu.power_limit_w.start or seen_w)
        spans_s = np.diff(time_s)
        # Gaps are left out, and the estimator has warned of them.
        spans_s *= spans_s <= max(MIN_GAP_S, 4 * usual_interval_s(time_s))
        totals_j = running_total(spans_s * true_w[1:])
        energy_j = np.diff(np.interp(windows_s, time_s, totals_j))[:, 0]
        known_s = np.diff(np.interp(windows_s, time_s, running_total(spans_s)))[:, 0]
        energy_j[known_s <= 0] = np.nan
        idle_w = np.nan if gpu.idle is None else gpu.idle.power_w
        board.figures |= {
            "energy_j": energy_j,
            "mean_power_w": energy_j / known_s,
            "above_idle_energy_j": np.maximum(energy_j - idle_w * known_s, 0),
            "peak_power_w": range_maxima(true_w, *np.searchsorted(time_s, windows_s.T)),
        }
        board.details |= {"profile": PROFILE, "series": _series(gpu, time_s, power_w, true_w)}
        active_spans_s = spans_s * (true_w[1:] > _ACTIVE_ABOVE_W)
        active_s += float(active_spans_s.sum())
        active_j += float(active_spans_s @ true_w[1:])
    return replace(
        assemble(boards, 0.0, result.duration_s, phases),
        warnings=result.warnings,
        active=Active(duration_s=active_s, energy_j=active_j, threshold_w=_ACTIVE_ABOVE_W),
    )


def _series(gpu: GpuResult, time_s: Floats, power_w: Floats, true_w: Floats) -> Series:
    kept = slice(None, None, len(time_s) // _MOST_ROWS + 1)
    rows = (np.searchsorted(gpu.series.time_s, time_s[kept], "right") - 1).clip(min=0)
    columns = {name: values[rows] for name, values in gpu.series.columns().items()}
    own = {"time_s": time_s[kept], "raw_w": power_w[kept], "corrected_w": true_w[kept]}
    return Series(**columns | own)
