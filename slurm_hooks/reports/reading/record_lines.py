"""Decoding the lines of a file of records. A bad one is reported, and costs no other."""

import codecs
import io
import re
import zlib
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ...records.job_record import FORMAT, VERSION, GpuRecord, Record
from .record_files import RUNNING, Skipped

# Some builds of Python lack bz2 or lzma, so each is imported when a file needs it.
_COMPRESSORS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}
_LONGEST_LINE_BYTES = 16 << 20
# Quotes are escaped inside JSON strings, so no text in a record can look like this.
_RECORD_START = re.compile(rb'(?=\{\s*"format"\s*:)')
_BAD_JSON = (msgspec.DecodeError, UnicodeError, RecursionError)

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
    """The part of a Record that selects it and that totals need. It is far quicker to decode."""

    format: Literal["gpuenergy-job"]
    version: Literal[1]
    id: str
    cluster: str
    node: str
    node_count: _Count | None = None
    job_id: _Count
    het_job_id: _Count | None = None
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


def utilization_pct(gpu: BriefGpu | GpuRecord) -> float | None:
    """A GPU's mean utilisation. Release 0.1.0 could store an impossible one, which is unknown."""
    mean = gpu.utilization_pct
    return mean if mean is not None and 0 <= mean <= 100 else None


def limit_w(gpu: BriefGpu | GpuRecord) -> float | None:
    """A GPU's mean power limit. A job too short to have a mean has that of its two ends."""
    if gpu.enforced_limit_w is not None:
        return gpu.enforced_limit_w
    return gpu.power_limit_w.end if gpu.power_limit_w.start == gpu.power_limit_w.end else None


def briefs(path: Path, skipped: Skipped) -> Iterator[tuple[Brief, bytes, int]]:
    """Each record of a file, with its text and the number of its line."""
    for number, line in enumerate(_lines(path, skipped), 1):
        try:
            yield _decode_brief(line), line, number
        except _BAD_JSON:
            # `cat` joins a file's torn last line to the next file's first record.
            for piece in _RECORD_START.split(line.removeprefix(codecs.BOM_UTF8)):
                try:
                    if piece.strip():
                        yield _decode_brief(piece), piece, number
                except _BAD_JSON as error:
                    _skip(piece, error, f"{path}, line {number}", skipped)


def full_record(text: bytes, place: str, skipped: Skipped) -> Record | None:
    try:
        return _decode_record(text)
    except _BAD_JSON as error:
        _skip(text, error, place, skipped)
        return None


def _lines(path: Path, skipped: Skipped) -> Iterator[bytes]:
    failures: tuple[type[Exception], ...] = (OSError, EOFError, ImportError, zlib.error)
    try:
        if path.exists() and not path.is_file():
            raise OSError("not a regular file")
        opener: Any = partial(io.open, buffering=1 << 18)
        if path.suffix in _COMPRESSORS:
            module = import_module(_COMPRESSORS[path.suffix])
            opener = module.open
            failures += (getattr(module, "LZMAError", OSError),)
        with opener(path, "rb") as file:
            yield from iter(partial(file.readline, _LONGEST_LINE_BYTES), b"")
    except failures as error:
        job_ended = isinstance(error, FileNotFoundError) and path.parent.name == RUNNING
        if not job_ended:
            reason = getattr(error, "strerror", None)
            skipped.add(path if reason else f"the rest of {path}", reason or str(error))


def _skip(text: bytes, error: Exception, place: str, skipped: Skipped) -> None:
    try:
        value = msgspec.json.decode(text)
    except _BAD_JSON:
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
