"""Finding a table's header, and deciding what each column is.

When a table can be read in several ways, the refusal gives the flags for each way.

DuckDB's `sniff_csv` cannot replace this. It finds another header or width in many of the
tests' logs, and leaves decimal commas and some time stamps as text.
"""

import re
from collections import Counter
from dataclasses import replace

import numpy as np

from ...devices.possible import MOST_NODE_POWER_W, PLAUSIBLE_POWER_W
from ...errors import GpuEnergyError
from ...system.input_limits import check_columns
from ..cells import BLANKS, TIME_UNITS, slug, split_line
from ..text_file import TextFile
from .columns import POWER_ROLES, POWER_UNITS, TableLayout, column_named, unit_in
from .inputs import MAX_GPUS, LoadOptions, LogWarning
from .interleaving import cycle_length, with_gpu_column

_DELIMITERS = (";", "\t", ",", "|", BLANKS)
_DMON = re.compile(r"\s*#[\s,]*(?=(Date[\s,]+)?(Time[\s,]+)?gpu[\s,]+[a-z])", re.IGNORECASE)
_CELL_PATTERNS = {
    "time": r"[\d.]+ ?[mun]?s",
    "date": r"\d{4}[-/]\d\d[-/]\d\d",
    "uuid": r"GPU-[0-9a-f-]{8,}",
    "pci_bus_id": r"[0-9A-F]{4,8}:[0-9A-F]{2}:[0-9A-F]{2}\.\d",
    "name": r"(Simulated|NVIDIA|Tesla|GeForce|Quadro|TITAN|GRID|[AH]\d{2,3})\b.*",
    "driver_version": r"\d{3}\.\d{2,3}\.\d{2}",
    "clocks_event_reasons_active": r"0x[0-9A-F]{16}",
}
"""The columns that can be recognised from their cells, in a table with no header."""
_NUMBER = r"[-+]?[\d.,]*\d(e[-+]?\d+)? ?m?W?"
_COLUMN_NUMBER = re.compile(r"(?:^|_|(?<=[a-z]))(1[0-5]|[0-9])(?=_|$)")
_PREFIXES = ("", "k", "m", "u")
_LEAST_POWER_W = 1.0
_MOST_HINTS = 4
_FINE_CLOCK = r"(.*:)?\d+[.,]\d+\D*(\d\d:?\d\d)?|\d{13,}"
_TIME_WORDS = r"time|stamp|unix|epoch|date|^ts$|^column"
_POWER_WORDS = r"pow|pwr|watt|draw|(gpu|cuda)_?\d|(^|_)[muk]?w$"
_NOT_POWER = r"(^|_)(pct|[km]?(j|hz|wh)|[mg]i?b|v|limit|cap|max|(temp|util|mem|clock|cpu)\w*)(_|$)"


def find_layout(text: TextFile, options: LoadOptions) -> tuple[TableLayout, int]:
    """Return a table's layout, and the index of the line at which its rows begin."""
    header, first = (None, 0) if options.all_columns else _best_header(text.head)
    if header is None or not (table := header.with_sample(text.head[first:])).rows:
        table, first = _commonest_shape(text, options.all_columns)
        if not options.all_columns:
            table = _unknown_header(table, text.head[:first], header) or (
                table if options.columns else _named_from_cells(table, header, text, options)
            )
    return resolve_columns(table, text.name, options), first


def parse_header(line: str) -> TableLayout | None:
    """Return a layout if the line is a header with a name that we know."""
    if not re.match(r"[\W_]*[a-zA-Zµ]", line[:200]):
        return None
    dmon = _DMON.match(line[:200])
    body = line[dmon.end() :] if dmon else line.lstrip("#")
    # A header of one column has no delimiter, and its rows may have decimal commas.
    marks = [mark for mark in _DELIMITERS if mark in body or mark == ";"]
    best = max((TableLayout(_names(body, mark), mark, line) for mark in marks), key=_header_score)
    # A title may mention power and time too, but a header is mostly names that we know.
    is_title = best.delimiter == BLANKS and 2 * len(best.known) <= len(best.names) and not dmon
    has_numbers = any(re.fullmatch(r"[\d.:/ -]*\d", name[:100]) for name in best.names[1:])
    return best if best.known and not is_title and not has_numbers else None


def _names(line: str, delimiter: str) -> tuple[str, ...]:
    """Return a header's names. Between blanks, a unit such as "(W)" stays with its name."""
    return _cells(re.sub(r"\b +(?=[\[(])", "", line) if delimiter == BLANKS else line, delimiter)


def _cells(line: str, delimiter: str) -> tuple[str, ...]:
    """Return a line's cells, without any empty cells at its end."""
    cells = split_line(line, delimiter)
    while cells and not cells[-1]:
        cells.pop()
    return tuple(cells)


def _header_score(layout: TableLayout) -> tuple[bool, int, bool]:
    roles = {(column.role, column.gpu) for column in layout.known.values()}
    delimited = len(layout.names) > 1 and layout.delimiter != BLANKS
    return bool(layout.power_places), len(roles), delimited


def _best_header(lines: list[str]) -> tuple[TableLayout | None, int]:
    """Return the best header above the rows, among any titles, and the index of the first row."""
    header, at, after_table = None, 0, False
    for index, line in enumerate(lines):
        # A preamble may hold a short table of its own, with no times.
        settled = header and header.power_places and ("time" in header.columns or index > at + 5)
        if settled and re.match(r"[\s\"']*[\d\[]", line):
            break
        layout = parse_header(line)
        if layout and (not header or _header_score(layout) > _header_score(header)):
            header, at, after_table = layout, index, bool(header and header.power_places)
    if header is None:
        return None, 0
    check_columns(len(header.names))
    # The next line may hold the units.
    units = split_line("".join(lines[at + 1 : at + 2]), header.delimiter)
    if len(units) == len(header.names) and not re.search(r"\d|#", "".join(units)):
        with_units = replace(header, names=tuple(map("{} {}".format, header.names, units)))
        if with_units.power_places or any("%" in units[place] for place in header.power_places):
            return with_units, at + 2
    # A log may begin with no header, and get its first header when the logger restarts.
    for index, line in enumerate([] if after_table else lines[:at]):
        cells = header.with_sample([line]).cells
        if sum(cell[:1].isdigit() for column in cells for cell in column) > 1:
            return header, index
    return header, at + 1


def _commonest_shape(text: TextFile, columns: list[str]) -> tuple[TableLayout, int]:
    """Return a layout with the delimiter and width of most lines, and the first row's index."""
    lines = [line for line in text.head if re.search(r"\d|\[", line) and line[0] != "#"]
    marks = [mark for mark in _DELIMITERS if sum(mark in line for line in lines) > len(lines) / 2]
    lone_numbers = sum(bool(re.fullmatch(r"[\d.]+( m?W)?", line.strip())) for line in lines)
    delimiter = marks[0] if marks and lone_numbers <= len(lines) / 2 else "\t"
    widths = Counter(len(_cells(line, delimiter)) for line in lines)
    check_columns(width := max(widths, key=widths.__getitem__, default=0))
    names = columns or [f"column{place + 1}" for place in range(width)]
    if len(names) == 1 and marks == [","] and width == 2:
        delimiter = "\t"  # the commas are decimal commas
    table = TableLayout(tuple(names), delimiter).with_sample(text.head)
    if table.rows > len(lines) / 10:
        return table, next(n for n, line in enumerate(text.head) if table.with_sample([line]).rows)
    if columns and lines:
        cause = f"has {width} columns, and --columns names {len(names)}."
    elif len(lines) <= 2 and any(map(parse_header, text.head[:5])):
        cause = "has a header and no readings."
    else:
        cause = (
            "is neither a table of numbers nor nvidia-smi's output: it begins "
            f"{text.start.lstrip()[:60]!r}. `gpuenergy analyze --help` lists the formats."
        )
    raise GpuEnergyError(f"{text.name} {cause}")


def _unknown_header(
    table: TableLayout, lines_above: list[str], misfit: TableLayout | None
) -> TableLayout | None:
    """Return the table with the line above its rows as header, if that line looks like a header.

    `misfit` is any header that we know but that does not fit the rows.
    """
    line = next((line for line in lines_above[::-1] if re.search(r"\w", line)), "")
    names = _names(line.lstrip("#"), table.delimiter)
    if len(names) == 1:
        is_title = line.startswith(("#", "`")) or slug(line).count("_") > 2
    else:  # a header's names are written alike, and the words of "Training run" are not
        is_title = not misfit and bool(re.fullmatch(r"\W*[A-Z][a-z]+ [a-z]{3,}\W*", line))
    fits = len(names) == len(table.names) and not is_title
    return replace(table, names=names, header=line) if fits else None


def _named_from_cells(
    table: TableLayout, misfit: TableLayout | None, text: TextFile, options: LoadOptions
) -> TableLayout:
    """Name the columns of a table with no header, or refuse it if the power is not obvious."""
    for place, cells in enumerate(table.cells):
        names = [name for name, pattern in _CELL_PATTERNS.items() if table.mostly(place, pattern)]
        if table.is_clock(place):
            names.append("time")
        if table.mostly(place, r"\d|1[0-5]") and cycle_length(cells, rising=True):
            names.append("index")
        if names and names[0] not in table.names:
            table = table.renamed({place: names[0]})
    width, unknown = len(table.names), table.unknown_places
    # nvidia-smi gives decimals only to watts. A limit is in watts too, but whole and constant.
    watts = [place for place in unknown if table.mostly(place, r"[\d.,]+ ?m?W")] or [
        place
        for place in unknown
        if any(re.fullmatch(r"\d+[.,]\d+", c) for c in table.cells[place])
    ]
    whole = [place for place in watts if table.mostly(place, r"\d+([.,]0*)?\D*")]
    not_limits = [p for p in watts if p not in whole or len(set(table.cells[p])) > 1]
    watts = not_limits or watts
    if misfit and (misfit.power_places or (len(misfit.names) > 1 and misfit.delimiter != BLANKS)):
        cause = f"has a header of {len(misfit.names)} columns, and rows of {width}."
    elif width == 1:
        return table.renamed({0: "power"})
    elif width == 2 and 1 in unknown and table.rises(0, strictly=True):
        return table.renamed({0: "time", 1: "power"})
    elif len(watts) == 1:
        if len(unknown) > 1 or not not_limits:
            text.notices.append(LogWarning.COLUMN_GUESSED(column=watts[0] + 1))
        return table.renamed({watts[0]: "power"})
    elif watts:
        cause = f"has no header, and several of its {width} columns could be the power."
    else:
        cause = f"has no header, and none of its {width} columns is plainly the power."
    raise _no_power_error(f"{text.name} {cause}", table, watts or unknown, options)


def resolve_columns(table: TableLayout, name: str, options: LoadOptions) -> TableLayout:
    """Correct a table's names from its sample of rows. Raise if the table stays ambiguous."""
    given = table.names
    table = _as_user_named(table, name, options)
    if not (options.columns and table.power_places):
        table = _with_gpu_numbers(_without_own_average(_with_watts_in_cells(table)))
    table = _with_time_column(_named_from_units(table), options)
    if not table.power_places:
        cause = f"{name} has no power column: its header is {(table.header or '')[:200]!r}."
        cause = "--columns names no power column, such as power_w." if options.columns else cause
        raise _no_power_error(cause, table, table.unknown_places, options)
    table = with_gpu_column(_one_power_for_each_gpu(table, given, name, options), name, options)
    place, slugs = table.power_places[0], {p: slug(table.names[p]) for p in table.power_places}
    scale, example = table.known[place].scale, table.cells[place][0] if table.rows else ""
    power_w = table.numbers(place) if table.rows else np.empty(0)
    # A unit that the user gave is believed, since the log may be a whole node's.
    power_w = power_w[(power_w > 0) & (not (options.columns and scale))]
    in_unit = {u: {p: f"{_without_unit(one)}_{u}w" for p, one in slugs.items()} for u in _PREFIXES}
    if scale == 1e-3 and not options.columns and table.mostly(place, r"[1-9]\d\d?\.\d{3}"):
        cause = f"The point in {example} mW in {name} may mark thousands."
        ways = {"it does": in_unit[""], "not": slugs}
    elif len(power_w) and np.median(power_w) > PLAUSIBLE_POWER_W:
        cause = f"The power in {name}, such as {example}, is too much for watts: no GPU draws it."
        ways = {"it is mW": in_unit["m"], "it is uW": in_unit["u"]}
        if np.median(power_w) < MOST_NODE_POWER_W:
            ways["it is the sum of several GPUs, in W"] = in_unit[""]
    elif len(power_w) and power_w.max() < _LEAST_POWER_W:
        cause = f"The power in {name}, such as {example}, is under 1 W, too little for a GPU."
        ways = {f"it is {u}W": in_unit[u] for u in ("", "m" if scale and scale < 1 else "k")}
    elif _likely_time(table, options):
        cause = f"No column of {name} is known to be the time."
        ways = {"the rest is named rightly": {}}
    else:
        return table
    raise _refusal(cause, table, ways, options)


def _without_unit(name: str) -> str:
    """Return the name of a power column without its unit."""
    words = [word for word in name.split("_") if word not in map(str.lower, POWER_UNITS)]
    return "_".join(words) or "power"


def _as_user_named(table: TableLayout, name: str, options: LoadOptions) -> TableLayout:
    """Apply a --columns of the form 2=power_w."""
    pairs = (one.split("=") for one in (options.columns or "").split(",") if "=" in one)
    names = {int(number) - 1: title for number, title in pairs}
    if max(names, default=0) >= len(table.names):
        raise GpuEnergyError(f"{name} has no column {max(names) + 1}, which --columns names.")
    return table.renamed(names)


def _with_watts_in_cells(table: TableLayout) -> TableLayout:
    """If no name says power, let cells such as "250 W" complete a name such as "GPU 0"."""
    places = [] if table.power_places else table.unknown_places
    names = {p: f"{table.names[p]} W" for p in places if table.mostly(p, r"[\d.,]+ ?[mk]?W")}
    return table.renamed({p: name for p, name in names.items() if column_named(p, name)})


def _without_own_average(table: TableLayout) -> TableLayout:
    """Skip a bare "average" beside the power. It is the user's own, and not the sensor's."""
    powered = {one.gpu for one in table.known.values() if one.role == "power"}
    means = [p for p, one in table.known.items() if one.role == "average" and one.gpu in powered]
    return table.renamed({p: "skip" for p in means if "power" not in slug(table.names[p])})


def _with_gpu_numbers(table: TableLayout) -> TableLayout:
    """Take the numbers in names such as pwr_0, pwr_1 and temp_0 as those of GPUs."""
    names, power_stems = {}, set()
    for place in table.unknown_places:
        if number := _COLUMN_NUMBER.search(title := slug(table.names[place])):
            stem = _COLUMN_NUMBER.sub("", title, 1).strip("_")
            if (column := column_named(place, stem)) and column.role != "time" and not column.gpu:
                names[place] = f"gpu{number[1]}_{stem}"
                power_stems |= {stem} if column.role in POWER_ROLES else set()
    return table.renamed(names) if len(power_stems) == 1 else table


def _named_from_units(table: TableLayout) -> TableLayout:
    """In a table of two columns, let a unit stand for a name, as in "Zeit [s];Leistung [W]"."""
    for place in table.unknown_places if len(table.names) == 2 else ():
        unit = slug(re.sub(r".*[\[(]", "", title := table.names[place][:100]))
        if re.search(_NOT_POWER + "|step|wall_p|total|system|node|rack", slug(title)):
            continue
        if unit in map(str.lower, POWER_UNITS) and not table.power_places:
            table = table.renamed({place: f"power_{unit}"})
        elif unit in TIME_UNITS and "time" not in table.columns and table.rises(place):
            table = table.renamed({place: f"time_{unit}"})
    return table


def _with_time_column(table: TableLayout, options: LoadOptions) -> TableLayout:
    """Choose the column that behaves like a clock, since "time" may be a step's duration."""
    known = [place for place, column in table.known.items() if column.role == "time"]
    hinted = (p for p, name in enumerate(table.names) if re.search(_TIME_WORDS, slug(name)))
    clocks = [place for place in [*known, *hinted] if table.is_clock(place)]
    if not known:
        return table.renamed(dict.fromkeys(clocks[:1], "timestamp"))
    if options.sets_times or known[0] in clocks or len({*known, *clocks}) == 1:
        return table
    # Plain numbers may be in any unit, so a clock that shows parts of a second is better.
    fine = [p for p in clocks if not table.known[known[0]].scale and table.mostly(p, _FINE_CLOCK)]
    best = next((p for p in [*fine, *known, *clocks] if p in clocks or table.rises(p)), known[0])
    others = {place: "skip" for place in known if place != best}
    return table.renamed(others | ({} if best in known else {best: "timestamp"}))


def _one_power_for_each_gpu(
    table: TableLayout, given: tuple[str, ...], name: str, options: LoadOptions
) -> TableLayout:
    """Refuse power columns that would hide each other, unless one is the total of the others."""
    places = table.power_places
    kinds = {(table.known[place].role, table.known[place].gpu) for place in places}
    unnumbered = [place for place in places if not table.known[place].gpu]
    if len(kinds) == len(places) and len(unnumbered) in (0, len(places)):
        return table
    if options.columns and len(kinds) == 1:
        return table.renamed({p: f"gpu{n}_{slug(table.names[p])}" for n, p in enumerate(places)})
    # power_w beside only power_w_1 is another GPU's, even if both draw the same.
    if len(unnumbered) == 1 and len(kinds) == len(places) and list(table.gpus) != ["1"]:
        sum_w = sum(table.numbers(place) for place in places if place not in unnumbered)
        if np.allclose(table.numbers(unnumbered[0]), sum_w, rtol=0.02, equal_nan=True):
            return table.renamed({unnumbered[0]: "skip"})
    listed = ", ".join(repr(given[place][:60]) for place in places[:4])
    raise _no_power_error(f"{name} has several power columns: {listed}.", table, places, options)


def _no_power_error(
    cause: str, table: TableLayout, places: list[int], options: LoadOptions
) -> GpuEnergyError:
    """Return an error with a --columns for each way in which `places` could hold the power."""
    times = _likely_time(table, options)
    names = {p: slug(table.names[p]) for p in places if table.mostly(p, _NUMBER) and p not in times}
    names = {place: name for place, name in names.items() if not re.search(_NOT_POWER, name)}
    likely = [place for place, name in names.items() if re.search(_POWER_WORDS, name)]
    likely = likely or (list(names) if len(names) <= 2 or not table.header else [])
    if not likely:
        cause += " nvidia-smi logs watts as power.draw in --query-gpu, and with `dmon -s p`."
        if names:
            cause += f" If a column is watts all the same, call it power_w in {table.flag({})}"
        return GpuEnergyError(cause)
    alike = likely
    if len(likely) > _MOST_HINTS:  # a name that says GPU and little else is the likeliest
        shapes = {place: re.sub(r"\d", "", names[place]) for place in likely}
        likely = sorted(likely, key=lambda p: _unlikeliness(shapes[p]))
        alike = [place for place in likely if shapes[place] == shapes[likely[0]]]
    prefixes = {place: unit_in(names[place], POWER_UNITS)[:-1] for place in likely}
    each = {place: f"gpu{n}_power_{prefixes[place]}w" for n, place in enumerate(alike)}
    listed, ways = ", ".join(str(place + 1) for place in alike), {}
    if 1 < len(each) <= MAX_GPUS:
        ways[f"each of columns {listed} is one GPU's power"] = each
    for place in likely[:_MOST_HINTS]:
        title = f", {table.names[place][:60]!r}," if len(likely) > _MOST_HINTS else ""
        names = dict.fromkeys(table.power_places, "skip") | {place: f"power_{prefixes[place]}w"}
        ways[f"column {place + 1}{title} alone is the power, in {prefixes[place]}W"] = names
    return _refusal(cause, table, ways, options)


def _unlikeliness(name: str) -> tuple[bool, bool, int]:
    says_power = re.search(r"pow|pwr|watt|_[muk]?w$", name)
    return not says_power, not re.search("gpu|cuda|nvidia", name), len(name)


def _refusal(
    cause: str, table: TableLayout, ways: dict[str, dict[int, str]], options: LoadOptions
) -> GpuEnergyError:
    """Return an error with the flags for each way to read a table, including its times.

    `ways` maps a condition, in words, to the new names that some columns need if it holds.
    """
    times = {p: f"time_{unit_in(table.names[p], TIME_UNITS)}" for p in _likely_time(table, options)}
    timed = times or "time" in table.columns or options.sets_times
    rest = "" if timed else " --interval SECONDS"
    lines = [f"If {way}, give {table.flag(times | names)}{rest}" for way, names in ways.items()]
    hint = "If column {} is not in seconds, call it time_ms, time_us or time_ns."
    lines += [hint.format(place + 1) for place, name in times.items() if name == "time_s"]
    return GpuEnergyError("\n".join([cause, *lines]))


def _likely_time(table: TableLayout, options: LoadOptions) -> list[int]:
    """Return the place of at most one column that could be the time, if the table needs one."""
    if "time" in table.columns or options.sets_times:
        return []
    places = sorted(table.unknown_places, key=lambda p: "time" not in slug(table.names[p]))
    return [place for place in places[:4] if table.is_clock(place) or table.rises(place)][:1]
