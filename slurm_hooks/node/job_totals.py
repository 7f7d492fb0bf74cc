"""Adding up the readings in a job's folder: into its running totals on disk, or into its record."""

import math
import re
from functools import cache
from pathlib import Path

import msgspec
import numpy as np

from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.notices import Notice, to_stored
from gpuenergy_magic.results.cpu_energy import CpuResult, ZoneTotal
from gpuenergy_magic.results.usage import add_energies, known_sum
from gpuenergy_magic.sensors.profile_store import Rule, installed_rules
from gpuenergy_magic.system.stored import UnreadableFile

from ..records.job_record import Record, record_id
from ..records.job_warnings import JobWarning
from ..site.safe_paths import require_trusted
from . import energy_curve
from .job_board import JobBoard, rounded
from .readings import HOST
from .state import Node
from .state_files import (
    HANDOVER,
    LATE_S,
    SAMPLES,
    STEPS,
    BoardReadings,
    Handover,
    JobState,
    decode_samples,
    write_state,
)
from .totals_file import TOTALS, TotalsFile, decode_totals

_HISTORY_S = 8.0
"""Readings from this long before the end of the totals are kept for the next estimate."""
_LARGE_CLOCK_STEP_S = 60.0
_FROM_REQUEST = (
    *("cluster", "node", "node_count", "job_id", "het_job_id", "attempt"),
    *("user", "uid", "account", "partition"),
)


class JobTotals:
    """A job's running totals, with the readings that are not in them yet. Use each one only once.

    last_handover: the job's end, in case a full disk kept it from being saved.
    """

    def __init__(self, node: Node, job: JobState, last_handover: Handover | None = None) -> None:
        self._node, self._job, self._folder = node, job, node.folder(job)
        found = [node.read(path, HANDOVER.decode) for path in HANDOVER.paths(self._folder)]
        handovers = sorted(filter(None, (*found, last_handover)), key=lambda one: one.time_s)
        self._handovers = {one.time_s: one for one in handovers}
        # The times of the handovers that were set aside are still in their names.
        names = " ".join(path.name for path in node.unreadable(f"{job.name}.*"))
        lost = dict.fromkeys(map(float, re.findall(r"edge\.([0-9]+\.[0-9]+)\.json", names)))
        self._samples = self._load_samples()
        self._pieces = self._samples + [r for one in self._handovers.values() for r in one.readings]
        stored = node.read(TOTALS.path(self._folder), self._decode_totals) or TotalsFile({})
        self._zones = {total.zone: total for total in stored.zones}
        steps = node.read(STEPS.path(self._folder), STEPS.decode)
        self._steps_s = sorted(time_s - job.start_s for time_s in steps.times_s) if steps else []
        self._known = node.confirmation(job)
        rules, self._profile_notices = _site_rules(node.config.profile_dir)
        self.boards = [
            JobBoard(job, gpu, stored, self._pieces, lost | self._handovers, self._steps_s, rules)
            for gpu in job.gpus
        ]

    def _load_samples(self) -> list[BoardReadings]:
        """Read the samples. If some lines are bad, set the file aside and keep the good ones."""
        path = SAMPLES.path(self._folder)
        samples, errors = self._node.read(path, decode_samples) or ([], [])
        if errors:
            self._node.set_aside(path, f"A line of {path} cannot be used. {errors[0]}")
            self._save_samples(samples)
        return samples

    def _save_samples(self, samples: list[BoardReadings]) -> None:
        write_state(SAMPLES.path(self._folder), msgspec.json.Encoder().encode_lines(samples))

    def _decode_totals(self, content: bytes) -> TotalsFile:
        totals = decode_totals(content, self._job.start_s)
        if any(gpu.uuid not in totals.boards for gpu in self._job.gpus):
            raise UnreadableFile("It lacks one of the job's boards.")
        return totals

    def fold(self, until_s: float) -> None:
        """Move old readings into the totals on disk. Nothing may add samples meanwhile."""
        for board in self.boards:
            # End on a reading of the counter if there is one, so that it can check the samples.
            reads_s = (time_s for time_s, _, _ in board.readings.counters if time_s <= until_s)
            end_s = max((read_s for read_s in reads_s if read_s > board.until_s), default=until_s)
            board.keep_confirmed(self._known.time_s, end_s)
            board.advance(end_s)
        boards = {board.gpu.uuid: board.stored() for board in self.boards}
        stored = TotalsFile(boards, self._advance_zones(until_s))
        write_state(TOTALS.path(self._folder), stored, durable=True)
        keep_s = min(board.until_s for board in self.boards) - _HISTORY_S
        kept = [BoardReadings.joined(uuid, self._samples) for uuid in (*boards, HOST)]
        for readings in kept:
            readings.drop_before(keep_s)
        self._save_samples([readings for readings in kept if any(readings.streams)])
        for handover in self._handovers.values():
            if handover.time_s < keep_s:
                handover.path(self._folder).unlink()

    def _advance_zones(self, until_s: float, *, is_end: bool = False) -> list[ZoneTotal]:
        """Bring the totals of the node's CPUs and DRAM up to a time."""
        rows = BoardReadings.joined(HOST, self._pieces).zones
        rows = [row for row in rows if is_end or row[0] <= until_s]
        for zone in dict.fromkeys(zone for _, zone, _ in rows):
            time_s, counter_j = np.array([(t, j) for t, own, j in rows if own == zone]).T
            total = self._zones.setdefault(zone, ZoneTotal(zone, self._job.start_s))
            total.add(time_s, counter_j, until_s if is_end else math.inf)
        return list(self._zones.values())

    def record(self) -> Record:
        """Return the job's record, which is provisional if the job has no end yet."""
        job, boards, known = self._job, self.boards, self._known
        end_s, notices = self._end_s(), self._notices()
        unseen_s = end_s - known.time_s if job.had_epilog else 0.0
        late = known.ended and unseen_s > LATE_S
        # Hooks that are run by hand never see a step. A hook's own work may take `LATE_S` more.
        was_seen = known.time_s > job.start_s or bool(self._steps_s)
        may_be_late = was_seen and not known.ended and unseen_s > 2 * LATE_S
        for board in boards:
            if job.abandoned or late or may_be_late:
                board.keep_confirmed(known.time_s, end_s)
            # A provisional record is made often, so its newest readings are not fitted.
            board.advance(end_s, may_fit=job.end_s is not None, is_end=job.end_s is not None)
            if may_be_late:
                board.total.systematic_j += board.unconfirmed_j or 0.0
        unconfirmed_j, whole = None, job.had_epilog and not job.part_missing
        if (job.abandoned or late) and any(board.confirmed for board in boards):
            unconfirmed_j = known_sum(board.unconfirmed_j for board in boards)
            for board in boards:
                board.go_back_to_confirmed()
            end_s = max(board.until_s for board in boards)
            whole &= abs(end_s - known.time_s) < LATE_S  # the end may have been learnt too late
        if late or may_be_late:
            warning = JobWarning.LATE_EPILOG if late else JobWarning.END_UNKNOWN
            notices.append(warning(unseen_s=unseen_s))
        zones = self._advance_zones(end_s, is_end=True) if job.had_epilog and job.has_node else []
        cpus = [zone.result(end_s) for zone in zones]
        if not all(cpu.complete for cpu in cpus):
            notices.append(JobWarning.CPU_UNKNOWN())

        gpus, duration_s = [board.record() for board in boards], end_s - job.start_s
        total, request = add_energies(gpus), job.request
        steps_s = [round(time_s, 2) for time_s in self._steps_s if time_s <= duration_s]
        pairs = zip(boards, gpus, strict=True)
        curves = [board.energy_curve for board, gpu in pairs if gpu.energy_j is not None]
        return Record(
            id=record_id(request.cluster, request.node, job.name),
            **{name: getattr(request, name) for name in _FROM_REQUEST},
            start=round(job.offset_s() + job.start_s, 3),
            end=round(job.offset_s() + end_s, 3),
            running=job.end_s is None,
            energy_j=rounded(total.energy_j),
            uncertainty_j=rounded(total.uncertainty_j),
            complete=whole and total.complete,
            unconfirmed_energy_j=rounded(unconfirmed_j),
            cpu_energy_j=_host_energy_j(cpus, "package"),
            dram_energy_j=_host_energy_j(cpus, "dram"),
            simulated=bool(job.simulate),
            driver_version=job.driver_version,
            **to_stored(notices),
            gpus=gpus,
            energy_curve=energy_curve.summed(curves, duration_s, steps_s),
            step_times_s=steps_s,
        )

    def _end_s(self) -> float:
        """Return the time of the epilog or, without one, of the job's last reading."""
        end_s = math.inf if self._job.end_s is None else self._job.end_s
        if self._job.had_epilog:
            return end_s
        streams = (stream for board in self.boards for stream in board.readings.streams)
        times_s = (row[0] for stream in streams for row in stream if row[0] <= end_s)
        return max([self._job.start_s, *times_s])

    def _notices(self) -> list[Notice]:
        job, unreadable = self._job, self._node.unreadable(f"{self._job.name}.*")
        notices = job.notices + [JobWarning.STATE_UNREADABLE(path=path) for path in unreadable]
        notices += self._profile_notices
        if abs(step_s := job.offset_s() - job.wall_offset_s) > _LARGE_CLOCK_STEP_S:
            notices.append(JobWarning.CLOCK_STEPPED(step_s=step_s))
        return notices


def _host_energy_j(cpus: list[CpuResult], kind: str) -> float | None:
    """Return the sum over all sockets. It is unknown if any is, as a part would pass for all."""
    parts = [cpu for cpu in cpus if cpu.kind == kind]
    whole = all(cpu.complete for cpu in parts)
    return rounded(known_sum(cpu.energy_j for cpu in parts)) if whole else None


@cache
def _site_rules(profile_dir: str) -> tuple[list[Rule], list[Notice]]:
    """Return the site's sensor profiles, and warnings. None is used if others can change one."""
    directory = Path(profile_dir)
    if not (paths := list(directory.glob("*.json"))):
        return [], []
    try:
        for path in (directory, *paths):
            require_trusted(path)
    except (GpuEnergyError, OSError) as error:
        return [], [JobWarning.PROFILES_UNTRUSTED(reason=str(error))]
    return installed_rules(directory)
