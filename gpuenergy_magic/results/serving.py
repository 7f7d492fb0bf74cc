"""Adds to a result what one more unit of work costs, and each request's energy."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..arrays import Flags, Floats, integral_at, rows_at, running_total
from ..estimate import unit_costs, work_shares
from ..estimate.status_log import highest_idle_w
from ..estimate.unit_costs import UnitCost
from ..estimate.work_shares import SAME_STEP_S, Periods, running_work
from ..notices import WarningCode
from .counts import work_in
from .gpu_summary import NEGLIGIBLE_S
from .result import Request, Result

_LEAST_IDLE_S = 0.3
_MOST_SLOWDOWN = 2.0
"""Other requests in a batch slow a request by up to this factor. Any more time was waiting."""
_MOST_UNLISTED = 0.2
"""A table that lacks a larger share of the GPU's work gets a warning."""
_UNITS = ("input tokens", "output tokens")


class RequestsWarning(WarningCode):
    REQUESTS_UNCOVERED = (
        "Power readings are missing for {count:,} of the requests, in whole or in part."
    )
    REQUESTS_MISS_WORK = (
        "At least {share:.0%} of the GPU's work belongs to none of these requests. Check that all "
        "are listed, and that their times are Unix times or count from the first power reading."
    )
    REQUESTS_ALIGNED = (
        "vLLM's benchmark saves no time of day, so its requests were placed where they match the "
        "power best. The first starts at {start_s:.2f} s."
    )


def total_power(result: Result) -> tuple[Floats, Floats]:
    """Return times, and all the GPUs' power from each to the next. NaN is unknown."""
    time_s = np.unique(np.hstack([0, result.duration_s, *(g.series.time_s for g in result.gpus)]))
    power_w = np.full(len(time_s) - 1, 0.0 if result.gpus else np.nan)
    for gpu in result.gpus:
        rows = np.searchsorted(gpu.series.time_s, time_s[:-1], "right")
        power_w += np.append(np.nan, gpu.series.corrected_w)[rows]
    return time_s, power_w


def _idle_w(result: Result) -> float:
    """Return all the GPUs' idle power. NaN is unknown."""
    return sum(gpu.idle.power_w if gpu.idle else np.nan for gpu in result.gpus)


def with_unit_costs(
    result: Result, counted_s: Floats, totals: Mapping[str, Sequence[float]]
) -> Result:
    """Fit the unit costs, given when work was counted and each unit's total up to those times."""
    result = replace(result, unit_costs=dict.fromkeys(result.counts, UnitCost()))
    too_few = len(counted_s) < unit_costs.FEWEST_BINS
    if result.duration_s < unit_costs.SHORTEST_FIT_S or too_few or not result.gpus:
        return result
    time_s, power_w = total_power(result)
    busy = unit_costs.busy_steps(time_s, power_w, counted_s, _idle_w(result))
    # Each count's work was done in the busy time since the count before. This clock shows that.
    clock_s = running_total(np.diff(time_s) * (busy + 1e-6))
    edges_s = np.interp(unit_costs.bin_edges_s(result.duration_s), time_s, clock_s)
    at_s = np.interp(np.append(0, counted_s), time_s, clock_s)
    counts = {unit: np.diff(np.interp(edges_s, at_s, [0, *own])) for unit, own in totals.items()}
    return _fitted(result, time_s, power_w, busy, counts)


def _fitted(
    result: Result, time_s: Floats, power_w: Floats, busy: Flags, counts: dict[str, Floats]
) -> Result:
    """Return the result with its unit costs, given each unit's count in each bin."""
    steps_s, edges_s = np.diff(time_s), unit_costs.bin_edges_s(result.duration_s)
    idle = ~busy & ~np.isnan(power_w)
    if steps_s[idle].sum() > _LEAST_IDLE_S:
        low_w, idle_w, high_w = np.quantile(power_w[idle], [0.25, 0.5, 0.75])
    else:  # the server was never idle, but the sampler may have seen that before or after
        low_w = idle_w = high_w = _idle_w(result)
    energy_j, missing_s, busy_s = (
        np.diff(integral_at(time_s, values.astype(float), edges_s))
        for values in (np.nan_to_num(power_w - np.nan_to_num(idle_w)), np.isnan(power_w), busy)
    )
    energy_j[missing_s > NEGLIGIBLE_S] = np.nan
    counts = {unit: own for unit, own in counts.items() if result.counts.get(unit)}
    busy_cost, *costs = unit_costs.fit_costs(energy_j, busy_s, list(counts.values()))
    result = replace(result, unit_costs=result.unit_costs | dict(zip(counts, costs, strict=True)))
    if np.isnan(idle_w) or busy_cost.uncertainty_j is None:
        return result
    half_w = float(np.hypot(busy_cost.uncertainty_j, (high_w - low_w) / 2))
    return replace(result, busy_power_w=busy_cost.energy_j, busy_uncertainty_w=half_w)


def with_requests(result: Result, table: Floats) -> Result:
    """Divide the energy among requests. `table` has a row for each of `Request`'s first fields."""
    start_s, first_s, end_s, _, outputs = table
    work = _work(table)
    time_s, power_w = total_power(result)
    requests = _requests(table, work, time_s, power_w)
    # Of a request that reaches beyond the readings, only the work within them counts.
    inside = [np.diff(own[:2].clip(0, time_s[-1]), axis=0)[0] / (own[1] - own[0]) for own in work]
    complete = [one.complete for one in requests]
    totals = (table[3:] * np.where(complete, 1, inside)).sum(axis=1).round()
    # The measurement may have counted tokens too. Either count can only have missed some.
    totals = np.maximum(totals, [result.counts.get(unit, 0) for unit in _UNITS])
    counts = result.counts | dict(zip(_UNITS, totals.tolist(), strict=True))
    notices = list(result.notices)
    if (share := _unlisted_share(result, table, time_s, power_w)) > _MOST_UNLISTED:
        notices.append(RequestsWarning.REQUESTS_MISS_WORK(share=share))
    if not all(complete):
        notices.append(RequestsWarning.REQUESTS_UNCOVERED(count=complete.count(False)))
    # As with a server's metrics, figures are per output token unless the measurement chose.
    units = result.work.unit if result.work else "", *reversed(_UNITS)
    result = replace(
        result,
        requests=requests,
        work=work_in(counts, next(filter(counts.get, units), _UNITS[1])),
        counts=counts,
        unit_costs=dict.fromkeys(_UNITS, UnitCost()),
        busy_power_w=None,
        busy_uncertainty_w=None,
        notices=notices,
    )
    if result.duration_s < unit_costs.SHORTEST_FIT_S:
        return result
    # A request that failed, such as one that timed out, keeps the GPU busy only for its prompt.
    unanswered = np.isnan(first_s) & (outputs == 0) & outputs.any()
    start_s, served_s = np.where(unanswered, work[0][:2], [start_s, end_s])
    fine_s = np.union1d(time_s, np.clip([start_s, served_s], 0, time_s[-1]))
    fine_w = power_w[rows_at(time_s, fine_s[:-1])]
    edges_s = unit_costs.bin_edges_s(result.duration_s)
    bins = {
        unit: np.diff(running_work(own, edges_s)) for unit, own in zip(_UNITS, work, strict=True)
    }
    return _fitted(result, fine_s, fine_w, any_open(start_s, served_s, fine_s[:-1]), bins)


def _unlisted_share(result: Result, table: Floats, time_s: Floats, power_w: Floats) -> float:
    """Return the share of the work that a table lacks, judged by the power and by the counts."""
    work_j = np.where(power_w > highest_idle_w(_idle_w(result)), power_w * np.diff(time_s), 0.0)
    outside_j = work_j[~any_open(table[0], table[2], (time_s[1:] + time_s[:-1]) / 2)].sum()
    counted = result.counts.get(_UNITS[1], 0.0)
    unlisted = counted - table[4].sum()
    return float(max(outside_j / max(work_j.sum(), 1), unlisted / max(counted, 1)))


def any_open(start_s: Floats, end_s: Floats, times_s: Floats) -> Flags:
    """Return whether any request is open at each of some times."""
    started, ended = (np.searchsorted(np.sort(own), times_s, "right") for own in (start_s, end_s))
    return started > ended


def _requests(
    table: Floats, work: tuple[Periods, Periods], time_s: Floats, power_w: Floats
) -> list[Request]:
    """Return the table's rows with their energies, given their prompts and answers."""
    start_s, _, end_s, inputs, outputs = table
    opened, uncounted, steps_s = np.array([start_s, end_s]), inputs + outputs == 0, np.diff(time_s)
    weighted = work[0] * [[1], [1], [work_shares.PROMPT_WEIGHT]], work[1]
    pieces = np.hstack(weighted)
    energy_j = running_total(np.nan_to_num(power_w) * steps_s)
    division = work_shares.Division(
        time_s, energy_j, opened, opened[:, uncounted], pieces[:, pieces[2] > 0]
    )
    first_j, last_j = np.where(
        uncounted,
        division.of_time(opened, uncounted=True),
        division.of_time(opened, uncounted=False),
    )
    work_j = sum(division.of_work(own, time_s[-1:])[0] * (own[2] > 0) for own in weighted)
    known_s = integral_at(time_s, 1.0 * ~np.isnan(power_w), opened)
    known_s = known_s[1] - known_s[0]
    complete = known_s > end_s - start_s - SAME_STEP_S
    energies_j = np.where(complete | (known_s > 0), last_j - first_j + work_j, np.nan)
    figures = np.vstack([table, energies_j])
    columns = figures.astype(object)
    columns[np.isnan(figures)] = None
    return list(map(Request, *columns, complete.tolist()))


def _work(table: Floats) -> tuple[Periods, Periods]:
    """Return when each request's prompt was read, and when its answer was written."""
    start_s, first_s, end_s, inputs, outputs = table
    if not (streamed := ~np.isnan(first_s)).all():
        served_s = (_served_from_s(np.array([start_s, end_s, own])) for own in (inputs, outputs))
        start_s = np.where(streamed, start_s, np.minimum(*served_s))
    prompts, pace_s = np.array([start_s, first_s, inputs]), 0.0
    if (timed := streamed & (inputs > 0)).any():
        pace_s = work_shares.quickest_pace_s(prompts[:, timed], in_turn=True)
        prompts[:, timed] = work_shares.without_waiting(prompts[:, timed], pace_s)
    read_s = np.minimum(start_s + inputs * pace_s, end_s) if pace_s else end_s
    prompts[1] = np.where(streamed, first_s, read_s)
    # The first token comes from reading the prompt.
    later = np.where(streamed & (inputs > 0), (outputs - 1).clip(min=0), outputs)
    answers = np.array([np.where(streamed & (inputs > 0), first_s, start_s), end_s, later])
    for work in (prompts, answers):
        work[0] = np.minimum(work[0], work[1] - SAME_STEP_S)
    return prompts, answers


def _served_from_s(work: Periods) -> Floats:
    """Return when requests left the queue, judged only from their ends and their sizes."""
    starts_s: Floats = work[1].copy()
    if (some := work[2] > 0).any():
        pace_s = work_shares.quickest_pace_s(work[:, some], in_turn=False)
        # If requests end in quicker succession than one is served, they ran side by side.
        at_once = pace_s / work_shares.quickest_pace_s(work[:, some], in_turn=True)
        slowdown = min(at_once, _MOST_SLOWDOWN)
        starts_s[some] = work_shares.without_waiting(work[:, some], slowdown * pace_s)[0]
    return starts_s
