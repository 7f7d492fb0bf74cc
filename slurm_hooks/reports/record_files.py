"""Finding and decoding the files of records. A bad line is reported, and costs no other line."""

import codecs
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import IO, Annotated, Literal, NamedTuple, cast

import msgspec
from msgspec import Meta

from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.system.stored import UNDECODABLE

from ..records.job_record import FORMAT, JOBS_PER_FOLDER, VERSION, Record, job_folder, own_dir
from ..site.config import CONFIG_NAME, SITE_NAMES, load_for_measuring
from ..site.slurm_conf import find_hooks_dir

DIRECTORY_VARIABLE = "GPUENERGY_ACCOUNTING_DIR"
_RUNNING = "running"
# logrotate adds a number or a date before it compresses.
_RECORD_FILE = re.compile(r"\.jsonl([.-][\d-]+)?(\.gz|\.bz2|\.xz)?$")
_MAY_HOLD_RECORDS = re.compile(r"\.jsonl|\.(tar|tgz|tbz2?|txz|zip|7z|zst)\b")
_NUMBERED = re.compile(r"/jobs/([0-9]+)\b")
# Some builds of Python lack bz2 or lzma, so each is imported when a file needs it.
_COMPRESSORS = {"gz": "gzip", "bz2": "bz2", "xz": "lzma"}
# Quotes are escaped inside JSON strings, so no text in a record can look like this.
_RECORD_START = re.compile(rb'(?=\{\s*"format"\s*:)')
_LONGEST_BYTES = 16 << 20
_MOST_SHOWN = 20

_Count = Annotated[int, Meta(ge=0, lt=2**32)]
_Time = Annotated[float, Meta(ge=0, le=1e11)]
_Amount = Annotated[float, Meta(ge=0, le=1e18)]


class BriefLimit(msgspec.Struct, gc=False, frozen=True):
    start: _Amount | None = None
    end: _Amount | None = None


class BriefGpu(msgspec.Struct, gc=False):
    name: str
    energy_j: _Amount | None = None
    uncertainty_j: _Amount | None = None
    shared: bool = False
    mapping_doubtful: bool = False
    idle_energy_j: _Amount | None = None
    utilization_pct: float | None = None
    enforced_limit_w: _Amount | None = None
    power_limit_w: BriefLimit = BriefLimit()


class Brief(msgspec.Struct, gc=False, kw_only=True):
    """The columns of a `Record` that the query needs, with the values that each may have."""

    format: Literal["gpuenergy-job"]
    version: Literal[1]
    id: str
    cluster: str
    node: str
    node_count: _Count | None = None
    job_id: _Count
    attempt: _Count = 0
    user: str = ""
    uid: _Count | None = None
    account: str = ""
    partition: str = ""
    start: _Time
    end: _Time
    running: bool = False
    energy_j: _Amount | None = None
    uncertainty_j: _Amount | None = None
    complete: bool = False
    simulated: bool = False
    cpu_energy_j: _Amount | None = None
    dram_energy_j: _Amount | None = None
    gpus: list[BriefGpu] = []


_decode_brief = msgspec.json.Decoder(Brief).decode
_decode_record = msgspec.json.Decoder(Record).decode
RecordLine = tuple[Brief, bytes, str, int]
"""A record, its text, its file and the number of its line."""


@dataclass
class Skipped:
    """What could not be read. All of it is counted, and the first few are named."""

    count: int = 0
    first: list[str] = field(default_factory=list)
    losses: dict[str, str] = field(default_factory=dict)
    """The note on each place where records were lost. A torn line is none: its node repeats it."""
    lost_folders: set[int] = field(default_factory=set)
    """The numbered folders in which something was lost."""

    def add(self, place: object, reason: str, *, lost: bool = True) -> None:
        self.count += 1
        text = f"Skipped {place}: {reason}."
        self.first += [text][: _MOST_SHOWN - len(self.first)]
        if lost:
            self.losses[f"file {place}"] = text
            self.lost_folders |= set(map(int, _NUMBERED.findall(f"/{place}")[-1:]))

    def may_have_lost(self, job_id: int) -> bool:
        return job_id // JOBS_PER_FOLDER in self.lost_folders

    def notes(self) -> list[str]:
        rest = self.count - len(self.first)
        return self.first + ([f"Skipped {rest} more lines or files."] if rest else [])


class RecordFolder(NamedTuple):
    path: Path
    files: list[str]
    kept: list[RecordLine] | None = None
    """Provisional records come and go, so they are read only once."""

    def lines(self, skipped: Skipped) -> Iterator[RecordLine]:
        return read_lines(self.files, skipped) if self.kept is None else iter(self.kept)


def accounting_directory(given: Path | None) -> Path:
    """Return the directory that was given, or else the environment's, or else the site's."""
    if place := given or os.environ.get(DIRECTORY_VARIABLE):
        return Path(os.path.expanduser(place))
    if not os.path.exists(path := find_hooks_dir() / CONFIG_NAME):
        raise GpuEnergyError(
            f"This host has no {path} to name the accounting directory. Give --accounting-dir DIR, "
            f"or set {DIRECTORY_VARIABLE}."
        )
    return Path(load_for_measuring(path).accounting_dir)


def sees_only_own(directory: Path) -> bool:
    """Return whether the site lets this user read only their own copies of records."""
    try:
        os.scandir(directory / "jobs").close()
    except PermissionError:
        return os.path.isdir(own_dir(directory, os.geteuid()).parent)
    except OSError:
        pass
    return False


def record_folders(
    directory: Path, skipped: Skipped, job_ids: Collection[int] | None, only_running: bool
) -> Iterator[RecordFolder]:
    """Yield each folder that has records: all, or those that can hold these jobs.

    Running jobs come first, and a folder is listed only when its turn comes. So a job that ends
    meanwhile is not missed.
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
        if only_running and folder.name != _RUNNING:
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
            key=lambda name: (name != _RUNNING, name),
        )
        files = []
        for name in sorted(name for name in names if name[0] != "."):
            if _RECORD_FILE.search(name):
                files.append(os.path.join(place, name))
            elif not fnmatch(name, SITE_NAMES):
                reason = "only .jsonl is read, plain or as .gz, .bz2 or .xz"
                skipped.add(Path(place, name), reason, lost=bool(_MAY_HOLD_RECORDS.search(name)))
        if files:
            kept = list(read_lines(files, skipped)) if Path(place).name == _RUNNING else None
            yield RecordFolder(Path(place), files, kept)


def read_lines(files: Iterable[str], skipped: Skipped) -> Iterator[RecordLine]:
    """Yield the records of some files. This loop takes most of the time of a large report."""
    for path in files:
        try:
            with _open(path) as file:
                for number, text in enumerate(iter(partial(file.readline, _LONGEST_BYTES), b""), 1):
                    try:
                        yield _decode_brief(text), text, path, number
                    except UNDECODABLE:
                        yield from _salvage(text, path, number, skipped)
        except Exception as error:  # each compressor has errors of its own
            job_ended = isinstance(error, FileNotFoundError) and Path(path).parent.name == _RUNNING
            if not job_ended:
                reason = getattr(error, "strerror", None)
                skipped.add(path if reason else f"the rest of {path}", reason or str(error))


def _open(path: str) -> IO[bytes]:
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise OSError("not a regular file")
    if compressor := _COMPRESSORS.get(path.rpartition(".")[2]):
        return cast(IO[bytes], import_module(compressor).open(path))
    return open(path, "rb", buffering=1 << 18)


def _salvage(text: bytes, path: str, number: int, skipped: Skipped) -> Iterator[RecordLine]:
    """Yield the records within a bad line. `cat` joins a torn last line to the next record."""
    for piece in filter(bytes.strip, _RECORD_START.split(text.removeprefix(codecs.BOM_UTF8))):
        try:
            yield _decode_brief(piece), piece, path, number
        except UNDECODABLE as error:
            _skip(piece, error, f"{path}, line {number}", skipped)


def whole_record(line: RecordLine, skipped: Skipped) -> Record | None:
    _, text, path, number = line
    try:
        return _decode_record(text)
    except UNDECODABLE as error:
        _skip(text, error, f"{path}, line {number}", skipped)
        return None


def _skip(text: bytes, error: Exception, place: str, skipped: Skipped) -> None:
    try:
        value = msgspec.json.decode(text)
    except UNDECODABLE:
        # A crash can leave zeros at a file's end. Anywhere else they took the place of records.
        if b"\0" in text.rstrip(b"\0\r\n") or text.count(b'"job_id"') > 1:
            skipped.add(place, "damaged after it was written")
        else:
            skipped.add(place, "torn, or not JSON in UTF-8", lost=False)
        return
    if not isinstance(value, dict) or value.get("format") != FORMAT:
        skipped.add(place, "not a job's record", lost=False)
    elif isinstance(version := value.get("version"), int) and version > VERSION:
        skipped.add(place, f"a record of version {version}, which needs a newer gpuenergy")
    else:
        skipped.add(place, f"a damaged record ({error})")
