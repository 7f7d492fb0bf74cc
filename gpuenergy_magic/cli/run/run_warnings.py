"""What `gpuenergy run` adds to a measurement's warnings."""

from ...notices import WarningCode


class RunWarning(WarningCode):
    NO_STABLE_IDLE = (
        "{gpus} did not reach stable idle power in {timeout_s:g} s, so the command was started "
        "anyway. If others use it, choose with --gpus."
    )
    PRECISION_NOT_REACHED = "After {runs} runs the interval is not within {percent:g}%. {advice}"
    TAIL_CUT_SHORT = "The tail was cut short before power had settled at its idle level."
    ACTIVE_UNKNOWN = "No idle level was seen, so active time is unknown. Give {flags}."
