"""Reading the lines of the study magics. Their flags are those of `%%gpuenergy`."""

import ast
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from . import flags
from .flag_actions import check_target

_ASSIGNMENT = re.compile(r"([^\W\d]\w*)\s*=\s*")
_POSSIBLE_END = re.compile(r"(?<=[^,\s])\s+(?![\s,])|\s*;|\s*$")
_VARIABLE_PART = re.compile(r"\$[^\W\d]\w*|\{.*?\}")
_WORD = re.compile(r"[^\s,]+[\s,]*|[\s,]+")
_FIELDS = {"-v": "variable", "-q": "quiet", "--save": "save", "--gpus": "gpus", "--no-sync": "sync"}
_FIELDS |= {"--label": "label", "-n": "number", "-r": "runs", "--budget": "budget_s"}


def words(
    shell: InteractiveShell, magic: str, line: str, more: Sequence[str] = ()
) -> tuple[flags.Flags, list[str]]:
    """The flags, wherever they stand, and the other words. `more` adds to -v, -q and --save."""
    given, others = [], []
    while line:
        found, line = flags.split(line)
        given += found
        if line.startswith("#") or not (word := _WORD.match(line)):
            break
        others += word[0].replace(",", " ").split()
        line = line[word.end() :]
    chosen, usual = _parsed(shell, given), flags.parse([], str)
    allowed = ("-v", "-q", "--save", *more)
    unused = {field.name for field in fields(chosen)} - {_FIELDS[flag] for flag in allowed}
    if any(getattr(chosen, name) != getattr(usual, name) for name in unused):
        raise UsageError(f"{magic} takes only the flags {', '.join(allowed)}.")
    return chosen, others


class SweepLine(NamedTuple):
    flags: flags.Flags
    over: dict[str, Any]
    """Each variable's values."""
    setup: str
    per: Callable[..., tuple[float, str]] | None
    """Reads `--per` among the notebook's variables as they then are."""


def sweep_line(shell: InteractiveShell, line: str) -> SweepLine:
    given: list[str] = []
    sources = {}
    while True:
        found, rest = flags.split(line)
        if found and line.removesuffix(rest).rstrip().endswith(";"):  # as in `-v s; setup()`
            found[-1], rest = found[-1].removesuffix(";"), f";{rest}"
        given, line = given + found, rest
        if not (assignment := _ASSIGNMENT.match(line)):
            break
        name, line = assignment[1], line[assignment.end() :]
        if name in sources:
            raise UsageError(f"The values of {name} are given twice.")
        sources[name], line = _expression(name, line)
    if not sources or (line and line[0] not in ";#"):
        raise UsageError(
            "%%gpuenergy_sweep takes flags, values such as batch=[8, 32], and then any setup code "
            "after a semicolon." + (f" It cannot use {line!r}." if line else "")
        )
    per = None
    if "--per" in given[:-2] and _VARIABLE_PART.search(" ".join(given[given.index("--per") :][:3])):
        first = given.index("--per")
        per, given[first : first + 3] = partial(_work, shell, given[first : first + 3]), []
    used = {name for word in given for name in _names_in(word)}
    if swept := sorted(used & sources.keys()):
        raise UsageError(
            f"{swept[0]} changes from point to point, and of the flags only --per can follow it."
        )
    chosen = _parsed(shell, given)
    if chosen.raw or (chosen.power_limit_w and "power_limits_w" in sources):
        flag = "--raw" if chosen.raw else "--power-limit"
        raise UsageError(f"{flag} cannot go with this sweep.")
    over = {name: evaluate(shell, source) for name, source in sources.items()}
    return SweepLine(chosen, over, line.removeprefix(";").strip(), per)


def _names_in(word: str) -> list[str]:
    return re.findall(r"\w+", " ".join(_VARIABLE_PART.findall(word)))


def _work(shell: InteractiveShell, words: list[str], /, **_values: object) -> tuple[float, str]:
    per = flags.parse(words, flags.expander(shell.user_ns)).per
    assert per is not None
    return per


def _expression(name: str, line: str) -> tuple[str, str]:
    """The shortest Python expression that ends at a space or a semicolon, and the rest."""
    for end in _POSSIBLE_END.finditer(line):
        with suppress(SyntaxError):
            ast.parse(line[: end.start()], mode="eval")
            return line[: end.start()], line[end.start() :].lstrip()
    raise UsageError(f"The values of {name} are not a Python expression: {line!r}.")


def _parsed(shell: InteractiveShell, given: list[str]) -> flags.Flags:
    chosen = flags.parse(given, flags.expander(shell.user_ns))
    check_target(chosen)
    return chosen


def evaluate(shell: InteractiveShell, source: str) -> Any:
    try:
        return eval(source, shell.user_global_ns, shell.user_ns)
    except Exception as error:
        raise UsageError(f"Cannot evaluate {source}: {type(error).__name__}: {error}") from None
