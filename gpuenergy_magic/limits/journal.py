"""Changing power limits on every GPU or none, with a journal from which they can be put back.

The journal has one file for each GPU of each change, written before the change. An entry's owner is
a process or a Slurm job. A process keeps a write lock on its entry, so an entry with no lock is
from a process that died. A job owns its entry for as long as the job's folder exists.
"""

import errno
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Literal, NamedTuple

import msgspec

from ..devices.backends import open_backend
from ..devices.protocol import MeterError
from ..errors import GpuEnergyError
from ..notices import short_id
from ..system import files
from ..system.clock import boot_id, now_s, sleep
from ..system.stored import UNDECODABLE

# Not under a home or /tmp: every user must see it, and no variable or other user may redirect root.
SYSTEM_DIRECTORY = Path("/var/lib/gpuenergy/limits")
NEEDS_ROOT = (
    "Changing a power limit takes root: use sudo, or ask an administrator. To keep the work "
    "unprivileged, run `sudo gpuenergy limit --set WATTS` first and measure without a limit."
)
_LOCK_TIMEOUT_S = 15.0
_READ_BACK_S = 0.5
"""How long to wait for the enforced limit to follow the requested one."""


@dataclass(frozen=True, kw_only=True)
class Change:
    """A request to set the limits of some GPUs."""

    limits_w: Mapping[str, float]
    """The new limit for each UUID."""
    pid: int
    enclosing: list[str] = field(default_factory=list)
    """The ids of the changes that this one is nested in."""
    change_id: str = field(default_factory=lambda: os.urandom(8).hex())
    job_folder: str = ""
    """Given if a Slurm job owns the change, which then outlives this process."""


class Entry(msgspec.Struct, frozen=True, kw_only=True):
    """One file of the journal."""

    format: Literal["gpuenergy-limit-journal"] = "gpuenergy-limit-journal"
    version: Literal[1] = 1
    change_id: str
    uuid: str
    limit_w: float
    earlier_w: float
    """The limit from before this change and any that enclose it."""
    simulated: bool
    pid: int
    boot_id: str
    time_s: float
    """Seconds since boot."""
    job_folder: str = ""
    """Where the Slurm hooks keep the state of the job that owns this entry, if a job does."""

    @property
    def owner(self) -> str:
        job_id = Path(self.job_folder).name.partition(".")[0]
        return f"job {job_id}" if job_id else f"process {self.pid}"


class JournalFile(NamedTuple):
    """An entry as it was read, and whether its owner still runs."""

    entry: Entry
    path: Path
    alive: bool


class LeftOver(NamedTuple):
    """A limit that is still in force, though the measurement or job that set it is dead."""

    uuid: str
    limit_w: float
    earlier_w: float

    def describe(self) -> str:
        return (
            "An earlier measurement or job ended without restoring the power limit of "
            f"{short_id(self.uuid)}: it was left at {self.limit_w:g} W instead of "
            f"{self.earlier_w:g} W. To restore it, run `gpuenergy limit --restore` as root."
        )


def near(reported_w: float | None, limit_w: float) -> bool:
    """Return whether a card reports this limit. Some cards keep it in whole watts."""
    return reported_w is not None and abs(reported_w - limit_w) < 1.0


def left_over(
    found: Iterable[JournalFile], uuid: str, requested_w: float | None
) -> LeftOver | None:
    """Return the limit that a dead measurement left on a GPU, unless it has been changed since."""
    dead = [one.entry for one in found if one.entry.uuid == uuid and not one.alive]
    if requested_w is None or not any(near(requested_w, entry.limit_w) for entry in dead):
        return None
    earlier_w = dead[0].earlier_w
    return None if requested_w == earlier_w else LeftOver(uuid, requested_w, earlier_w)


class Journal:
    """The journal of the real GPUs, or of one simulated host."""

    def __init__(self, simulate: str) -> None:
        self.simulated = bool(simulate)
        self.directory = SYSTEM_DIRECTORY
        if simulate:
            from ..devices.simulated.world import World

            self.directory = World.open(simulate).directory / "limits"
        self.refused: list[str] = []
        """A message for each file that the last `read` could not decode. Such files are kept."""
        self._held: dict[Path, tuple[Entry, IO[bytes]]] = {}

    def read(self, uuids: Collection[str] | None = None) -> list[JournalFile]:
        """Return this boot's entries for some GPUs, or else for all, oldest first.

        Those of other boots do not count, since a restart has reset every limit.
        """
        found = [JournalFile(entry, path, True) for path, (entry, _) in self._held.items()]
        self.refused = []
        with suppress(OSError):
            if self._trusted():
                # Opening and closing one of our own files would drop our lock on it.
                others = set(self.directory.glob("*.json")) - set(self._held)
                found += filter(None, map(self._read_entry, sorted(others)))
        found = [one for one in found if uuids is None or one.entry.uuid in uuids]
        return sorted(found, key=lambda one: one.entry.time_s)

    def may_hold(self, change_id: str) -> bool:
        """Return whether a change is still in the journal, or the journal cannot be trusted."""
        with suppress(OSError):
            if not self._trusted():
                return True
        return any(one.entry.change_id == change_id for one in self.read())

    def _read_entry(self, path: Path) -> JournalFile | None:
        try:
            with path.open("rb") as file:
                entry = msgspec.json.decode(file.read(), type=Entry)
                if (entry.boot_id, entry.simulated) == (boot_id(), self.simulated):
                    alive = _exists(entry.job_folder) if entry.job_folder else _write_locked(file)
                    return JournalFile(entry, path, alive)
        except OSError:
            pass  # just removed
        except UNDECODABLE as error:
            self.refused.append(
                f"The journal entry {path} is damaged or from a newer release ({error}). It was "
                "kept, but a power limit that it records cannot be restored by this release."
            )
        return None

    def _trusted(self) -> bool:
        """Return whether only root and this user can change the journal."""
        places = [self.directory] if self.simulated else [self.directory, self.directory.parent]
        # A symbolic link fails too, since its mode lets everyone write.
        states = [place.lstat() for place in places]
        return all(s.st_uid in (0, os.geteuid()) and not s.st_mode & 0o022 for s in states)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes from changing limits meanwhile."""
        try:
            for place in (self.directory.parent, self.directory):
                with suppress(FileExistsError):
                    place.mkdir(0o755)
                    place.chmod(0o755)
            if not self._trusted():
                raise GpuEnergyError(
                    f"The journal of power limits, {self.directory}, could be changed by other "
                    "users. It and its parent must be directories that only their owner, root, "
                    "can write to."
                )
            # Private, so that other users cannot hold the lock.
            descriptor = os.open(self.directory / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            with open(descriptor, "rb"), files.locked(descriptor, timeout_s=_LOCK_TIMEOUT_S):
                yield
        except TimeoutError:
            raise GpuEnergyError("Another process is stuck changing a power limit.") from None
        except OSError as error:
            if os.geteuid() and not self.simulated:
                raise GpuEnergyError(NEEDS_ROOT) from None
            raise GpuEnergyError(
                f"A change of limit cannot be journalled in {self.directory}: {error.strerror}."
            ) from None

    def add(self, change: Change, uuid: str, earlier_w: float) -> None:
        """Write one GPU's entry. A process's stays locked until `remove` or this process ends."""
        import fcntl

        entry = Entry(
            change_id=change.change_id,
            uuid=uuid,
            limit_w=round(change.limits_w[uuid], 3),
            earlier_w=earlier_w,
            simulated=self.simulated,
            pid=change.pid,
            boot_id=boot_id(),
            time_s=now_s(),
            job_folder=change.job_folder,
        )
        # Lock it while it is still private, so that no reader can lock it first. Unlike `flock`,
        # this kind of lock takes permission to write, so other users cannot fake it.
        path = self.directory / f"{os.urandom(8).hex()}.json"
        draft = path.with_suffix(".part")
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        file = os.fdopen(descriptor, "wb", buffering=0)
        try:
            fcntl.lockf(file, fcntl.LOCK_EX)
            text = msgspec.json.encode(entry) + b"\n"
            if file.write(text) != len(text):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.fchmod(descriptor, 0o644)
            os.rename(draft, path)
        except OSError:
            file.close()
            os.unlink(draft)
            raise
        if entry.job_folder:
            file.close()
        else:
            self._held[path] = (entry, file)

    def remove(self, found: Iterable[JournalFile]) -> None:
        for one in found:
            one.path.unlink(missing_ok=True)
            if one.path in self._held:
                _, locked_file = self._held.pop(one.path)
                locked_file.close()


def _exists(folder: str) -> bool:
    """Return whether a job's folder exists. A user who may not look must assume that it does."""
    try:
        os.stat(folder)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _write_locked(file: IO[bytes]) -> bool:
    """Return whether another process holds a write lock on the file."""
    import fcntl  # not at the top, since this module must load on Windows

    try:
        fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    return False


class LimitSetter:
    """Sets limits and puts them back. Each change is journalled first, and read back after."""

    def __init__(self, simulate: str) -> None:
        self.backend = open_backend(simulate)
        self.journal = Journal(simulate)

    def apply(self, change: Change, *, keep: bool = False) -> list[LeftOver]:
        """Make a change that `undo` reverses, or with `keep` a lasting one.

        Return the limits that dead measurements had left on these GPUs.
        """
        for uuid, limit_w in change.limits_w.items():
            self._check(uuid, limit_w)  # first, as this error is more useful than "use sudo"
        with self.journal.locked():
            _refuse_overlap(change, self.journal.read(change.limits_w), keep)
            before_w = {uuid: self._check(uuid, watts) for uuid, watts in change.limits_w.items()}
            try:
                left_overs = [self._apply(change, uuid, watts) for uuid, watts in before_w.items()]
            except BaseException as error:
                problems = self._undo(change.change_id, change.limits_w, failed=True)
                if isinstance(error, GpuEnergyError):
                    outcome = " ".join(problems) or "Nothing was changed."
                    raise GpuEnergyError(f"{error} {outcome}") from None
                raise
            if keep:
                self.journal.remove(self.journal.read(before_w))
        return [left for left in left_overs if left is not None]

    def undo(self, change_id: str, uuids: Collection[str]) -> list[str]:
        """Reverse a change on some GPUs. Return a message for each limit that is not back.

        A limit that someone else has changed meanwhile, such as an emergency cap, is left as it is.
        """
        with self.journal.locked():
            return self._undo(change_id, uuids)

    def restore(self, uuids: Collection[str]) -> list[LeftOver]:
        """Undo the limits that dead measurements left on these GPUs, and return them."""
        restored = []
        for uuid in uuids:
            if all(one.alive for one in self.journal.read([uuid])):
                continue  # this needs no lock, and so no root
            with self.journal.locked():
                found = self.journal.read([uuid])
                if holders := [one.entry for one in found if one.alive]:
                    raise GpuEnergyError(f"{_in_use(holders[-1])} Restore it once that has ended.")
                if left := left_over(found, uuid, self.backend.limit_state(uuid).requested_w):
                    self.set(uuid, left.earlier_w)
                    restored.append(left)
                self.journal.remove(found)
        return restored

    def _check(self, uuid: str, limit_w: float) -> float:
        """Raise unless the GPU allows the new limit, and return its present limit."""
        state = self.backend.limit_state(uuid)
        low_w, high_w = state.allowed_min_w, state.allowed_max_w
        if state.requested_w is None or low_w is None or high_w is None or state.managed is False:
            raise GpuEnergyError(f"{short_id(uuid)} does not support setting a power limit.")
        if not low_w <= limit_w <= high_w:
            raise GpuEnergyError(
                f"A power limit of {limit_w:g} W is out of range: {short_id(uuid)} allows "
                f"{low_w:g} to {high_w:g} W. Nothing was changed."
            )
        return state.requested_w

    def _apply(self, change: Change, uuid: str, before_w: float) -> LeftOver | None:
        """Journal and set one GPU's limit. Return the limit that dead owners had left on it."""
        found = self.journal.read([uuid])
        left, holders = left_over(found, uuid, before_w), [one.entry for one in found if one.alive]
        if not (left or holders) or _changed_by_others(found, before_w):
            self.journal.remove(found)  # they are outdated
            holders = []
        self.journal.add(change, uuid, holders[0].earlier_w if holders else before_w)
        self.set(uuid, change.limits_w[uuid])
        return left

    def _undo(self, change_id: str, uuids: Collection[str], *, failed: bool = False) -> list[str]:
        """Give each GPU the limit of its newest other owner, or else its earlier limit.

        failed: the change has just failed, so even a limit that nobody asked for is its doing.
        """
        found, problems = self.journal.read(uuids), []
        for undone in (one for one in found if one.entry.change_id == change_id):
            uuid = undone.entry.uuid
            of_gpu = [one for one in found if one.entry.uuid == uuid]
            others = [one.entry for one in of_gpu if one.alive and one != undone]
            target_w = others[-1].limit_w if others else undone.entry.earlier_w
            try:
                present_w = self.backend.limit_state(uuid).requested_w
                if present_w != target_w and (failed or not _changed_by_others(of_gpu, present_w)):
                    self.set(uuid, target_w, wait=not undone.entry.job_folder)
            except GpuEnergyError as error:
                problems.append(
                    f"The power limit of {short_id(uuid)} could not be put back to "
                    f"{target_w:g} W. {error} Then run `gpuenergy limit --restore`."
                )
            else:
                self.journal.remove([undone])
        return problems

    def set(self, uuid: str, limit_w: float, *, wait: bool = True) -> None:
        """Set a limit with no journal entry, and read it back. `wait` until it is enforced."""
        try:
            self.backend.set_limit_w(uuid, limit_w)
        except MeterError as error:
            reason = NEEDS_ROOT if error.denied else str(error)
            raise GpuEnergyError(
                f"{short_id(uuid)} refused a limit of {limit_w:g} W. {reason}"
            ) from None
        # The enforced limit follows a moment later, unless something else holds it lower.
        deadline_s = now_s() + _READ_BACK_S
        state = self.backend.limit_state(uuid)
        while wait and not near(state.enforced_w, limit_w) and now_s() < deadline_s:
            sleep(0.02)
            state = self.backend.limit_state(uuid)
        if not near(state.requested_w, limit_w):
            raise GpuEnergyError(
                f"{short_id(uuid)} accepted a limit of {limit_w:g} W but reports "
                f"{state.requested_w} W."
            )


def _changed_by_others(of_gpu: list[JournalFile], requested_w: float | None) -> bool:
    """Return whether a GPU has a limit that none of its journal entries accounts for."""
    ours = any(near(requested_w, one.entry.limit_w) for one in of_gpu)
    return requested_w is not None and not ours


def _in_use(entry: Entry) -> str:
    who = "Slurm" if entry.job_folder else "A measurement in"
    return f"{who} {entry.owner} holds {short_id(entry.uuid)} at {entry.limit_w:g} W."


def _refuse_overlap(change: Change, found: list[JournalFile], keep: bool) -> None:
    for entry in (one.entry for one in found if one.alive):
        if entry.job_folder and not change.job_folder:
            continue  # a measurement runs inside the job, and an administrator overrules it
        if keep:
            raise GpuEnergyError(f"{_in_use(entry)} Set the limit once that has ended.")
        limit_w = round(change.limits_w[entry.uuid], 3)
        if entry.limit_w != limit_w and entry.change_id not in change.enclosing:
            raise GpuEnergyError(
                f"{_in_use(entry)} Overlapping measurements cannot have different limits, so "
                f"{limit_w:g} W was refused. Wait for it, or use the same limit."
            )
