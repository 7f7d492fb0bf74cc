"""Detecting that several GPUs take turns in a log, with or without a column for them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from ...arrays import Floats
from ...errors import GpuEnergyError
from ..cells import slug
from .columns import POWER_ROLES, TableLayout
from .inputs import MAX_GPUS, GpuRows, LoadOptions

_DEVICE_NAME = (
    r"(gpu|dev|device|card|cuda|board|accelerator|minor)(_?(id|idx|index|no|num|number))?"
)
_DEVICE_CELL = r"(/dev/nvidia|cuda|gpu|card|device)[ :_-]?\d+|GPU-[0-9a-f-]+|\w+:\w\w:\w\w\.\d"
_DEVICE_HINT = r"gpu|dev|card|cuda|board|rank|slot|node|host|machine|server|worker|unit|(^|_)id$"
_NOT_DEVICE = (
    r"skip|step|iter|batch|sample|frame|epoch|phase|stage|label|state|util|temp|mem"
    r"|(^|_)(count|fan|flag|clock|freq|volt|loss|mode(_|$))|_([muk]?w|c|v|pct|mhz|rpm)$"
)
_GPU_NAME = r".*(\d|nvidia|tesla|titan|geforce|quadro|gpu).*"
_SENSOR_NAME = r"(sensor|component|domain|zone|rail|hardware|entity|device)(_(name|type|id|label))?"
_DEVICE_TYPE = r"^devices?_?\d+_(type|kind)$"
_SAYS_GPU = r"gpu|cuda|nvidia"
_GPU_IDENTITY = (
    r"(gpu|mig)-[0-9a-f-]{8,}|(simulated|nvidia|tesla|geforce|quadro|titan|grid|[gr]tx)\b.*"
)
_HOST_PARTS = (
    r"cpu|package|pkg|d?ram|rapl|psys|soc|(un)?cores?|psu|pdu|fans?|disk|ssd|battery"
    r"|intel|xeon|epyc|ryzen|ipmi|bmc|redfish"
)
_SUMS = r"total|all|sum|avg|mean|system|platform|wall|chassis|average|max|min|peak|limit|cap"
_MAX_GPUS_IN_NODE = 16
_ONE_ROUND_S = 0.25
"""nvidia-smi moves from one GPU to the next within this time."""
_TIMER_S = 0.017
"""A little more than the step of Windows' timer."""


def with_gpu_column(table: TableLayout, name: str, options: LoadOptions) -> TableLayout:
    """Name any column that identifies the GPU or host, and skip any that only seems to."""
    resolved = table.renamed(dict.fromkeys(_false_identities(table, options), "skip"))
    columns = resolved.columns
    if len(table.gpus) > 1:  # a list of devices, as in JSON, may give the type of each
        types = (p for p in table.unknown_places if re.search(_DEVICE_TYPE, slug(table.names[p])))
        refuse_other_parts((cell for place in types for cell in table.cells[place][:1]), name)
    for place in table.unknown_places:
        title, labels = slug(table.names[place]), set(table.cells[place] if table.rows else ())
        is_sensor = re.fullmatch(_SENSOR_NAME, title)
        lists_gpu = len(labels) > 1 and any(re.search(_SAYS_GPU, one, re.I) for one in labels)
        if (is_sensor and len(labels) > 1) or (lists_gpu and cycle_length(table.cells[place])):
            refuse_other_parts(() if re.search(_NOT_DEVICE, title) else labels, name)
    if options.gpu_count or columns.keys() & {"uuid", "serial"} or not table.rows:
        return resolved
    # If GPUs are identified already, look at the first GPU's rows for a column of hosts.
    known = [table.cells[columns[r].place] for r in ("index", "bus_id", "host") if r in columns]
    role = "host" if columns.keys() & {"index", "bus_id"} or len(table.gpus) > 1 else "gpu"
    rows = [row for row in range(table.rows) if all(cells[row] == cells[0] for cells in known)]
    stamps = {table.cells[columns["time"].place][r] for r in rows} if "time" in columns else rows
    names = _DEVICE_NAME + r"|(\w+_)?rank" if role == "gpu" else _DEVICE_NAME
    for place in table.unknown_places:
        title, cells = slug(table.names[place]), [table.cells[place][row] for row in rows]
        named = re.fullmatch(names, title) and re.search(r"\d", cells[0])
        if role == "gpu" and re.fullmatch(_SENSOR_NAME, title):  # its rows may be sorted by sensor
            named = named or re.search(f"{_SAYS_GPU}|{_HOST_PARTS}", cells[0], re.I)
        if (named or table.mostly(place, _DEVICE_CELL)) and title != "skip":
            return resolved.renamed({place: role})
        hinted, count = re.search(_DEVICE_HINT, title), cycle_length(cells)
        if re.search(_NOT_DEVICE, title) or not (count or (hinted and _evenly_mixed(cells))):
            continue
        if (
            hinted
            or len(stamps) <= len(rows) / count + 1  # the rows of a round share their time
            or _power_takes_turns(table.numbers(table.power_places[0])[rows], count)
        ):
            return resolved.renamed({place: role})
        raise GpuEnergyError(
            f"In {name}, {count} values take turns in column {place + 1}.\n"
            f"If each is a {role.replace('gpu', 'GPU')}, give {table.flag({place: role})}\n"
            f"If not, give {table.flag({place: 'skip'})}"
        )
    return resolved


def refuse_other_parts(labels: Iterable[str], name: str) -> None:
    """Raise unless all of the labels that tell a log's rows apart can be whole GPUs."""
    labels = sorted({one for one in labels if one and not re.fullmatch(_GPU_IDENTITY, one, re.I)})
    words = {one: " ".join(re.findall("[a-z]+", one.lower())) for one in labels}
    gpu_like = [one for one in labels if re.search(_SAYS_GPU, words[one]) or one.isdigit()]
    others = [
        one
        for one in labels
        if one not in gpu_like and re.search(rf"\b({_HOST_PARTS}|{_SUMS})\b", words[one])
    ]
    # GPUs differ by a number or a letter. "GPU Core" and "GPU Memory" are parts of one GPU.
    kinds = {re.sub(rf".*({_SAYS_GPU})|\b[a-z]\b", "", one).strip() for one in words.values()}
    if others or (gpu_like and len(kinds) > 1):
        listed = ", ".join(repr(one[:40]) for one in list(dict.fromkeys(others[:2] + labels))[:5])
        raise GpuEnergyError(
            f"The rows of {name} are not all whole GPUs: they are for {listed}. Keep only the "
            "header and the rows of each GPU's total power."
        )


def _false_identities(table: TableLayout, options: LoadOptions) -> Iterator[int]:
    """Yield the place of an "index" that counts rows, and of a "name" that holds phases or runs."""
    for place, column in table.known.items():
        title, cells = slug(table.names[place]), table.cells[place]
        kinds = len(set(cells))
        if column.role == "index" and "gpu" not in title:
            # A single round of nvidia-smi repeats no index either.
            repeats_or_smi = kinds < table.rows or "power.draw" in str(table.names)
            fits_a_node = kinds <= _MAX_GPUS_IN_NODE and repeats_or_smi
            if kinds > MAX_GPUS or (3 * kinds > table.rows > 1 and not fits_a_node):
                yield place
        elif title == "name" and kinds > 1 and not options.columns:
            names_gpus = table.mostly(place, _GPU_NAME) or cycle_length(cells)
            if not names_gpus:
                yield place


def cycle_length(cells: list[str], rising: bool = False) -> int:
    """Return how many values take turns, or 0. With `rising` they must count up: 0, 1, 2, 0, 1."""
    values = list(dict.fromkeys(cells))
    if not 2 <= len(values) <= min(MAX_GPUS, len(cells) // 2):
        return 0
    values = sorted(values, key=lambda value: value.zfill(9)) if rising else values
    following = dict(pairwise([*values, values[0]]))
    in_turn = sum(following[a] == b for a, b in pairwise(cells))
    return len(values) if in_turn >= 0.9 * (len(cells) - 1) else 0


def _evenly_mixed(cells: list[str]) -> bool:
    """Return whether a few values are equally common and mixed, as when workers share a file."""
    counts = Counter(cells).values()
    mixed = sum(a != b for a, b in pairwise(cells)) > len(cells) / 2
    return mixed and min(counts) >= 6 and max(counts) <= 1.05 * min(counts) + 1


def refuse_mixed_gpus(gpu: GpuRows, name: str, tick_s: float, source: str | None) -> None:
    """Raise if one GPU's rows seem to be those of several, whose energy would be undercounted."""
    if gpu.facts.keys() & {"uuid", "serial"}:
        return
    first = {role: pieces[0][1][:5000] for role, pieces in gpu.pieces.items()}
    # A sample buffer is one GPU's, and quick enough to show a load that alternates.
    powers = [role for role in POWER_ROLES if role in first and source != "buffer"]
    if gpu.facts.keys() & {"index", "bus_id"}:
        # Every node has a GPU 0. One GPU's rows share a stamp only if they fill each tick.
        stamps_s, counts = np.unique(first.get("time", [0.0]), return_counts=True)
        if len(counts) > 2 and tick_s <= 1 and (count := int(np.median(counts))) > 1:
            skips = np.median(np.diff(stamps_s)) > 1.5 * tick_s
            if skips or any(_power_takes_turns(first[role], count) for role in powers):
                raise GpuEnergyError(
                    f"{name} has {count} readings of one GPU at a time, as when several nodes "
                    "write to one file. Give each node a file of its own, or a host column. If it "
                    "is all one node's, give --gpu-count 1."
                )
        return
    for count in range(2, min(_MAX_GPUS_IN_NODE, gpu.count // 3) + 1):
        bunched = "time" in first and _bunched(first["time"], count, tick_s)
        if bunched or any(_power_takes_turns(first[role], count) for role in powers):
            raise GpuEnergyError(
                f"{name} seems to hold several GPUs ({count}) that take turns, and no index, uuid "
                f"or pci.bus_id column tells them apart. Give --gpu-count {count} if so, or "
                "--gpu-count 1 if it is one GPU."
            )


def _bunched(time_s: Floats, count: int, tick_s: float) -> bool:
    """Return whether rows come in groups of `count`, as nvidia-smi sleeps after each round."""
    spans_s = np.abs(np.diff(time_s))
    rounds_s = spans_s[: len(spans_s) // count * count].reshape(-1, count)
    if len(rounds_s) < 2:
        return False
    ordered_s = np.sort(rounds_s, axis=1)
    wait_s, step_s = ordered_s[:, -1], ordered_s[:, -2]
    # Rounded stamps, or a coarse timer, also lengthen every so many steps of one GPU.
    longer_s = np.maximum(1.7 * step_s, step_s + max(1.5 * tick_s, _TIMER_S))
    clear = (wait_s > np.minimum(3 * step_s, longer_s)) & (step_s < _ONE_ROUND_S)
    # The long wait keeps its place in the round, except after a restart or a lost line.
    places = rounds_s.argmax(axis=1)
    return bool(clear.mean() > 0.8 and (np.diff(places) == 0).mean() > 0.8)


def _power_takes_turns(power_w: Floats, count: int) -> bool:
    """Return whether power jumps from row to row, but hardly changes over `count` rows."""
    power_w = power_w[(power_w > 0) & np.isfinite(power_w)]
    rounds_w = power_w[: len(power_w) // count * count].reshape(-1, count)
    if len(rounds_w) < 6:
        return False
    jumps_w = np.abs(np.diff(power_w))
    drift_w = np.abs(np.diff(rounds_w, axis=0)).mean()
    return bool(np.quantile(jumps_w, 0.6) > max(0.5, 5 * drift_w))
