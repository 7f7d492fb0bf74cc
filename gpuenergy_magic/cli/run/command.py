"""`gpuenergy run`: measure any program."""

import gc
import os
import threading
from contextlib import closing, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click import IntRange

from ...errors import GpuEnergyError
from ...sampler.client import launch_sampler
from ...system import arguments
from ...system.arguments import parse_percentage, parse_positive
from ...system.platforms import is_disabled
from ..options import GPUS_HELP, check_targets, gpus_option, json_option, option, save_option
from ..terminal import ClearError, note
from .child_process import Runner, become, find_program, inherited_environment
from .runs import MOST_RUNS, Runs

if TYPE_CHECKING:
    from .one_run import RunOptions

OUR_FAILURE = 125
"""The status that `env` and `timeout` use to tell their own failure from the command's."""
_FULL_PATH = click.Path(readable=False, resolve_path=True)
_NEEDED_AFTERWARDS = (
    "...recording.final_result",
    "...results.activity",
    "...report.result_view",
    "...report.renderers.text",
    "numpy.ma",
)
"""Modules that are imported while the command runs, so that its summary comes sooner."""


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
    from .one_run import RunOptions  # slow, so it comes after the launch, while the sampler starts

    plan = RunOptions(words=words, environment=environment, **options)
    runs, runner = Runs(repeat, warmup, precision), Runner()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # our numpy must leave the cores to the command
    try:
        _check_files(targets, plan, single=repeat == 1 and not precision)
        with runner.taking_signals():
            status = _measure(plan, runner, runs)
            runs.report(targets, as_json)
    except (GpuEnergyError, OSError) as error:
        raise ClearError(str(error), OUR_FAILURE) from None
    gc.freeze()  # spares the interpreter 50 ms of tidying up
    raise SystemExit(status or (OUR_FAILURE if runs.write_failed else 0))


def _check_files(targets: tuple[Path, ...], plan: "RunOptions", *, single: bool) -> None:
    """Refuse a file that cannot be written, before the command runs."""
    check_targets(targets, single=single)
    if plan.k20power:
        from ...formats.saving import check_target

        check_target(Path("K20Power.trace"), [".trace"])
    if plan.log and os.path.realpath(plan.log) in map(os.path.realpath, targets):
        raise GpuEnergyError(f"--save would replace the log {plan.log}. Choose another name.")


def _import_for_later() -> None:
    for name in _NEEDED_AFTERWARDS:
        import_module(name, __package__)


def _measure(plan: "RunOptions", runner: Runner, runs: Runs) -> int:
    """Make the runs, and return the last status."""
    from ...limits.hold import ENCLOSING_VARIABLE, enclosing_ids
    from ...recording.recording import Recording
    from ...recording.sampling import Sampling
    from .one_run import OneRun

    selected = Recording(plan.gpus, metrics=plan.metrics, power_limit_w=plan.power_limit_w).gpus
    runs.quiet = bool(selected.failure)
    imports = threading.Thread(target=_import_for_later)
    imports.start()
    status, waits_for_idle = 0, plan.wait_idle or plan.k20power
    with closing(Sampling(selected, plan.power_limit_w)) as sampling:
        if selected.failure and not is_disabled():
            note(f"Nothing is being measured. {selected.failure}")
        if ids := enclosing_ids():
            plan.environment[ENCLOSING_VARIABLE] = " ".join(ids)
        while not status and runs.wants_more():
            run = OneRun(plan, sampling, runner)
            if plan.live or waits_for_idle:
                imports.join()
            if waits_for_idle and selected.profiles:
                run.wait_for_idle()
            if (number := runner.ended_by) is not None:
                return 128 + number
            status = run.execute()
            imports.join()
            runs.add(run.result(runs), status)
    return status
