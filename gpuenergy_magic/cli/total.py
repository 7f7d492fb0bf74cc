"""`gpuenergy total`: add up the saved results of ranks, nodes and attempts."""

from collections.abc import Iterator
from pathlib import Path

import click

from ..adding_up import total
from ..system.arguments import PER_UNIT
from . import terminal
from .options import PATH, check_targets, json_option, option, save_option, show_and_save

_QUICK_FILES = 200
"""Up to this many files are read without a progress bar."""


@click.command()
@click.argument("files", nargs=-1, required=True, type=PATH)
@option("--label TEXT", "A name for the total.", default="")
@option(*PER_UNIT)
@save_option()
@json_option()
def command(
    files: tuple[Path, ...], label: str, per: str | None, targets: tuple[Path, ...], as_json: bool
) -> None:
    """Add up ranks, nodes and attempts. Each board's time counts once.

    FILES are saved measurements, repeats and totals, run logs, or power logs.
    """
    check_targets(targets, files)
    many = len(files) > _QUICK_FILES
    with terminal.progress(f"Reading {len(files):,} files", len(files), shown=many) as update:

        def files_with_progress() -> Iterator[Path]:
            for done, file in enumerate(files):
                update(done)
                yield file

        result = total(files_with_progress(), label=label, per=per)
    show_and_save(result, targets, as_json)
