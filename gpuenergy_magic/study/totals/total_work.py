"""Adding up the work that a total's parts counted."""

from collections import defaultdict
from collections.abc import Sequence

from ...analysis.result import Work
from ...notices import Notice
from ..repeats.repeat_figures import some_names
from ..study_warnings import StudyWarning
from .parts import Device, Part, board_of

_NOTABLE_OVERLAP = 0.001


def total_work(parts: Sequence[Part]) -> tuple[Work | None, list[Notice]]:
    """The sum of the counts if they have one unit, and any doubt about it."""
    parts = _outside_runs(parts)
    works = [part.result.work for part in parts if part.result.work]
    if not works:
        return None, []
    if len(names := sorted({work.unit for work in works})) > 1:
        return None, [StudyWarning.PART_UNITS_DIFFER(units=some_names(names, ", "))]
    work = Work(count=sum(work.count for work in works), unit=names[0])
    if len(works) < len(parts):
        return work, [StudyWarning.PARTS_WITHOUT_WORK(counted=len(works), parts=len(parts))]
    overlap_j = sum(part.overlap_j for part in parts)
    if len(parts) > 1 and overlap_j > _NOTABLE_OVERLAP * sum(part.kept_j for part in parts):
        return work, [StudyWarning.WORK_MAY_OVERLAP()]
    return work, []


def _outside_runs(parts: Sequence[Part]) -> list[Part]:
    """Leave out what was measured inside a `gpuenergy run`, which has those counts already."""
    runs: defaultdict[Device, list[tuple[float, float]]] = defaultdict(list)
    for part in parts:
        result = part.result
        if result.command and result.work and part.start_s is not None:
            for gpu in result.gpus:
                runs[board_of(result, gpu)].append((part.start_s, part.start_s + result.duration_s))

    def is_inside(part: Part) -> bool:
        result, start_s = part.result, part.start_s
        if result.command or start_s is None:
            return False
        spans = (span for gpu in result.gpus for span in runs.get(board_of(result, gpu), ()))
        return any(first_s <= start_s <= last_s for first_s, last_s in spans)

    return [part for part in parts if not is_inside(part)]
