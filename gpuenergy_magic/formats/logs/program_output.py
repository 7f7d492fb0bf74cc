"""Readings among a program's other output: a table, nvidia-smi's screens, or `W:` and `C:` lines.

A screen is nvidia-smi's plain table, or the output of `nvidia-smi -q`.
"""

import re
from collections.abc import Iterable, Iterator
from datetime import timezone
from itertools import chain, islice

import numpy as np

from ...arrays import Floats
from ...errors import GpuEnergyError
from ...system.input_limits import check_lines
from ..cells import BLANKS
from ..text_file import HEAD_LINES, TextFile
from . import k20power
from .columns import POWER_ROLES
from .header import find_layout
from .inputs import GpuRows, LoadOptions, LogClock, LogRows, LogWarning
from .records import Record, read_records
from .table import read_table

_MAX_SCREEN_WIDTH = 200
_LONGEST_WAIT_S = 10
"""A few screens that are further apart than this did not come from a loop."""
_BANNERS = "Pwr:Usage|Attached GPUs"
_DATE = re.compile(r"(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun) \w{3} +\d\d? \d\d:\d\d:\d\d (?:[A-Z]+ )?\d{4}")
_DRIVER = re.compile(r"(?:Driver|KMD) Version *: (\d[\d.]*)")
_BOARD = re.compile(
    r"\| *(?P<index>\d+)\.? +(?P<name>[^|]*?\S)(?: +(?:On|Off|N/A|WDDM|TCC|MCDM))? *"
    r"\| *(?P<pci_bus_id>\w+:\w+:\w+\.\w)"
)
_POWER = re.compile(
    r"\| *\S+ +(?:(?P<temperature>\d+) ?C|\S+) +\S+ +(?P<power>\d+W|N/A|ERR!) +/ +"
    r"(?P<enforced_power_limit>\d+W|N/A|ERR!) *\|(?:[^|/]*?(?P<memory_used>\d+)Mi?B)?[^|]*"
    r"\| *(?P<utilization>\d+(?=%))?"
)
_QUERIED = {
    "Product Name": "name",
    "GPU UUID": "uuid",
    "Power Readings/Power Draw": "power",
    "Power Readings/Average Power Draw": "average",
    "Power Readings/Instantaneous Power Draw": "instant",
    "Power Readings/Power Limit": "power_limit",
    "Power Readings/Requested Power Limit": "power_limit",
    "Power Readings/Enforced Power Limit": "enforced_power_limit",
    "Power Readings/Current Power Limit": "enforced_power_limit",
    "Temperature/Current Temp": "temperature",
    "Utilization/Gpu": "utilization",
    "Utilization/GPU": "utilization",
    "FB Memory Usage/Used": "memory_used",
    "Clocks/Graphics": "clocks_graphics",
    "Clocks/SM": "clocks_sm",
    "Clocks/Memory": "clocks_memory",
}
"""The columns in `nvidia-smi -q`. The section matters, as modules and memory have a power too."""
# The program may have left its own line unfinished, so a tag need not begin a line.
_TAGGED = {
    tag: re.compile(rf"{tag}: ?([0-9]{{15,17}}): ?([0-9]+(?:\.[0-9]+)?)[ \t]*$", re.M)
    for tag in "WC"
}


def read_table_or_screens(text: TextFile, options: LoadOptions) -> LogRows:
    """Read a file's table of readings or, if it has none, nvidia-smi's screens."""
    check_lines(text.start)
    watched = re.search(r"Every \d+[.,]\ds: ", text.start[:2000])
    if watched and re.search(r"\x1b\[\d+;\d+H", text.start):
        raise GpuEnergyError(
            f"{text.name} holds what `watch` drew, which is only the characters that changed. "
            "Redirect inside it, as in `watch -n 1 'nvidia-smi >> power.log'`."
        )
    try:
        layout, first_row = find_layout(text, options)
    except GpuEnergyError:
        if _count_screens(text) and not options.columns:
            return _read_screens(text, options)
        if re.search("[\x01-\x06]", text.start[:512]):
            raise GpuEnergyError(
                f"{text.name} is not text. Unpack it if it is compressed; save a workbook as CSV."
            ) from None
        raise
    # A job may print nvidia-smi's screen around a real table, and any words may pass for a header.
    real_header = layout.header and (layout.delimiter != BLANKS or layout.header.startswith("#"))
    if not (real_header or options.columns) and _count_screens(text) > 1:
        text.notices.clear()
        return _read_screens(text, options)
    pieces = text.log_pieces(drop_cut_line=True, skip=first_row)
    return k20power.with_notes(read_table(text, layout, pieces, options, first_row + 1), text.head)


def _count_screens(text: TextFile) -> int:
    """Return about how many screens the start of a file holds."""
    banners = sum(map(text.start.count, _BANNERS.split("|")))
    return banners or (len(_POWER.findall(text.start)) if "W /" in text.start else 0)


def _read_screens(text: TextFile, options: LoadOptions) -> LogRows:
    """Read the screens that a loop of nvidia-smi printed."""
    queried = text.start.count("Attached GPUs") > text.start.count("Pwr:Usage")
    records = (_query_records if queried else _table_records)(_lines(text))
    first = list(islice(records, HEAD_LINES))
    if not any(role in record for record in first for role in POWER_ROLES):
        raise GpuEnergyError(f"{text.name} is nvidia-smi's output, but with no power draw in it.")
    rows = read_records(text, chain(first, records), options)
    most = max(rows.gpus, key=lambda gpu: gpu.count)
    if most.count <= 3 and (span_s := np.ptp(most.column("time"))) > _LONGEST_WAIT_S * most.count:
        raise GpuEnergyError(
            f"{text.name} has {most.count} of nvidia-smi's screens in {span_s:.0f} s, as from "
            "before and after a job, which tell nothing of its energy. Log with `nvidia-smi -l 1`."
        )
    return rows


def _lines(text: TextFile) -> Iterator[tuple[str, Record]]:
    """Yield each line, with the time and the driver version of its screen."""
    screen: Record = {}
    task, margin = None, 0
    for line in text.log_lines(drop_cut_line=False):
        line = line[-_MAX_SCREEN_WIDTH:].replace("\t", " ")
        if label := re.match(r" *(\d+): ", line):  # as from `srun --label`
            line = line[label.end() :]
            if re.search(_BANNERS, line) and (task := task or label[1]) != label[1]:
                raise GpuEnergyError(
                    f"{text.name} holds nvidia-smi's output from several tasks, which may share "
                    f"GPUs. Read one of each node: grep '^ *{task}: ' FILE | gpuenergy analyze -"
                )
        if ":" in line and (date := _DATE.search(line)):
            screen = screen | {"timestamp": date[0]}
        elif "Version" in line and (driver := _DRIVER.search(line)):
            screen = screen | {"driver_version": driver[1]}
        elif "Attached GPUs" in line:  # a job's logger may put something before each line
            margin = line.index("Attached GPUs")
        yield line[margin:], screen


def _table_records(lines: Iterable[tuple[str, Record]]) -> Iterator[Record]:
    """Yield a record for each GPU in the plain table, where its power follows its name."""
    board: Record = {}
    for line, screen in lines:
        if "/ " in line and (found := _POWER.search(line)):
            cells = {key: cell.replace("ERR!", "N/A") for key, cell in found.groupdict("").items()}
            yield screen | board | cells
            board = {}
        elif ":" in line and (found := _BOARD.search(line)):
            board = found.groupdict()


def _query_records(lines: Iterable[tuple[str, Record]]) -> Iterator[Record]:
    """Yield a record for each GPU in the output of `nvidia-smi -q`."""
    record: Record = {}
    section = ""
    for line, screen in lines:
        key, colon, value = (part.strip() for part in line.partition(" : "))
        if board := re.search(r"GPU (\w+:\w+:\w+\.\w)$", key):
            if _has_readings(record, screen):
                yield record
            record = screen | {"pci_bus_id": board[1]}
        elif not colon and re.fullmatch(r" +[A-Z][A-Za-z1 ]+", line):
            section = key.removeprefix("GPU ")
        elif name := _QUERIED.get(key) or _QUERIED.get(f"{section}/{key.replace('GPU C', 'C')}"):
            # A value without its unit is a remark, or was cut short.
            whole = key in _QUERIED or re.fullmatch(r"[\d.]+ \S+", value)
            record.setdefault(name, value if whole else "N/A")
    if "pci_bus_id" in record and _has_readings(record, screen):
        yield record


def _has_readings(record: Record, screen: Record) -> bool:
    """Return whether a record holds more than its screen's facts and its bus id."""
    return len(record) > len(screen) + 1


def read_tagged_lines(text: TextFile) -> LogRows | None:
    """Read lines of `W:<unix µs>:<mW>` and `C:<unix µs>:<MHz>`. Return None if there are none."""
    if not any(pattern.search(text.start) for pattern in _TAGGED.values()):
        return None
    gpu, origin_us, clock_mhz = GpuRows(), None, np.nan
    for _, piece in text.pieces():
        time_us, power_mw = _tagged("W", piece)
        if not piece.endswith("\n") and len(power_mw) > 1 and power_mw[-1] < power_mw[-2] / 5:
            text.notices.append(LogWarning.LAST_READING_CUT())
            time_us, power_mw = time_us[:-1], power_mw[:-1]
        clock_us, clocks_mhz = _tagged("C", piece)
        clocks_mhz = np.append(clock_mhz, clocks_mhz)
        clock_mhz = clocks_mhz[-1]
        if len(time_us):
            origin_us = origin_us or float(time_us[0])
            latest = np.searchsorted(np.maximum.accumulate(clock_us), time_us, "right")
            power = {"time": (time_us - origin_us) / 1e6, "power": power_mw / 1e3}
            gpu.add(power | {"sm_clock_mhz": clocks_mhz[latest]})
    if origin_us is None:
        raise GpuEnergyError(f"{text.name} has clock (C:) lines and no power (W:) lines.")
    (clock := LogClock()).set_start(origin_us / 1e6, timezone.utc)
    return LogRows(text.name, [gpu], clock, text.notices)


def _tagged(tag: str, piece: str) -> Floats:
    """Return the times and the values of one tag, as two rows."""
    return np.array(_TAGGED[tag].findall(piece), float).reshape(-1, 2).T
