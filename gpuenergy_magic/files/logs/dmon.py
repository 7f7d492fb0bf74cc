"""The output of `nvidia-smi dmon`."""

import re

from ...errors import GpuEnergyError
from .cells import BLANKS, split_line
from .column_roles import Layout, named_layout
from .load_options import LoadOptions
from .log_rows import LogRows
from .log_text import Text
from .tabular import read_table

_HEADER = re.compile(r"\s*#[\s,]*(Date[\s,]+)?(Time[\s,]+)?gpu[\s,]+[a-z]", re.IGNORECASE)


def _header_in(line: str) -> Layout | None:
    if not _HEADER.match(line):
        return None
    delimiter = "," if "," in line else BLANKS
    return named_layout(split_line(line.lstrip("#, \t"), delimiter), delimiter, line)


def read(text: Text, options: LoadOptions) -> LogRows | None:
    layouts = ((number, _header_in(line)) for number, line in enumerate(text.head))
    number, layout = next(((n, one) for n, one in layouts if one), (0, None))
    if layout is None or options.columns:
        return None
    if not layout.has_power:
        raise GpuEnergyError(
            f"{text.name} has no power column (pwr). `nvidia-smi dmon -s pu -o DT` logs it."
        )
    # The header comes again every screenful, so the tail of a log has rows above its first.
    rows_above = (n for n in range(number) if re.fullmatch(r"[\d\s,:-]*\d[\s-]*", text.head[n]))
    return read_table(text, layout, next(rows_above, number + 1), options, _header_in)
