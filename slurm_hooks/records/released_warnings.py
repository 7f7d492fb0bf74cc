"""The migration that gives codes to the warnings that release 0.1.0 stored as sentences alone.

Nothing else may look at a warning's wording. The table is that release's, so it never changes.
"""

from collections.abc import Sequence
from dataclasses import replace

from gpuenergy_magic.notices import UNCODED, Notice, from_stored

CODE_BY_OPENING = {
    # Why a job was cut short, which tells whether a later epilog is its own.
    "The job is over, but its epilog never came.": "no_epilog",
    "The epilog did not finish.": "epilog_unfinished",
    "Another job was given its GPU": "board_given_away",
    "The job began again": "job_began_again",
    "No epilog came within": "job_too_old",
    "The node restarted": "node_restarted",
    "Its sampler was told to stop.": "sampler_stopped",
    "The node lost the job's state.": "state_lost",
    # What a tally can hold, so that the rest of the job does not say it a second time.
    "A newer job was given this board": "displaced",
    "The power limit changed during the job.": "job_limit_changed",
    "Only the first 200 changes": "limit_changes_cut",
    "The GPU did not answer at": "gpu_lost",
    "No power readings arrived": "no_readings",
    "There is a gap in the power readings": "gap",
    "There is a gap of": "gap_bridged",
    "Power samples are missing": "gap_bridged",
    "If the driver was reloaded": "counter_young",
    "The driver's energy counter restarted": "counter_restarted",
    "The driver's energy counter gives": "counter_disagrees",
    "This sensor watches only": "part_time",
    "The readings change too": "profile_overruled",
    "This card's sensor is not known": "unknown_sensor",
}


def coded_notices(warnings: Sequence[str], warning_codes: Sequence[str] = ()) -> list[Notice]:
    """The notices that any release stored. A sentence that the table lacks stays `UNCODED`."""
    return [
        replace(notice, code=_code_of(str(notice))) if notice.code == UNCODED else notice
        for notice in from_stored(warnings, warning_codes)
    ]


def _code_of(sentence: str) -> str:
    found = (code for opening, code in CODE_BY_OPENING.items() if sentence.startswith(opening))
    return next(found, UNCODED)
