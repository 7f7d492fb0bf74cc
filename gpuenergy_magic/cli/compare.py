"""`gpuenergy compare`: compare saved results, and fail if the energy has really risen."""

from pathlib import Path

import click

from ..loading import load
from ..studies.comparison import MAX_ENTRIES, check_rise, compare_named
from ..system.arguments import PER_UNIT, parse_rise
from . import terminal
from .options import PATH, check_targets, json_option, option, save_option, show_and_save


@click.command()
@click.argument("baseline", type=PATH)
@click.argument("others", nargs=-1, required=True, type=PATH)
@option(
    "--fail-above P%",
    "Exit with 1 on a rise of over P% that is not noise, or on an unknown energy.",
    parse_rise,
)
@option("--max-slowdown P%", "With --fail-above, the limit on time. By default 50%.", parse_rise)
@option(*PER_UNIT)
@save_option()
@json_option()
def command(
    baseline: Path,
    others: tuple[Path, ...],
    fail_above: float | None,
    max_slowdown: float | None,
    per: str | None,
    targets: tuple[Path, ...],
    as_json: bool,
) -> None:
    """Compare saved results with the first.

    Each is a saved measurement, repeat, profile or total, a run log, or a power log. For two
    profiles, it lists the operators and modules that gained or lost energy.
    """
    files = (baseline, *others)
    if len(files) > MAX_ENTRIES:
        raise click.UsageError(f"Give 2 to {MAX_ENTRIES} files, not {len(files)}.")
    if max_slowdown is not None and fail_above is None:
        raise click.UsageError("--max-slowdown needs --fail-above.")
    check_targets(targets, files)
    comparison = compare_named([(click.format_filename(file), load(file)) for file in files], per)
    show_and_save(comparison, targets, as_json)
    if fail_above is not None:
        terminal.note(str(check_rise(comparison, fail_above, max_slowdown)))
