"""Logs of monitors whose header does not line up with their rows: Afterburner and `dcgmi dmon`."""

import re
from collections.abc import Iterable, Iterator
from itertools import zip_longest

from ...errors import GpuEnergyError
from ..cells import split_line
from ..text_file import TextFile
from .inputs import LoadOptions, LogRows
from .table import Record, read_records

_DCGM_HEADER = re.compile(r"# ?(?:Entity|GPU/Sw)\s+(.*)")
_DCGM_ROW = re.compile(r"(?P<timestamp>.*?)\s*\bGPU +(?P<gpu>\d+)\s+(?P<cells>.*)")
_DCGM_NAMES = {"POWER": "power", "TMPTR": "temperature", "GPUTL": "utilization", "SMCLK": "pclk"}


def read(text: TextFile, options: LoadOptions) -> LogRows | None:
    """Return the rows of such a monitor's log, or None if the file is something else."""
    head = "\n".join(line[:300] for line in text.head)
    if re.search(r"RAM \d+/\d+MB \(lfb ", head):
        raise GpuEnergyError(
            f"{text.name} is a log of tegrastats, which is not read: on most Jetsons the GPU "
            "shares its power rail with other parts. Save one rail as a table of time_s,power_mw."
        )
    lines = text.log_lines(drop_cut_line=True)
    if re.search(r"(?m)^00, .*Hardware monitoring log", head):
        return read_records(text, _afterburner_records(lines), options)
    return read_records(text, _dcgm_records(lines), options) if _DCGM_HEADER.search(head) else None


def _afterburner_records(lines: Iterable[str]) -> Iterator[Record]:
    """Yield the readings. A line's first cell says whether it has cards, names, a unit or those."""
    card: Record = {}
    names: list[str] = []
    units: list[str] = []
    for kind, stamp, *cells in (split_line(x, ",") for x in lines if x.count(",") > 1):
        if kind == "01":
            card = {"name": cells[0]} if len(set(filter(None, cells))) == 1 else {}
        elif kind == "02":
            names, units = cells, []
        elif kind == "03":  # "Power" is a share of the limit on some cards
            units.append("".join(cells[1:2]))
        elif kind == "80":
            titles = (
                f"{name} {unit}".strip() for name, unit in zip_longest(names, units, fillvalue="")
            )
            yield {"timestamp": stamp} | card | dict(zip(titles, cells, strict=False))


def _dcgm_records(lines: Iterable[str]) -> Iterator[Record]:
    """Yield the readings of whole GPUs. A row begins with two words, such as "GPU 0"."""
    names: list[str] = []
    for line in lines:
        if header := _DCGM_HEADER.search(line):
            names = [_DCGM_NAMES.get(name, f"{name} field") for name in header[1].split()]
        elif "GPU " in line and (row := _DCGM_ROW.match(line[:2000])):
            record = {key: row[key] for key in ("timestamp", "gpu") if row[key]}
            # A name such as "NVIDIA L4" holds single blanks, and wider gaps separate the cells.
            splits = (row["cells"].split(), re.split(r"\s{2,}", row["cells"].strip()))
            cells = next((one for one in splits if len(one) == len(names)), ["?"] * len(names))
            yield record | dict(zip(names, cells, strict=True))
