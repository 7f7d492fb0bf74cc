"""Reading the first line of a magic.

A line mixes two languages. The value of a flag is quoted as in a shell. Everything else is Python,
and is kept exactly as typed: a statement, results to compare, a model, or the values of a sweep.
"""

import ast
import inspect
import io
import keyword
import os
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.text import DollarFormatter

from ..errors import GpuEnergyError
from ..system import arguments
from ..system.arguments import Option, parse_percentage, parse_positive, parse_rise
from ..system.platforms import is_disabled

Variables = dict[str, Any]
Given = dict[Option, list[str]]
"""The options on a line, each with its values as they were typed."""

_FLAG = re.compile(r"(--[\w-]*|-\w?)(=?)(.*)", re.DOTALL)
_NO_VALUE = re.compile(r"$|--|-[a-z]|#\s|;")
"""The end of the line, another flag, a comment, or a sweep's setup code."""
_COUNT = re.compile(r"""["']?[-+.0-9${]""")
"""The start of a number or of a variable. Any other value of `--per` is a unit alone."""
_PRICE = re.compile(r"(?<!\$)\$(?=[0-9])")
_PLACEHOLDER = re.compile(r"\$[^\W\d]\w*|\{.*?\}")
_ASSIGNMENT = re.compile(r"([^\W\d]\w*)\s*=\s*")
_ARGUMENT_END = re.compile(r"[\s,]|$")
_VALUES_END = re.compile(r"(?<=[^,\s])\s+(?![\s,])|\s*;|\s*$")
"""A sweep's values may end at a space with no comma beside it, a semicolon, or the line's end."""


@contextmanager
def usage_errors() -> Iterator[None]:
    """Turn our errors into `UsageError`, which IPython shows as one line, failing the cell."""
    try:
        yield
    except GpuEnergyError as error:
        raise UsageError(str(error)) from None


@dataclass
class Flags:
    """The flags of all the magics. Those that a magic does not take keep their defaults."""

    variable: str | None = None
    quiet: bool = False
    save: Path | None = None
    gpus: str | None = None
    sync: bool = True
    label: str = ""
    number: int | None = None
    runs: int | None = None
    budget_s: float | None = None
    precision: float | None = None
    power_limit_w: float | None = None
    per: tuple[float, str] | str | None = None
    metrics: str | None = None
    max_slowdown: float | None = None
    host_w: float | None = None
    raw: bool = False
    model: str | None = None
    stop: bool = False
    repeats: bool = False
    """Whether one of `REPEATS` was given."""

    def keywords_of(self, function: Callable[..., object]) -> dict[str, Any]:
        """Return the flags that the function which does the work takes, under the same names."""
        names = inspect.signature(function).parameters
        return {name: value for name, value in vars(self).items() if name in names}


class MagicParser:
    """The options of one magic. Whatever is wrong with a line raises `UsageError`."""

    def __init__(self, magic: str, *options: Option) -> None:
        self.magic = magic
        self.options = {option.flag: option for option in options}

    def format_help(self) -> str:
        return "\n".join(f"  {one.usage:<21} {one.help}" for one in self.options.values())

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{self.magic}: {message.rstrip('.')}. `{self.magic}?` lists the flags.")

    def split(self, line: str) -> tuple[Given, str]:
        """Return the options at the start of a line, and the rest as it was typed."""
        given: Given = {}
        line = line.lstrip()
        while found := _FLAG.match(line):
            flag, equals, rest = found.groups()
            if flag == "--":
                return given, rest.lstrip()
            option = self.options.get(flag)
            if option is None or (equals and not option.metavar):
                known = ", ".join(self.options)
                raise UsageError(f"{self.magic} takes only the flags {known}, not {flag}{equals}.")
            if option.metavar:
                given[option], line = self._take_values(option, rest, attached=bool(equals))
            else:  # another flag may be joined to a switch, as in -qv NAME
                given[option], line = [], f"-{rest}" if rest[:1].isalpha() else rest.lstrip()
        return given, line

    def parse(self, given: Given, variables: Variables) -> Flags:
        """Return the values of the options that `split` found, with variables filled in."""
        flags = Flags()
        for option, words in given.items():
            texts = words if option is _MODEL else [_fill_in(word, variables) for word in words]
            try:
                value = (option.parse or str)(*texts) if texts else option is not _NO_SYNC
            except (GpuEnergyError, ValueError) as error:
                self.error(f"argument {option.flag}: {error}")
            setattr(flags, option.name, value)
        flags.quiet |= is_disabled() and self in (MEASURE, SWEEP, PROFILE, SESSION)
        flags.repeats = any(option in given for option in REPEATS)
        for option in (_RAW, arguments.METRICS):
            if flags.repeats and option in given:
                self.error(f"{option.flag} is for a single measurement, and cannot go with repeats")
        if flags.save is not None:
            from ..formats import saving

            single = self is MEASURE and not flags.repeats
            suffixes = saving.MEASUREMENT_SUFFIXES if single else saving.SUFFIXES
            with usage_errors():
                saving.check_target(flags.save, suffixes)
        return flags

    def read(self, line: str, variables: Variables) -> tuple[Flags, list[str]]:
        """Return a line's flags, wherever they stand, and the source of its other arguments."""
        given, line = self.split(line)
        sources = []
        while line and not line.startswith("#"):
            source, line = _take_argument(line)
            sources.append(source)
            later, line = self.split(line)
            given |= later
        return self.parse(given, variables), sources

    def read_flags(self, line: str, variables: Variables) -> Flags:
        """Return the flags of a line that may hold nothing else, apart from a comment."""
        given, rest = self.split(line)
        flags = self.parse(given, variables)
        if rest and not rest.startswith("#"):
            advice = ". The code goes on the lines below %%gpuenergy" if self is MEASURE else ""
            if isinstance(flags.per, str):
                advice = f", and --per took {flags.per!r} as a unit, since it is not a count"
            self.error(f"{rest!r} is not a flag{advice}")
        return flags

    def _take_values(self, option: Option, line: str, *, attached: bool) -> tuple[list[str], str]:
        """Return an option's values from the start of a line, and the rest of the line."""
        if not attached and _NO_VALUE.match(line := line.lstrip()):
            self.error(f"argument {option.flag}: expected one argument")
        value, rest = _take_argument(line) if option is _MODEL else self._take_word(line)
        if option is _WORK and _COUNT.match(line) and not _NO_VALUE.match(rest):
            unit, rest = self._take_word(rest)
            return [value, unit], rest
        return [value], rest

    def _take_word(self, line: str) -> tuple[str, str]:
        """Return the first word as a shell would read it, and the rest of the line."""
        if line[:1].isspace():  # an empty value, as in `--label= -q`
            return "", line.lstrip()
        lexer = shlex.shlex(stream := io.StringIO(line), posix=True)
        lexer.whitespace_split, lexer.commenters = True, ""
        try:
            word, rest = lexer.get_token() or "", stream.read().lstrip()
        except ValueError:
            self.error("a quotation is not closed")
        if self is SWEEP and line.removesuffix(rest).rstrip().endswith(";"):  # setup code follows
            return word.removesuffix(";"), f";{rest}"
        return word, rest


def _fill_in(word: str, variables: Variables) -> str:
    """Fill in `$name` and `{expression}`. As in any magic, what cannot be filled in stays."""
    try:
        # Without the second $, IPython would evaluate the 5 of "$5".
        return DollarFormatter().vformat(_PRICE.sub("$$", word), [], variables)
    except Exception:
        return word


def _take_expression(line: str, possible_end: re.Pattern[str]) -> tuple[str, str]:
    """Return the shortest Python expression at the start of a line, and the rest of the line."""
    for end in possible_end.finditer(line):
        with suppress(SyntaxError):
            ast.parse(line[: end.start()], mode="eval")
            return line[: end.start()], line[end.start() :].lstrip()
    raise UsageError(f"{line!r} is not a Python expression.")


def _take_argument(line: str) -> tuple[str, str]:
    """Return the first argument, such as `runs['a b']`, and the rest of the line.

    No argument is ever a string, so quotes around a whole argument are dropped, as in a shell.
    """
    source, rest = _take_expression(line, _ARGUMENT_END)
    node = ast.parse(source, mode="eval").body
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        source = node.value
    return source, rest.lstrip(", \t")


def evaluate(source: str, shell: InteractiveShell) -> Any:
    """Return the value of an argument."""
    try:
        return eval(source, shell.user_global_ns, shell.user_ns)
    except Exception as error:
        raise UsageError(f"Cannot evaluate {source}: {type(error).__name__}: {error}") from None


def _absolute_path(text: str) -> Path:
    """Make a path absolute, since the cell may change directory."""
    return Path(os.path.abspath(os.path.expanduser(text)))


def _variable_name(text: str) -> str:
    if not text.isidentifier() or keyword.iskeyword(text):
        raise GpuEnergyError(f"{text!r} is not a name for a variable")
    return text


def _work(first: str, unit: str | None = None) -> tuple[float, str] | str:
    """Return the value of `--per`: a count with its unit, or a unit alone."""
    if unit is None and _COUNT.match(first):
        raise GpuEnergyError("the unit is missing, as in 4096 tokens")
    return first if unit is None else (parse_positive(first), unit)


_OUTPUT = (
    Option("-v NAME", "Store the result as NAME.", _variable_name, "variable"),
    Option("-q", "Show no plot and no summary.", key="quiet"),
    Option("--save FILE", "Write .json, .csv, .html, .svg, .md or .tex.", _absolute_path),
)
_RUNS = (
    Option("-n N", "Execute the body N times in each run.", int, "number"),
    Option("-r R", "Make R runs.", int, "runs"),
    Option("--budget SECONDS", "Stop after this long.", parse_positive),
)
REPEATS = (*_RUNS, Option("--precision P%", "Repeat until within P%, as in 1%.", parse_percentage))
"""The options that make `%%gpuenergy` repeat its cell."""
_GPUS = Option("--gpus LIST", "CUDA ordinals, UUIDs or all (default: those in use).")
_NO_SYNC = Option("--no-sync", "Do not wait for queued GPU work.", key="sync")
_RAW = Option("--raw", "Also plot the sensor's uncorrected readings.")
_MODEL = Option("--model MODEL", "The nn.Module to report on.")
_WORK = Option(
    "--per [COUNT] UNIT", "The work done, as in 4096 tokens, or only the unit to use.", _work
)
_MEASURING = (*_OUTPUT, _GPUS, _NO_SYNC, arguments.LABEL, *REPEATS, _WORK, arguments.POWER_LIMIT)

MEASURE = MagicParser("%gpuenergy", *_MEASURING, _RAW, arguments.METRICS)
SWEEP = MagicParser(
    "%%gpuenergy_sweep",
    *_MEASURING,
    Option("--max-slowdown P%", "Choose within P% of the fastest time.", parse_rise),
    Option("--host-w WATTS", "Choose with the host's power counted.", parse_positive, "host_w"),
)
PROFILE = MagicParser("%%gpuenergy_profile", *_OUTPUT, _GPUS, arguments.LABEL, *_RUNS, _MODEL)
MONITOR = MagicParser("%gpuenergy_monitor", _GPUS, Option("--stop", "End it."))
SESSION = MagicParser("%gpuenergy_session", *_OUTPUT, _GPUS, _NO_SYNC)
COMPARE = MagicParser("%gpuenergy_compare", *_OUTPUT, arguments.PER_UNIT)
LAST = MagicParser("%gpuenergy_last", *_OUTPUT)


class SweepLine(NamedTuple):
    flags: Flags
    values: dict[str, Any]
    """The values of each swept variable."""
    setup: str
    per: Callable[..., Any] | None
    """Reads `--per` anew for each point, if its count or unit uses variables."""


def read_sweep(line: str, shell: InteractiveShell) -> SweepLine:
    """Read a line such as `-v s batch=[8, 32] --per $batch images; setup()`."""
    given, sources, setup = _split_sweep(line)
    work = given.get(_WORK, [])
    if work_varies := len(work) == 2 and _names_in(work):
        del given[_WORK]
    if swept := sources.keys() & {name for words in given.values() for name in _names_in(words)}:
        raise UsageError(
            f"{min(swept)} changes from point to point, and of the flags only --per can follow it."
        )
    flags = SWEEP.parse(given, shell.user_ns)
    if flags.power_limit_w and "power_limits_w" in sources:
        raise UsageError("--power-limit cannot go with a sweep over power_limits_w.")

    def per(**_values: object) -> object:
        return SWEEP.parse({_WORK: work}, shell.user_ns).per

    values = {name: evaluate(source, shell) for name, source in sources.items()}
    return SweepLine(flags, values, setup, per if work_varies else None)


def _names_in(words: list[str]) -> list[str]:
    """Return the names that stand in `$name` or `{expression}`."""
    return re.findall(r"\w+", " ".join(_PLACEHOLDER.findall(" ".join(words))))


def _split_sweep(line: str) -> tuple[Given, dict[str, str], str]:
    """Return the options, the source of each variable's values, and the setup code."""
    given, rest = SWEEP.split(line)
    sources = {}
    while assignment := _ASSIGNMENT.match(rest):
        if (name := assignment[1]) in sources:
            raise UsageError(f"The values of {name} are given twice.")
        sources[name], rest = _take_expression(rest[assignment.end() :], _VALUES_END)
        later, rest = SWEEP.split(rest)
        given |= later
    if not sources or (rest and rest[0] not in ";#"):
        raise UsageError(
            "%%gpuenergy_sweep takes flags, values such as batch=[8, 32], and then any setup code "
            "after a semicolon." + (f" It cannot use {rest!r}." if rest else "")
        )
    return given, sources, rest.removeprefix(";").strip()
