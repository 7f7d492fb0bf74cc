"""Which files of an accounting directory hold records."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from gpuenergy_magic.errors import GpuEnergyError

from ...config import CONFIG_NAME, SITE_NAMES, load_for_measuring
from ...records.job_record import JOBS_PER_FOLDER, job_folder, own_dir
from ...records.site_location import find_hooks_dir

DIRECTORY_VARIABLE = "GPUENERGY_ACCOUNTING_DIR"
RUNNING = "running"
# logrotate adds a number or a date before it compresses.
_RECORD_FILE = re.compile(r"\.jsonl([.-][\d-]+)?(\.gz|\.bz2|\.xz)?$")
_MAY_HOLD_RECORDS = re.compile(r"\.jsonl|\.(tar|tgz|tbz2?|txz|zip|7z|zst)\b")
_NUMBERED = re.compile(r"/jobs/([0-9]+)\b")
_MOST_SHOWN = 20


@dataclass
class Skipped:
    """What could not be read. All of it is counted, and the first few are named."""

    count: int = 0
    first: list[str] = field(default_factory=list)
    records_lost: bool = False
    """Totals are then lower bounds. A torn line is no loss, since its node writes it again."""
    lost_folders: set[int] = field(default_factory=set)
    """The numbered folders in which that happened."""

    def add(self, place: object, reason: str, *, lost: bool = True) -> None:
        folders = set(map(int, _NUMBERED.findall(f"/{place}")[-1:])) if lost else set()
        self.merge(Skipped(1, [f"Skipped {place}: {reason}."], lost, folders))

    def may_have_lost(self, job_id: int) -> bool:
        return job_id // JOBS_PER_FOLDER in self.lost_folders

    def merge(self, other: "Skipped") -> None:
        self.count += other.count
        self.records_lost |= other.records_lost
        self.lost_folders |= other.lost_folders
        self.first += other.first[: _MOST_SHOWN - len(self.first)]

    def notes(self) -> list[str]:
        rest = self.count - len(self.first)
        return self.first + ([f"Skipped {rest} more lines or files."] if rest else [])


def accounting_directory(given: Path | None) -> Path:
    """The directory that was given, or else the environment's, or else the site's."""
    if place := given or os.environ.get(DIRECTORY_VARIABLE):
        return Path(os.path.expanduser(place))
    if not os.path.exists(path := find_hooks_dir() / CONFIG_NAME):
        raise GpuEnergyError(
            f"This host has no {path} to name the accounting directory. Give --accounting-dir DIR, "
            f"or set {DIRECTORY_VARIABLE}."
        )
    return Path(load_for_measuring(path).accounting_dir)


def sees_only_own(directory: Path) -> bool:
    """Whether the site keeps everyone's records from this user, and gives each a copy of theirs."""
    try:
        os.scandir(directory / "jobs").close()
    except PermissionError:
        return os.path.isdir(own_dir(directory, os.geteuid()).parent)
    except OSError:
        pass
    return False


def folder_number(folder: Path) -> int | None:
    """The number of a folder such as jobs/12, or None if it is of another kind."""
    numbered = folder.parent.name == "jobs" and re.fullmatch("[0-9]+", folder.name)
    return int(folder.name) if numbered else None


def running_files(directory: Path, skipped: Skipped) -> Iterator[Path]:
    """The provisional records, at no cost for however many final ones there are."""
    return record_files(directory, skipped, only=RUNNING)


def record_files(
    directory: Path, skipped: Skipped, job_ids: Collection[int] | None = None, *, only: str = ""
) -> Iterator[Path]:
    """Every file of records, or those that can hold these jobs.

    Running jobs come first, and a folder is listed only when its turn comes. So a caller that
    reads each file at once cannot miss a job that ends meanwhile.
    """
    if only_own := sees_only_own(directory):
        directory = own_dir(directory, os.geteuid())
    try:
        is_empty = not os.listdir(directory)
    except OSError as error:
        if only_own and isinstance(error, FileNotFoundError):
            return  # no job of theirs has left a record yet
        raise GpuEnergyError(
            f"The accounting directory {directory} cannot be read: {error.strerror}."
        ) from None
    if is_empty and not only_own:  # `install` leaves site.json and two folders there
        raise GpuEnergyError(f"The accounting directory {directory} is empty. Is it mounted?")
    wanted = {job_folder(directory, job_id) for job_id in job_ids or ()}
    seen: set[str] = set()

    def passed_over(folder: Path) -> bool:
        if folder.name[0] == "." or folder.name == "lost+found":
            return True
        if only and folder.name != only:
            return True
        numbered = folder.parent == directory / "jobs" and folder.name.isdecimal()
        return job_ids is not None and numbered and folder not in wanted

    def refused(error: OSError) -> None:
        skipped.add(error.filename, str(error.strerror))

    for place, folders, names in os.walk(directory, onerror=refused, followlinks=True):
        if (real := os.path.realpath(place)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(
            (name for name in folders if not passed_over(Path(place, name))),
            key=lambda name: (name != RUNNING, name),
        )
        for name in sorted(names):
            if name[0] == "." or fnmatch(name, SITE_NAMES):
                continue
            if _RECORD_FILE.search(name):
                yield Path(place, name)
            else:
                reason = "only .jsonl is read, plain or as .gz, .bz2 or .xz"
                skipped.add(Path(place, name), reason, lost=bool(_MAY_HOLD_RECORDS.search(name)))
