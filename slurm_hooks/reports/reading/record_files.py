"""Which files of an accounting directory hold records."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from gpuenergy_magic.errors import GpuEnergyError

from ...config import SITE_NAMES
from ...records.job_record import JOBS_PER_FOLDER, job_folder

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


def record_files(
    directory: Path, skipped: Skipped, job_ids: Collection[int] | None = None
) -> Iterator[Path]:
    """Every file of records, or those that can hold these jobs.

    Running jobs come first, and a folder is listed only when its turn comes. So a caller that
    reads each file at once cannot miss a job that ends meanwhile.
    """
    try:
        os.listdir(directory)
    except OSError as error:
        raise GpuEnergyError(
            f"The accounting directory {directory} cannot be read: {error.strerror}."
        ) from None
    wanted = {job_folder(directory, job_id) for job_id in job_ids or ()}
    seen: set[str] = set()

    def passed_over(folder: Path) -> bool:
        if folder.name[0] == "." or folder.name == "lost+found":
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
