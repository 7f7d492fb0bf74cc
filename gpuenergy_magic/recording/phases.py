"""From the marks of labels to phases that tile a window."""

from collections.abc import Sequence

from ..analysis.trace import Span

_NEGLIGIBLE_S, _NEGLIGIBLE_SHARE = 0.002, 0.05


def phases_of(marks: Sequence[tuple[float, str]], start_s: float, end_s: float) -> list[Span]:
    """A phase for each mark. A negligible time before the first label joins that label."""
    marks = sorted(
        ((max(time_s, start_s), text) for time_s, text in marks if time_s <= end_s),
        key=lambda mark: mark[0],
    )
    if not marks:
        return []
    if marks[0][0] - start_s > min(_NEGLIGIBLE_S, _NEGLIGIBLE_SHARE * (end_s - start_s)):
        marks.insert(0, (start_s, ""))
    bounds_s = [start_s, *(time_s for time_s, _ in marks[1:]), end_s]
    return [Span(text, bounds_s[i], bounds_s[i + 1]) for i, (_, text) in enumerate(marks)]
