"""How every command writes errors, notes, JSON and progress. rich loads on first use."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import click


class ClearError(click.ClickException):
    """Ends the command with a message and a status. A GpuEnergyError does so with status 1."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        vars(self)["exit_code"] = status  # newer releases of click declare it for the class

    def show(self, file: IO[Any] | None = None) -> None:
        note(self.message)


def note(message: str) -> None:
    """Tell the user something on standard error."""
    from ..report.units import printable

    to_stderr("gpuenergy: " + "\n".join(map(printable, message.split("\n"))))


def to_stderr(text: str) -> None:
    """Write a line, and ignore a closed pipe or terminal, which must not change our status."""
    with suppress(OSError):
        click.echo(text, err=True)


def drop_unwritten_output() -> None:
    """Discard output that cannot be written. At exit, Python would retry and end with 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except (OSError, ValueError):
            with suppress(OSError):
                stream.close()


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


@contextmanager
def progress(
    description: str, total: float, *, shown: bool = True
) -> Iterator[Callable[..., None]]:
    """Show a progress bar on standard error, and yield `update(completed, detail="")`.

    The bar is removed at the end. Where there is no terminal, only the description is written.
    """
    if not (shown and sys.stderr and sys.stderr.isatty()):
        if shown:
            note(description)
        yield lambda completed, detail="": None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TimeElapsedColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
        console=Console(stderr=True, highlight=False, emoji=False),
        transient=True,
    ) as bar:
        task = bar.add_task(description, total=total, detail="")
        yield lambda completed, detail="": bar.update(task, completed=completed, detail=detail)
