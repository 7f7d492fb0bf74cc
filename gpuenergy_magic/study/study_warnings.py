"""What a repeat, a comparison, a sweep or a session adds to its measurements' warnings."""

from ..notices import WarningCode


class StudyWarning(WarningCode):
    BLOCKS_OVERLAP = (
        "Some blocks overlapped. That time counts once, for the block that began first."
    )
    FIGURES_FAILED = "The figures could not be worked out: {error}"
