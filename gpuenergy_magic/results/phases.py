"""The phases of a result: their times, how they are estimated, and a lazy list of them."""

from collections import UserList
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..arrays import Flags, Floats, Indices, runs_of
from ..estimate.loop_design import Loops
from ..estimate.step_fit import MAX_BLOCKS
from ..sensors.profile import SensorProfile
from .gpu_summary import Figures, figures_of
from .result import SAME_TIME_S, Phase
from .trace import Span

MOST_DETAILED = 10_000
"""Up to this many phases are drawn into the series and saved in full."""
_PIECE = 4096
"""A long list works out this many phases at a time."""
_MOST_KINDS = 128
"""The most powers that the loops are fitted with. The labels that repeat least share the last."""
_LEAST_REPEATS = 5
_LEAST_LOOP_PHASES = 12
_ODD_DURATION = 4.0
"""A phase this many times its label's usual length is other work, such as a first compilation."""
_LONGEST_BRIEFS = 120
"""A phase longer than this many times `PhaseLayout.brief_s` is better estimated alone."""
# The time before the first label joins that label if it is within both of these bounds.
_NEGLIGIBLE_S = 0.002
_NEGLIGIBLE_SHARE = 0.05


@dataclass(frozen=True)
class Spans:
    """Any number of labelled periods of time, held as arrays."""

    labels: Sequence[str]
    """The distinct labels, in order of first use."""
    numbers: Indices
    """Each span's place in `labels`."""
    windows_s: Floats
    """A row of (start, end) for each span."""

    @classmethod
    def of(cls, spans: Iterable[Span]) -> "Spans":
        places: dict[str, int] = {}
        rows = [(places.setdefault(span[0], len(places)), *span[1:]) for span in spans]
        table = np.array(rows, float).reshape(-1, 3)
        return cls(list(places), table[:, 0].astype(np.intp), table[:, 1:])

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[Span]:
        for number, window_s in zip(self.numbers.tolist(), self.windows_s.tolist(), strict=True):
            yield Span(self.labels[number], *window_s)

    @property
    def durations_s(self) -> Floats:
        return self.windows_s[:, 1] - self.windows_s[:, 0]


def spans_from_starts(
    time_s: Floats, numbers: Indices, texts: Sequence[str], start_s: float, end_s: float
) -> Spans:
    """Return a span from each sorted time to the next, in seconds from `start_s`.

    `numbers` are places in `texts`, which begins with "" for no label. A negligible time before
    the first label joins that label.
    """
    kept = np.searchsorted(time_s, end_s, "right")
    time_s, numbers = np.maximum(time_s[:kept] - start_s, 0), numbers[:kept]
    if not kept:
        return Spans.of([])
    if time_s[0] > min(_NEGLIGIBLE_S, _NEGLIGIBLE_SHARE * (end_s - start_s)):
        time_s, numbers = np.append(0, time_s), np.append(0, numbers)
    time_s[0] = 0.0
    used, firsts, places = np.unique(numbers, return_index=True, return_inverse=True)
    order = np.argsort(firsts)
    return Spans(
        labels=[texts[number] for number in used[order]],
        numbers=np.argsort(order)[places],
        windows_s=np.column_stack([time_s, np.append(time_s[1:], end_s - start_s)]),
    )


def phases_between(labels: Sequence[tuple[float, str]], start_s: float, end_s: float) -> list[Span]:
    """Return a phase for each label, given as a time and a text, on the labels' own clock."""
    labels = sorted(labels, key=lambda label: label[0])
    time_s, texts = np.array([time_s for time_s, _ in labels]), [text for _, text in labels]
    spans = spans_from_starts(time_s, np.arange(len(labels)) + 1, ["", *texts], start_s, end_s)
    windows_s = (spans.windows_s + start_s).clip(max=end_s).tolist()
    return [Span(spans.labels[i], *one) for i, one in zip(spans.numbers, windows_s, strict=True)]


NO_SPANS = Spans.of([])


class PhaseLayout:
    """Decides which windows to estimate for some phases, whose times count from the start.

    A long phase is a single: it has a window of its own. A run of brief phases that repeat is a
    loop: it is one window, whose energy is divided among its phases afterwards. What is brief
    depends on the sensors' `profiles`. With no profiles there are no loops.
    """

    def __init__(
        self,
        duration_s: float,
        spans: Spans = NO_SPANS,
        profiles: Iterable[SensorProfile | None] = (),
    ) -> None:
        self.spans = spans
        self.brief_s = max(
            (max(2 * one.period_s, one.settle_s / 2) for one in profiles if one), default=0.0
        )
        """The sensors blur a shorter phase with its neighbours. It is 43 ms on an H100."""
        self.loops: Loops | None = None
        self.members: Indices = np.empty(0, np.intp)
        """For each phase of the loops, its place among the spans. -1 is a gap between windows."""
        self.kind_of_label: Indices = np.zeros(len(spans.labels), np.intp)
        """For each label, the number of the power that it is fitted with in the loops."""
        if self.brief_s and len(spans) >= _LEAST_REPEATS:
            self._find_loops()
        alone = np.ones(len(spans), bool)
        alone[self.members[self.members >= 0]] = False
        self.singles: Indices = np.flatnonzero(alone)
        """The places among the spans of the phases that are in no loop."""
        self.rows: Indices = np.empty(len(spans), np.intp)
        """For a single, its row of `windows_s`. For other spans, minus the place in the loops."""
        self.rows[self.members[self.members >= 0]] = -np.flatnonzero(self.members >= 0)
        self.rows[self.singles] = 1 + np.arange(len(self.singles))
        extents_s = self.loops.extents_s if self.loops else np.empty((0, 2))
        self.windows_s: Floats = np.vstack(
            [[0.0, duration_s], spans.windows_s[self.singles], extents_s]
        )
        """A row of (start, end) for the whole, for each single phase, and for each loop."""

    def _find_loops(self) -> None:
        places, windows_s = _innermost(self.spans.windows_s)
        # The gaps between windows get a label of their own, after the real labels.
        numbers = np.append(self.spans.numbers, len(self.spans.labels))[places]
        durations_s = windows_s[:, 1] - windows_s[:, 0]
        size, brief_s = len(self.spans.labels) + 1, self.brief_s
        repeats = np.bincount(numbers, minlength=size) >= _LEAST_REPEATS
        usual_s = _medians(durations_s, numbers, size)
        longest_s = np.minimum(_ODD_DURATION * usual_s * repeats, _LONGEST_BRIEFS * brief_s)
        regular = durations_s <= np.maximum(longest_s, 2 * brief_s)[numbers]
        # With more phases than can be fitted one by one, longer phases are pooled too.
        blurred = (repeats & (usual_s < brief_s))[numbers] & (places >= 0)
        inside, firsts = _runs_to_pool(regular, blurred | (len(places) > MAX_BLOCKS))
        if not len(firsts):
            return
        numbers, durations_s = numbers[inside], durations_s[inside]
        counts = np.bincount(numbers, minlength=size)
        own = np.argsort(-counts, kind="stable")[: _MOST_KINDS - 1]
        own = own[counts[own] >= _LEAST_REPEATS]
        kind_of_label = np.full(size, len(own), np.intp)
        kind_of_label[own] = np.arange(len(own))
        kinds = kind_of_label[numbers]
        if not kinds.any() and len(kinds) <= MAX_BLOCKS:  # there is nothing to tell apart
            return
        usual_s = _medians(durations_s, kinds, kinds.max() + 1)
        self.loops = Loops(windows_s[inside], kinds, usual_s, firsts)
        self.members, self.kind_of_label = places[inside], kind_of_label[:-1]


def _innermost(windows_s: Floats) -> tuple[Indices, Floats]:
    """Return the places and times of the windows that contain no other, in order of time.

    Each gap between two windows is included, with the place -1.
    """
    if (np.abs(windows_s[1:, 0] - windows_s[:-1, 1]) <= SAME_TIME_S).all():
        return np.arange(len(windows_s)), windows_s
    places = np.lexsort((-windows_s[:, 1], windows_s[:, 0]))
    ends_s = windows_s[places, 1]
    places = places[ends_s <= np.append(windows_s[places[1:], 0], np.inf) + SAME_TIME_S]
    windows_s = windows_s[places]
    gaps = np.flatnonzero(windows_s[1:, 0] > windows_s[:-1, 1] + SAME_TIME_S)
    gaps_s = np.column_stack([windows_s[gaps, 1], windows_s[gaps + 1, 0]])
    return np.insert(places, gaps + 1, -1), np.insert(windows_s, gaps + 1, gaps_s, axis=0)


def _medians(values: Floats, groups: Indices, size: int) -> Floats:
    counts = np.bincount(groups, minlength=size)
    middles = (np.cumsum(counts) - counts + counts // 2).clip(max=len(values) - 1)
    return np.where(counts > 0, values[np.lexsort((values, groups))[middles]], 0.0)


def _runs_to_pool(regular: Flags, blurred: Flags) -> tuple[Flags, Indices]:
    """Find the long runs of regular phases that hold a blurred phase.

    Returns a flag for each phase in such a run, and where each run starts among the flagged phases.
    """
    first, stop = runs_of(regular).T
    so_far = np.append(0, np.cumsum(blurred))
    kept = (stop - first >= _LEAST_LOOP_PHASES) & (so_far[stop] > so_far[first])
    inside, lengths = regular.copy(), (stop - first)[kept]
    inside[regular] = np.repeat(kept, stop - first)
    return inside, np.cumsum(lengths) - lengths


class PhaseList(UserList[Phase]):
    """A list of very many phases, which works out each phase only when it is asked for.

    `len`, indexing and iteration store no phase. Any other use builds and stores the whole list.
    """

    spans: Spans
    totals: Callable[[Indices], Figures]
    """Gives the figures of some phases, over all the GPUs."""
    _make: Callable[[Indices], list[Phase]]

    @classmethod
    def of(
        cls,
        spans: Spans,
        totals: Callable[[Indices], Figures],
        make: Callable[[Indices], list[Phase]],
    ) -> "PhaseList":
        phases = cls.__new__(cls)
        phases.spans, phases.totals, phases._make = spans, totals, make
        return phases

    @cached_property
    def data(self) -> list[Phase]:  # type: ignore[override]
        return list(self)

    @property
    def lazy(self) -> bool:
        return "data" not in vars(self)

    def __len__(self) -> int:
        return len(self.spans if self.lazy else self.data)

    def __getitem__(self, index: Any) -> Any:
        if not self.lazy:
            return self.data[index]
        chosen = range(len(self))[index]
        found = self._make(np.array(chosen, np.intp, ndmin=1))
        return found if isinstance(chosen, range) else found[0]

    def __iter__(self) -> Iterator[Phase]:
        if not self.lazy:
            return iter(self.data)
        return (phase for places in _pieces(len(self)) for phase in self._make(places))

    def __copy__(self) -> "PhaseList":
        return PhaseList(self)

    def __repr__(self) -> str:
        return f"<{len(self):,} phases>"


def _pieces(length: int) -> Iterator[Indices]:
    return (np.arange(first, min(first + _PIECE, length)) for first in range(0, length, _PIECE))


def figures_in_pieces(phases: Sequence[Phase]) -> Iterator[tuple[Indices, Figures]]:
    """Yield the places and the figures of the phases, a few thousand at a time."""
    for places in _pieces(len(phases)):
        if isinstance(phases, PhaseList) and phases.lazy:
            yield places, phases.totals(places)
        else:
            yield places, figures_of(phases[places[0] : places[-1] + 1])


def spans_of(phases: Sequence[Phase]) -> Spans:
    """Return the labels and times of the phases, without working out a lazy list."""
    if isinstance(phases, PhaseList) and phases.lazy:
        return phases.spans
    return Spans.of(Span(phase.label, phase.start_s, phase.end_s) for phase in phases)
