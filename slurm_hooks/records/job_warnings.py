"""What a job's record can warn of, besides what any measurement can."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from gpuenergy_magic.notices import UNCODED, Notice, WarningCode, from_stored, to_stored

from .job_record import GpuRecord, Record

_Part = TypeVar("_Part", Record, GpuRecord)
_UNTIL_THEN = "The record ends when the job was last known to run."


class JobWarning(WarningCode):
    NO_PROLOG = "The prolog left nothing on this node, so the energy is unknown. {reason}"
    PROLOG_UNFINISHED = "The prolog did not finish, so the energy is unknown."
    PROLOG_READ_FAILED = "The prolog could not read the GPUs. {reason}"
    EPILOG_READ_FAILED = "The epilog could not read the GPUs. {reason}"
    BEGAN_LATE = "Measuring began {late_s:.0f} s late."
    LATE_EPILOG = "The epilog came {unseen_s:.0f} s after the job ended. That time is not charged."
    END_UNKNOWN = (
        "Neither a step nor squeue showed whether the job still ran in the {unseen_s:.0f} s before "
        "its epilog. That time is charged, and its energy is added to the uncertainty."
    )
    CLOCK_STEPPED = (
        "The node's clock was moved by {step_s:+.0f} s during the job, which is dated by the later "
        "setting."
    )
    BOARD_UNOPENED = "{reason}"
    PROFILES_UNTRUSTED = "The site's sensor profiles were left out. {reason}"
    STATE_UNREADABLE = "Some of the job's state is damaged or from a newer release. See {path}."
    CPU_UNKNOWN = "The CPU's or DRAM's counter was not read throughout, so its energy is unknown."
    LIMIT_REFUSED = "The power limit that the job asked for was not set. {reason}"
    LIMIT_LIFTED = "The job's power limit on {gpu} was lifted when another job came to the board."
    LIMIT_PUT_BACK = "The power limit of {gpu}, left at {left_w:g} W, was put back to {to_w:g} W."
    LIMIT_PUT_BACK_FAILED = (
        "The power limit of {gpu}, left at {left_w:g} W, could not be put back. {reason}"
    )
    LIMIT_INHERITED = (
        "The job found {gpu} limited to {found_w:g} W, and not the usual {usual_w:g} W."
    )
    LIMIT_LEFT_LOWER = (
        "The power limit of {gpu}, left at {left_w:g} W, was not raised, as it may be the site's "
        "cap. To have it raised, set usual_limit_w."
    )
    LIMIT_LEFT_TO_NEIGHBOUR = (
        "The power limit of {gpu}, left at {left_w:g} W, was not put back, as another job holds "
        "the board."
    )
    LIMIT_LEFT_IN_DOUBT = (
        "The power limit of {gpu}, left at {left_w:g} W, was not put back, as the mapping is "
        "doubtful."
    )


class BoardWarning(WarningCode):
    """These concern one of the job's boards."""

    MAPPING_DOUBTFUL = "The mapping is doubtful. {reason}"
    BOARD_SHARED = "The board is shared, so this job's part of its energy is an estimate."
    DISPLACED = (
        "A newer job was given this board, and nothing told whether this one was over. The energy "
        "from then on is charged to the newer job."
    )
    SHARE_UNKNOWN = "For a time this job's share of the board is unknown, and nothing is charged."
    NOTHING_MEASURED = "Nothing was measured, so the energy is unknown."
    JOB_LIMIT_CHANGED = "The power limit changed during the job."


class CutShort(WarningCode):
    """Why a job was closed without its epilog."""

    NO_EPILOG = f"The job is over, but its epilog never came. {_UNTIL_THEN}"
    EPILOG_UNFINISHED = f"The epilog did not finish. {_UNTIL_THEN}"
    BOARD_GIVEN_AWAY = f"Another job was given its GPU before its epilog came. {_UNTIL_THEN}"
    JOB_BEGAN_AGAIN = f"The job began again, with no epilog. {_UNTIL_THEN}"
    JOB_TOO_OLD = f"No epilog came within max_job_days. {_UNTIL_THEN}"
    NODE_RESTARTED = f"The node restarted before the job's epilog came. {_UNTIL_THEN}"
    SAMPLER_STOPPED = f"Its sampler was told to stop. {_UNTIL_THEN}"
    STATE_LOST = "The node lost the job's state. The record holds what was sampled until then."
    NODE_CLOSED = f"An administrator closed the node, which had stopped reporting. {_UNTIL_THEN}"
    HOOKS_REMOVED = f"The hooks were uninstalled during the job. {_UNTIL_THEN}"


# Release 0.1.0 stored warnings without codes, so this table finds the codes from its wording.
# It never changes. Nothing else may look at the wording of a warning.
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
    # What a running total can hold. With its code, the rest of the job does not repeat it.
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
    """Return the notices that any release stored. An unknown sentence stays `UNCODED`."""
    return [
        replace(notice, code=_code_of(str(notice))) if notice.code == UNCODED else notice
        for notice in from_stored(warnings, warning_codes)
    ]


def with_notices(part: _Part, *more: Notice) -> _Part:
    """Return a record, or one of its GPUs, with more warnings and with a code for every one."""
    return replace(part, **to_stored([*coded_notices(part.warnings, part.warning_codes), *more]))


def _code_of(sentence: str) -> str:
    found = (code for opening, code in CODE_BY_OPENING.items() if sentence.startswith(opening))
    return next(found, UNCODED)
