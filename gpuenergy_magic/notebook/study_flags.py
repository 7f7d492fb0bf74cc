"""Reading the lines of the study magics. Their flags are those of `%%gpuenergy`."""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from . import flags
from .flag_actions import check_target

_ASSIGNMENT = re.compile(r"([^\W\d]\w*)\s*=\s*")
_POSSIBLE_END = re.compile(r"(?<=[^,\s])\s+(?![\s,])|\s*;|\s*$")
_WORD = re.compile(r"[^\s,]+[\s,]*|[\s,]+")
_FIELDS = {"-v": "variable", "-q": "quiet", "--save": "save", "--gpus": "gpus", "--no-sync": "sync"}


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


def sweep_line(shell: InteractiveShell, line: str) -> tuple[flags.Flags, dict[str, Any], str]:
    """The flags, each variable's values, and the setup code."""
    given, sources = [], {}
    while True:
        found, line = flags.split(line)
        given += found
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
    chosen = _parsed(shell, given)
    if chosen.raw or (chosen.power_limit_w and "power_limits_w" in sources):
        flag = "--raw" if chosen.raw else "--power-limit"
        raise UsageError(f"{flag} cannot go with this sweep.")
    over = {name: evaluate(shell, source) for name, source in sources.items()}
    return chosen, over, line.removeprefix(";").strip()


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
