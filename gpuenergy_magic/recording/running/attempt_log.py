"""Beginning and ending one window's part of a run log."""

import logging
import os
import socket
from datetime import datetime

import msgspec

from ...clock import wall_s
from ...factor_settings import configured_factors
from ...notices import Notice, to_stored
from ..host import Host
from ..marks import Marks
from ..watch import Watch
from ..window_warnings import WindowWarning
from .follower_link import FollowerLink
from .log_file import LogFile, RunLogWarning
from .log_lines import Heading

_DISK_WAIT_S = 1.0


class AttemptLog:
    """One window's part of a run log. Make it before the window starts, as it writes at once.

    That is also the only time that it raises, for a name that will not do.
    """

    def __init__(self, path: str, host: Host, label: str, command: list[str] | None) -> None:
        sampler, failure = host.sampler, host.failure
        self._heading = Heading(
            attempt=os.urandom(5).hex(),
            host=socket.gethostname(),
            started_at=_iso(wall_s()),
            label=label,
            command=command,
            factors=configured_factors(),
            simulated=bool(sampler and sampler.simulate),
            driver_version=sampler.index.hello["driver_version"] if sampler else None,
            **to_stored([WindowWarning.NOT_MEASURED(reason=failure)] if failure else host.notices),
        )
        self._file = LogFile(path)
        self._file.begin(msgspec.json.encode(self._heading), _DISK_WAIT_S)

    def follow(self, watch: Watch, marks: Marks) -> FollowerLink | None:
        """Start the follower that writes the rest, if there is a GPU to follow."""
        self._heading.started_at = _iso(watch.started_wall_s)
        address = watch.address
        return FollowerLink(address, marks, self._file.path, self._heading) if address else None

    def end_unmeasured(self, duration_s: float, exit_status: int | None) -> list[Notice]:
        """Write the end of a window that has no follower."""
        heading = msgspec.structs.replace(
            self._heading, ended=True, exit_status=exit_status, duration_s=duration_s
        )
        self._file.add(msgspec.json.encode(heading))
        return self.warn(self._file.flush(_DISK_WAIT_S))

    def warn(self, problem: str | None) -> list[Notice]:
        """Say why the end is not in the log, if so. The program may never read its result."""
        if problem is None:
            return []
        notice = RunLogWarning.LOG_NOT_WRITTEN(path=self._file.path, problem=problem)
        logging.getLogger("gpuenergy").warning("gpuenergy: %s", notice)
        return [notice]


def _iso(time_s: float) -> str:
    return datetime.fromtimestamp(time_s).astimezone().isoformat(timespec="milliseconds")
