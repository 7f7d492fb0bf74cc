"""The flags of `%%gpuenergy`: their help, and reading them from the magic's line."""

import argparse
import keyword
import math
import os
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.utils.text import DollarFormatter


@dataclass(frozen=True, kw_only=True)
class Flags:
    variable: str | None
    quiet: bool
    gpus: str | None
    label: str
    raw: bool
    sync: bool
    save: Path | None
    power_limit_w: float | None
    per: tuple[float, str] | None
    number: int | None
    runs: int | None
    precision: float | None
    budget_s: float | None

    @property
    def repeats(self) -> bool:
        return any(getattr(self, name) is not None for name in _REPEATING)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"%gpuenergy: {message}. `%gpuenergy?` lists the flags.")


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _percentage(text: str) -> float:
    # A bare 0.5 could mean a half, or half of one per cent.
    if not text.endswith("%") or _positive(text[:-1]) >= 100:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage under 100, such as 1%")
    return float(text[:-1]) / 100


def _file(text: str) -> Path:
    """Make a path absolute, since the cell may change directory."""
    return Path(os.path.abspath(os.path.expanduser(text)))


def _name(text: str) -> str:
    if not text.isidentifier() or keyword.iskeyword(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name for a variable")
    return text


_REPEATING = ("number", "runs", "precision", "budget_s")
_PARSER = _Parser(
    prog="%gpuenergy",
    usage=argparse.SUPPRESS,
    add_help=False,
    allow_abbrev=False,
    formatter_class=lambda prog: argparse.HelpFormatter(prog, width=88),
)
_add = _PARSER.add_argument
_ACTIONS = (
    _add("-v", dest="variable", metavar="NAME", type=_name, help="store the result in a variable"),
    _add("-q", dest="quiet", action="store_true", help="show no plot and no summary"),
    _add("--gpus", metavar="LIST", help="CUDA ordinals, UUIDs or all (default: those in use)"),
    _add("--label", metavar="TEXT", default="", help="a name for the measurement"),
    _add("--raw", action="store_true", help="also plot the sensor's uncorrected readings"),
    _add("--no-sync", dest="sync", action="store_false", help="do not wait for queued GPU work"),
    _add("--save", metavar="FILE", type=_file, help="write a .json, .csv, .html or .svg file"),
    _add(
        "--power-limit",
        dest="power_limit_w",
        metavar="WATTS",
        type=_positive,
        help="hold the GPUs to this limit meanwhile (needs root)",
    ),
    _add("--per", nargs=2, metavar=("COUNT", "UNIT"), help="the work done, as in 4096 tokens"),
    _add("-n", dest="number", metavar="N", type=int, help="execute the body N times in each run"),
    _add("-r", dest="runs", metavar="R", type=int, help="make R runs"),
    _add("--precision", metavar="P%", type=_percentage, help="repeat until within P%%, as in 1%%"),
    _add(
        "--budget",
        dest="budget_s",
        metavar="SECONDS",
        type=_positive,
        help="stop repeating after this long",
    ),
)
_PRICE = re.compile(r"(?<!\$)\$(?=[0-9])")
"""IPython would evaluate the 5 of $5."""
_VALUES = {a.option_strings[0]: 1 if a.nargs is None else int(a.nargs) for a in _ACTIONS}
_REPEATING_FLAGS = {a.option_strings[0] for a in _ACTIONS if a.dest in _REPEATING}


def help_text() -> str:
    return _PARSER.format_help()


def split(line: str) -> tuple[list[str], str]:
    """The leading flags as words, and what follows them exactly as it was typed."""
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    words: list[str] = []
    wanted = 0
    while rest := line[lexer.instream.tell() :].lstrip():  # type: ignore[attr-defined]
        if not wanted and not rest.startswith("-"):
            break
        try:
            word = lexer.get_token() or ""
        except ValueError:
            _PARSER.error("a quotation is not closed")
        if word == "--" and not wanted:
            return words, rest[2:].lstrip()
        words.append(word)
        wanted = wanted - 1 if wanted else _VALUES.get(word.replace("-q", "-", word != "-q"), 0)
    return words, rest


def asks_for_repeats(words: list[str]) -> bool:
    """Whether any flag asks for repeats. Values are not read, as `$variables` may be unset."""
    flags = (word.replace("-q", "-", 1).partition("=")[0] for word in words)
    return any(flag in _REPEATING_FLAGS or flag[:2] in _REPEATING_FLAGS for flag in flags)


def expander(namespace: dict[str, Any]) -> Callable[[str], str]:
    """Fills in `$name` and `{expression}`. As in any magic, what cannot be filled in stays."""

    def expand(word: str) -> str:
        try:
            return DollarFormatter().vformat(_PRICE.sub("$$", word), [], namespace)
        except Exception:
            return word

    return expand


def parse(words: list[str], expand: Callable[[str], str]) -> Flags:
    values = vars(_PARSER.parse_args([expand(word) for word in words]))
    if per := values["per"]:
        try:
            values["per"] = (_positive(per[0]), per[1])
        except argparse.ArgumentTypeError as error:
            _PARSER.error(f"--per takes a count and a unit, as in 4096 tokens, and {error}")
    flags = Flags(**values)
    if flags.raw and flags.repeats:
        _PARSER.error("--raw is for a single measurement, and cannot go with repeats")
    return flags


def parse_cell_line(line: str, expand: Callable[[str], str]) -> Flags:
    words, rest = split(line)
    flags = parse(words, expand)
    if rest and not rest.startswith("#"):
        _PARSER.error(f"{rest!r} is not a flag. The code goes on the lines below %%gpuenergy")
    return flags
