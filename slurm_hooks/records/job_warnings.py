"""What a job's record can warn of, besides what any measurement can."""

from gpuenergy_magic.notices import WarningCode


class JobWarning(WarningCode):
    MAPPING_DOUBTFUL = "The mapping is doubtful. {reason}"
    BOARD_SHARED = "The board is shared, so this job's part of its energy is an estimate."
    DISPLACED = (
        "A newer job was given this board, and nothing told whether this one was over. The energy "
        "from then on is charged to the newer job."
    )
    NOTHING_MEASURED = "Nothing was measured, so the energy is unknown."
    JOB_LIMIT_CHANGED = "The power limit changed during the job."
