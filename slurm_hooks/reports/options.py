"""The options that the commands which read records share, and their output."""

import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import date, datetime, timedelta
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

import click

from gpuenergy_magic.cli.terminal import note
from gpuenergy_magic.formats import saving
from gpuenergy_magic.report.renderers.text import render
from gpuenergy_magic.report.units import printable

from .consumption import site_zone
from .export_rows import View
from .record_files import DIRECTORY_VARIABLE, accounting_directory
from .selection import STATES, States, in_zone, listed

_Command = TypeVar("_Command", bound=Callable[..., Any])


def list_option(*names: str, metavar: str, help: str) -> Callable[[_Command], _Command]:
    """Return an option that may be repeated, or given several values with commas."""
    return click.option(
        *names, metavar=metavar, multiple=True, callback=lambda _, __, x: listed(x), help=help
    )


def date_option(
    *names: str, help: str, unset: float | None = None
) -> Callable[[_Command], _Command]:
    """Return an option for a date or a time. A day means its start, but its end for --until."""

    def parse(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
        if text is None:
            return unset
        try:
            moment = datetime.fromisoformat(text.replace("Z", "+00:00"))
            if "--until" in names and len(text) <= len(date.min.isoformat()):
                moment += timedelta(days=1)
            return moment.timestamp()
        except (ValueError, OverflowError):
            problem = f"{text!r} is not like 2026-01-31 or 2026-01-31T18:00."
            raise click.BadParameter(problem) from None

    return click.option(*names, metavar="DATE", callback=parse, help=help)


def selecting(command: _Command) -> _Command:
    """Add the options that select by name, which `Selection` takes as they are."""
    for name in ("cluster", "partition", "account", "user"):
        add = list_option(f"--{name}", metavar="NAME,...", help=f"Only these {name}s' jobs.")
        command = add(command)
    return command


def _directory(context: click.Context, _: click.Parameter, given: Path | None) -> Path:
    """Find the records, and go by the site's time zone for the rest of the command."""
    directory = accounting_directory(given)
    if zone := site_zone(directory):
        context.with_resource(in_zone(zone))
    return directory


def _states(_: click.Context, __: click.Parameter, texts: Sequence[str]) -> States:
    words = [word.upper() for word in listed(texts)]
    if unknown := [word for word in words if word.removeprefix("NOT:") not in STATES]:
        raise click.BadParameter(f"{unknown[0]!r} is none of {', '.join(STATES)}.")
    without = tuple(word.removeprefix("NOT:") for word in words if word not in STATES)
    return States(tuple(word for word in words if word in STATES), without)


def keys_option(keys: Sequence[str], help: str) -> Callable[[_Command], _Command]:
    """Return the option --by."""

    def parse(_: click.Context, __: click.Parameter, texts: Sequence[str]) -> tuple[str, ...]:
        if unknown := [key for key in listed(texts) if key not in keys]:
            raise click.UsageError(f"--by takes {', '.join(keys)}, and not {unknown[0]!r}.")
        return listed(texts)

    help = f"{help} The keys are {', '.join(keys)}."
    return click.option("--by", metavar="KEY,...", multiple=True, callback=parse, help=help)


def _reason(_: click.Context, __: click.Parameter, text: str | None) -> str | None:
    if text is not None and not (text.strip() and text.isprintable()):
        raise click.BadParameter("give the reason in one line of words.")
    return text


class Output:
    """Saves and prints what the options --save, --json and --csv ask for."""

    def __init__(self, save: Sequence[Path], as_json: bool = False, as_csv: bool = False) -> None:
        if as_json and as_csv:
            raise click.UsageError("Give --json or --csv, not both.")
        for path in save:
            saving.check_target(path, (".json", ".csv", ".html"))
        self._save, self._printed = save, [".json"] * as_json + [".csv"] * as_csv
        self.suffixes = {*self._printed, *(path.suffix.lower() for path in save)}

    def write(self, view: View, notes: Sequence[str] = ()) -> None:
        """Show a view, by default as text. The notes go to standard error, and into a page."""
        tell(notes)
        for path in self._save:
            saving.save(view.contents(notes), path)
            note(f"Saved {path}.")
        for suffix in self._printed:
            sys.stdout.buffer.writelines(saving.encode(view.contents(notes), suffix))
            sys.stdout.flush()
        if not self.suffixes:
            click.echo(render(view.summary()))


def tell(notes: Iterable[str]) -> None:
    for text in notes:
        note(printable(text))


def writing(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that choose the output, which the command gets as `output`."""

    @click.option("--json", "as_json", is_flag=True, help="Print JSON.")
    @click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
    @click.option(
        "--save",
        type=click.Path(path_type=Path),
        multiple=True,
        help="Write a .html, .csv or .json file. It may be repeated.",
    )
    @wraps(command)
    def with_output(save: Sequence[Path], as_json: bool, as_csv: bool, **others: Any) -> None:
        command(output=Output(save, as_json, as_csv), **others)

    return with_output


state_option = click.option(
    "--state",
    "states",
    metavar="STATE,...",
    multiple=True,
    callback=_states,
    help="Only attempts with these states in sacct. not:NODE_FAIL leaves that state out.",
)
acknowledge_option = click.option(
    "--acknowledge",
    "reason",
    metavar="REASON",
    callback=_reason,
    help="Accept the losses that are found, for good, so that they no longer fail.",
)
directory_option = click.option(
    "--accounting-dir",
    "directory",
    type=click.Path(path_type=Path, readable=False),
    callback=_directory,
    is_eager=True,  # dates are read in its time zone
    help=f"The records.  [default: ${DIRECTORY_VARIABLE}, or the site's configuration]",
)
job_option = list_option(
    "--job",
    "ids",
    metavar="ID,...",
    help="Such as 123, a step 123.0, an array's task 123_4, all '123_*', or a het part 123+1.",
)
