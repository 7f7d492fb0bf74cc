"""`gpuenergy analyze`: correct a power log, or open a saved measurement."""

from pathlib import Path
from typing import Any, get_args

import click

from ..devices.protocol import Source
from ..formats.logs.inputs import LoadOptions
from ..loading import open_file
from ..system.arguments import parse_positive
from . import terminal
from .options import (
    PATH,
    check_targets,
    gpus_option,
    json_option,
    option,
    save_option,
    show_and_save,
)

_QUICK_BYTES = 10 << 20
"""A file up to this size is read without a progress bar."""


@click.command()
@click.argument("file", type=PATH)
@option("--gpu-name NAME", 'The card, such as "A100", if the log omits it.')
@option(
    f"--source [{'|'.join(get_args(Source))}]",
    "Which of the card's power readings to use, or which one the log holds.",
    click.Choice(get_args(Source)),
)
@option("--windows CSV", "Phases: start_s, end_s and optionally label.")
@option(
    "--requests FILE",
    "Give each request's energy. A CSV with start_s, first_token_s, end_s, input_tokens and "
    "output_tokens, or the JSON of `vllm bench serve --save-detailed`.",
)
@gpus_option("Count only these: the log's own indices or UUIDs.")
@option("--columns LIST", "Name all the columns, as in time_ms,power_w, or some, as in 9=power_w.")
@option("--gpu-count N", "How many GPUs take turns, if the log does not name them.", click.INT)
@option("--interval SECONDS", "The time between readings, if the log has no times.", parse_positive)
@option("--duration SECONDS", "Or the time from its first reading to its last.", parse_positive)
@option("--profile k20power|FILE", "K20Power's formula, or a profile file.")
@save_option(single=True)
@json_option()
def command(
    file: Path,
    windows: str | None,
    requests: str | None,
    targets: tuple[Path, ...],
    as_json: bool,
    **flags: Any,
) -> None:
    """Correct a power log, or open a saved measurement.

    FILE is what nvidia-smi wrote in a loop (--query-gpu CSV, its plain table, -q or dmon), a
    table of times and power for one GPU or several, one reading in watts on each line, a
    K20Power .trace, W:<unix µs>:<mW> lines, JSON lines, a log of `dcgmi dmon` or Afterburner, or
    gpuenergy's own JSON or CSV. "-" is standard input.
    """
    options = LoadOptions(windows=() if windows is None else windows, **flags)
    file = Path("/dev/stdin") if str(file) == "-" else file
    inputs = [one for one in (file, windows, requests, options.profile) if one]
    check_targets(targets, inputs, single=True)
    is_large = file.is_file() and file.stat().st_size > _QUICK_BYTES
    with terminal.progress(f"Reading {file.name}", 1.0, shown=is_large) as update:
        result = open_file(file, options, update, requests)
    show_and_save(result, targets, as_json)
