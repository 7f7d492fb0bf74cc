"""The regression gate: whether a result is within limits of a baseline, or noise hides that."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from .repeat_report import Repeated, runs_of
from .side_by_side import ComparisonEntry, Figures, Ratio

Outcome = Literal["passed", "cannot tell", "failed"]

DEFAULT_MAX_SLOWDOWN = 0.5
"""A power limit may slow work down to save energy, but seldom by this much."""
_BUSY_PCT, _IDLE_PCT = 10, 1
_UTILIZATION_LAG_S = 1.0


class Finding(NamedTuple):
    outcome: Outcome
    reason: str

    def __str__(self) -> str:
        return f"{self.outcome.capitalize()}: {self.reason}"


def worst(findings: Iterable[Finding]) -> Finding:
    """Return the worst outcome of one or more findings, with all the reasons for it."""
    findings = list(findings)
    outcome = max((one.outcome for one in findings), key=["passed", "cannot tell", "failed"].index)
    return Finding(outcome, " ".join(one.reason for one in findings if one.outcome == outcome))


def check(
    entry: ComparisonEntry,
    base: ComparisonEntry,
    unit: str | None,
    max_rise: float | None,
    max_slowdown: float | None,
) -> Iterator[Finding]:
    """Yield how an entry stands against limits on its energy and time. At least one is given."""
    name, result = entry.name, entry.result
    for one in (base, entry):
        if not (one.result.energy_j and one.result.complete):
            state = "only a lower bound" if one.result.energy_j else "unknown"
            yield Finding("failed", f"The energy of {one.name} is {state}.")
            return
        if any(run.exit_status for run in runs_of(one.result)):
            yield Finding("failed", f"The command of {one.name} ended with an error.")
    if result.simulated != base.result.simulated:
        yield Finding("failed", f"Only one of {base.name} and {name} is simulated.")
    if _stayed_idle(result) and any((r.utilization_pct or 0) > _BUSY_PCT for r in base.result.runs):
        yield Finding("failed", f"The GPU stayed idle in {name}: its work may have run on the CPU.")
    against = f"against {base.name}" + (f" for the same {unit}" if unit else "")
    if max_rise is not None and (ratio := entry.energy_ratio):
        if ratio.high is None:
            yield Finding(
                "failed", f"The interval of {base.name} reaches zero. Measure for longer."
            )
        else:
            yield _limited(f"The energy of {name}", ratio, against, max_rise)
    if max_slowdown is None:
        max_slowdown = max(DEFAULT_MAX_SLOWDOWN, max_rise or 0.0)
    ratio = Figures(name, result, unit).time_against(Figures(base.name, base.result, unit))
    yield _limited(f"The time of {name}", ratio, against, max_slowdown)


def _stayed_idle(result: Repeated) -> bool:
    runs = runs_of(result)
    idle = all(run.utilization_pct is not None and run.utilization_pct < _IDLE_PCT for run in runs)
    return idle and sum(run.duration_s for run in runs) > _UTILIZATION_LAG_S


def _limited(subject: str, ratio: Ratio, against: str, max_rise: float) -> Finding:
    """Fail a real rise that was measured above the limit, and pass one that is surely within it."""
    upper = "or more" if ratio.high is None else f"to {ratio.high - 1:+.1%}"
    interval = f"{(ratio.low or 0) - 1:+.1%} {upper}"
    change = f"{subject} is {ratio.value - 1:+.1%} ({interval}) {against}"
    limit = f"the limit of {max_rise * 100:g}%"
    if ratio.value - 1 > max_rise and ratio.excludes_one:
        return Finding("failed", f"{change}, above {limit}.")
    if ratio.high is not None and ratio.high - 1 <= max_rise:
        return Finding("passed", f"{change}, within {limit}.")
    return Finding("cannot tell", f"{change}, too noisy for {limit}. Measure both for longer.")
