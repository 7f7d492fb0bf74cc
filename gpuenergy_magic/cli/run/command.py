"""`gpuenergy run`: measure any program."""

import gc
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from click import IntRange

from ...errors import GpuEnergyError
from ...sampler.client import launch_sampler
from ...system import arguments
from ...system.arguments import parse_percentage, parse_positive
from ...system.platforms import is_disabled
from ..options import GPUS_HELP, check_targets, gpus_option, json_option, option, save_option
from ..terminal import ClearError
from .child_process import Runner, become, find_program, inherited_environment
from .runs import MOST_RUNS, Runs

OUR_FAILURE = 125
"""The status that `env` and `timeout` use to tell their own failure from the command's."""
_FULL_PATH = click.Path(readable=False, resolve_path=True)


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("words", metavar="[--] COMMAND...", nargs=-1, required=True)
@gpus_option(f"{GPUS_HELP} By default, those that the command uses.")
@option(*arguments.LABEL, default="")
@option(*arguments.PER_UNIT)
@option(*arguments.METRICS)
@save_option(single=True)
@option("--log FILE", "Append to this file meanwhile, so that a kill loses little.", _FULL_PATH)
@json_option("Print JSON after the command's output.")
@option("--live", "Show power and energy meanwhile.")
@option("--repeat N", "Run N times, and give the mean and its interval.", IntRange(1), default=1)
@option("--warmup N", "First run N times more, and leave those runs out.", IntRange(0), default=0)
@option(
    "--precision P%",
    f"Repeat until the interval is this narrow, up to {MOST_RUNS} times.",
    parse_percentage,
)
@option("--wait-idle", "Wait for idle power first, and record the tail.")
@option("--idle-timeout SECONDS", "The longest that the wait or the tail may take.", parse_positive)
@option(
    "--active-above WATTS",
    "Count a GPU as active above this power. By default, just clear of idle.",
    parse_positive,
)
@option(*arguments.POWER_LIMIT)
@option("--k20power", "Follow K20Power's protocol, and write its .trace.")
def command(
    words: tuple[str, ...],
    targets: tuple[Path, ...],
    as_json: bool,
    repeat: int,
    warmup: int,
    precision: float | None,
    **options: Any,
) -> None:
    """Measure the GPU energy of any program, as `time` measures its time.

    The summary goes to standard error, and the exit status is the command's. To start a phase, the
    command calls gpuenergy_magic.label(NAME), or appends a line to the file $GPUENERGY_MARKS.
    """
    if options["idle_timeout_s"] and not (options["wait_idle"] or options["k20power"]):
        raise click.UsageError("--idle-timeout needs --wait-idle or --k20power.")
    find_program(words[0])
    environment = inherited_environment()
    if is_disabled() and not (targets or as_json or repeat > 1 or warmup):
        become(words, environment)
    with suppress(GpuEnergyError):  # choosing the GPUs meets the same error, and reports it
        launch_sampler()
    from .measuring import RunOptions, make_runs  # slow, so it is done while the sampler starts

    plan = RunOptions(words=words, environment=environment, **options)
    runs, runner = Runs(repeat, warmup, precision), Runner()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # our numpy must leave the cores to the command
    try:
        check_targets(targets, single=repeat == 1 and not precision)
        check_targets([Path("K20Power.trace")] if plan.k20power else [], single=True)
        if plan.log and os.path.realpath(plan.log) in map(os.path.realpath, targets):
            raise GpuEnergyError(f"--save would replace the log {plan.log}. Choose another name.")
        with runner.taking_signals():
            try:
                status = make_runs(plan, runner, runs)
            finally:  # a run that cannot start must not lose the earlier ones
                runs.report(targets, as_json)
    except (GpuEnergyError, OSError) as error:
        raise ClearError(str(error), OUR_FAILURE) from None
    gc.freeze()  # spares the interpreter 50 ms of tidying up
    raise SystemExit(status or (OUR_FAILURE if runs.write_failed else 0))
