"""The values that real hardware can give. Drivers return others too, such as 2³² − 1.

A reading above a `MOST_` bound is discarded, so those bounds are generous. The `PLAUSIBLE_` bounds
are tighter: they limit what we assume about power that we did not see.
"""

import math
from dataclasses import asdict, replace

from .protocol import LimitState, Status

MOST_POWER_W = 3000.0
"""More than any board draws. The highest power limit that we know of is 1400 W."""
MOST_OVERSHOOT = 2.0
"""No board draws this multiple of its limit. We have seen 968 W under a limit of 700 W."""
MOST_NODE_POWER_W = 10_000.0  # For a log that names no GPU, and so may be of a whole node.
MOST_CPU_POWER_W = 1000.0
"""Twice the rating of the largest processors. A counter that rises faster has restarted."""
PLAUSIBLE_OVERSHOOT = 1.5
"""The multiple of its limit that a board may have drawn unseen: a little over 968 W in 700 W."""
PLAUSIBLE_POWER_W = 2000.0  # What a board whose limit is unknown may have drawn unseen.
PLAUSIBLE_STEP_W = 1500.0  # No board's power steps by much more than this.
LEAST_LIMIT_W = 5.0
_MOST_CLOCK_MHZ = 50_000.0

LOWEST = Status(*[0.0] * len(Status._fields))._replace(temperature_c=-200)
HIGHEST = Status(
    graphics_clock_mhz=_MOST_CLOCK_MHZ,
    sm_clock_mhz=_MOST_CLOCK_MHZ,
    memory_clock_mhz=_MOST_CLOCK_MHZ,
    temperature_c=150,
    utilization_pct=100,
    memory_mib=2.0**22,
    enforced_limit_w=MOST_POWER_W,
    power_throttled=1,
    thermal_throttled=1,
    memory_power_w=MOST_POWER_W,
)


def possible_status(status: Status) -> Status:
    """Return the status with NaN in place of each impossible value."""
    rows = zip(LOWEST, status, HIGHEST, strict=True)
    return Status(*(value if low <= value <= high else math.nan for low, value, high in rows))


def possible_limits(state: LimitState) -> LimitState:
    """Return the limits with None in place of each impossible one."""
    impossible: dict[str, None] = {}
    for name, limit_w in asdict(state).items():
        least_w = 0 if name == "allowed_min_w" else LEAST_LIMIT_W  # some cards allow 0 W
        if name.endswith("_w") and limit_w is not None and not least_w <= limit_w <= MOST_POWER_W:
            impossible[name] = None
    return replace(state, **impossible)


def power_ceiling_w(state: LimitState) -> float | None:
    """Return the most that a board with these limits can draw, or None if no limit is known.

    The highest limit counts, since a big card under a low cap still overshoots like a big card.
    """
    state = possible_limits(state)
    limits_w = (state.allowed_max_w, state.default_w, state.requested_w, state.enforced_w)
    return MOST_OVERSHOOT * max(filter(None, limits_w), default=0.0) or None
