"""The magics. `%load_ext gpuenergy_magic` imports nothing heavy and starts nothing."""

import inspect
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import (
    Magics,
    cell_magic,
    line_cell_magic,
    line_magic,
    magics_class,
    needs_local_scope,
    no_var_expand,
)

from . import cell_output, flags
from .cell_output import deliver
from .measured_cell import CellHooks, MeasuredCell
from .statement import Statement, run_study

_SESSION = "gpuenergy_every_cell"
"""A key of `shell.meta`, where a session outlasts %reload_ext."""


@magics_class
class GpuEnergyMagics(Magics):
    shell: InteractiveShell

    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self.hooks = CellHooks(shell)

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def gpuenergy(
        self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None
    ) -> Any:
        """Measure the GPU energy of a cell or a statement.

            %%gpuenergy [flags]
            code

            %gpuenergy [flags] statement

        It plots power while the code runs, and then gives the energy, corrected for the sensor's
        lag, with a 95% interval. In the code, gpuenergy_magic.label("train") starts a phase and
        gpuenergy_magic.count(4096, "tokens") adds to the work done.

        With -n, -r, --precision or --budget the code runs many times, as under %timeit, and the
        figures are for one execution. A flag's value may be a $variable or an {expression}.
        """
        __tracebackhide__ = True
        shell = self.shell
        variables = {**shell.user_ns, **(local_ns or {})}
        if cell is None:
            given, source = flags.MEASURE.split(line)
            chosen = flags.MEASURE.parse(given, variables)
        else:
            chosen, source = flags.MEASURE.read_flags(line, variables), f"\n{cell}"
        if not source:
            raise UsageError("%gpuenergy needs a statement. For a whole cell, use %%gpuenergy.")
        statement = Statement(shell, source, local_ns)
        if not chosen.repeats:
            measured = MeasuredCell(shell, chosen)
            try:
                return statement.run()
            finally:
                measured.finish()
        from ..studies.repeat import repeat

        repeated = run_study(repeat, statement.run, **chosen.keywords_of(repeat))
        deliver(shell, chosen, repeated)
        if repeated.stopped == "interrupt":
            raise KeyboardInterrupt
        return None

    gpuenergy.__doc__ = f"{inspect.getdoc(gpuenergy)}\n\n{flags.MEASURE.format_help()}"

    @no_var_expand
    @line_magic
    def gpuenergy_compare(self, line: str) -> None:
        """Compare stored results with the first of them. Functions are measured now, in turns.

            %gpuenergy_compare [-v NAME] [-q] [--save FILE] [--per UNIT] fp32 runs['bf16'] ...

        Store them with %%gpuenergy -v. Add --precision 1% there, to tell a difference from noise.
        """
        from ..studies.comparison import compare_named

        chosen, names = flags.COMPARE.read(line, self.shell.user_ns)
        results = [(name, flags.evaluate(name, self.shell)) for name in names]
        deliver(self.shell, chosen, comparison := run_study(compare_named, results, chosen.per))
        if inspect.isroutine(results[0][1]) and comparison[0].result.stopped == "interrupt":
            raise KeyboardInterrupt

    @no_var_expand
    @cell_magic
    def gpuenergy_sweep(self, line: str, cell: str) -> None:
        """Repeat a cell for each value of one or more variables, and plot energy against time.

            %%gpuenergy_sweep [flags] batch=[8, 32] dtype=dtypes [; setup code]
            %%gpuenergy_sweep [flags] power_limits_w=[300, 500, 700]

        The flags are those of %%gpuenergy, and hold for each point. --per may use the point's
        variables, as in --per $batch images. Code after a semicolon runs once before each point,
        unmeasured. Setting a power limit takes root.

        --max-slowdown 5% names the point of least energy within 5% of the fastest time, and
        --host-w 400 adds 400 W for the rest of the machine to each point, for that choice.
        """
        __tracebackhide__ = True
        from ..studies.sweep import sweep

        shell = self.shell
        chosen, over, setup_source, per = flags.read_sweep(line, shell)
        body, setup = Statement(shell, f"\n{cell}"), Statement(shell, setup_source)
        held_w = None if chosen.power_limit_w is None else [chosen.power_limit_w]

        def prepare(**values: object) -> None:
            shell.user_ns.update(values)
            setup.run()

        options = chosen.keywords_of(sweep) | {"per": per or chosen.per, "setup": prepare}
        limits_w = over.pop("power_limits_w", held_w)
        swept = run_study(sweep, lambda **_: body.run(), over, power_limits_w=limits_w, **options)
        deliver(shell, chosen, swept)
        if swept.interrupted:
            raise KeyboardInterrupt
        if not any(point.result for point in swept.points):
            raise UsageError(f"Every point of the sweep failed. {swept.points[0].error}")
        if swept.best and (chosen.max_slowdown is not None or chosen.host_w):
            limit = None if chosen.max_slowdown is None else f"{chosen.max_slowdown:%}"
            print(swept.choose(max_slowdown=limit, host_w=chosen.host_w or 0.0))

    @no_var_expand
    @cell_magic
    def gpuenergy_profile(self, line: str, cell: str) -> None:
        """Show where the GPU energy of a PyTorch step goes, by operator and by module.

            %%gpuenergy_profile [--model NAME] [-v NAME] [-q] [--save FILE] [--label TEXT]
                                [--gpus ORDINAL] [-n N] [-r R] [--budget SECONDS]

        The cell is executed many times, for about 5 s, or N × R + 2 times with -n. Each distinct
        operator is replayed alone, which changes no tensor and no random state. --budget is the
        time for that, 30 s by default. --model gives figures for each of a model's modules.
        """
        __tracebackhide__ = True
        from ..profiler.profile import profile

        shell = self.shell
        chosen, models = flags.PROFILE.read(line, shell.user_ns)
        if chosen.model is not None:
            models.insert(0, chosen.model)
        if len(models) > 1:
            raise UsageError(
                f"%%gpuenergy_profile takes one model, not {' '.join(models)!r}. The code goes on "
                "the lines below."
            )
        if (gpus := chosen.gpus) is not None and not gpus.isdecimal():
            raise UsageError(f"A profile is of one GPU, given as a CUDA ordinal, not {gpus!r}.")
        options = chosen.keywords_of(profile) | {
            "model": flags.evaluate(models[0], shell) if models else None,
            "gpu": int(gpus) if gpus else None,
        }
        found = run_study(profile, Statement(shell, f"\n{cell}").run, **options)
        deliver(shell, chosen, found)
        if found.interrupted:
            raise KeyboardInterrupt

    @no_var_expand
    @line_magic
    def gpuenergy_session(self, line: str) -> None:
        """Measure every cell, with a one-line footer, and rank the cells by energy.

        %gpuenergy_session on [-q] [--gpus LIST] [--no-sync]     -q leaves the footers out
        %gpuenergy_session report [-v NAME] [-q] [--save FILE]
        %gpuenergy_session off                                   keeps what was measured
        %gpuenergy_session reset                                 forgets it
        """
        from .every_cell import EveryCell

        shell = self.shell
        chosen, action = flags.SESSION.read(line, shell.user_ns)
        if action != ["on"] and (chosen.gpus is not None or not chosen.sync):
            raise UsageError("--gpus and --no-sync go only with `%gpuenergy_session on`.")
        session = shell.meta[_SESSION] = shell.meta.get(_SESSION) or EveryCell(shell)
        if action in (["report"], []):
            session.catch_up()
            deliver(shell, chosen, session.ledger.report())
        elif chosen.save or chosen.variable or action not in (["on"], ["off"], ["reset"]):
            raise UsageError(
                "%gpuenergy_session takes on, off, reset or report. -v and --save go with report."
            )
        elif action == ["on"]:
            session.switch_on(chosen)
        elif action == ["off"]:
            session.switch_off()
        else:
            session.reset()

    @no_var_expand
    @line_magic
    def gpuenergy_last(self, line: str) -> None:
        """Show the latest result of any of these magics again, as after reloading the page.

        %gpuenergy_last [-v NAME] [-q] [--save FILE]
        """
        chosen = flags.LAST.read_flags(line, self.shell.user_ns)
        if (outcome := cell_output.last(self.shell)) is None:
            raise UsageError("Nothing has been measured by a magic since the kernel started.")
        deliver(self.shell, chosen, outcome)

    @no_var_expand
    @needs_local_scope
    @line_magic
    def gpuenergy_monitor(self, line: str, local_ns: dict[str, Any] | None = None) -> None:
        """Show the last minute of the GPUs' power, clocks and utilisation, until stopped.

            %gpuenergy_monitor [--gpus LIST]    CUDA ordinals, UUIDs or all
            %gpuenergy_monitor --stop

        Other cells run meanwhile. Starting it again replaces the earlier one.
        """
        from .monitor import monitor, stop_running

        chosen = flags.MONITOR.read_flags(line, {**self.shell.user_ns, **(local_ns or {})})
        if not chosen.stop:
            with flags.usage_errors():
                monitor(chosen.gpus)
        elif chosen.gpus is None:
            stop_running()
        else:
            raise UsageError("%gpuenergy_monitor takes --gpus LIST or --stop, and not both.")


def load(shell: InteractiveShell) -> None:
    """Register the magics, and carry on with a session that was on before a reload."""
    unload(shell)
    magics = GpuEnergyMagics(shell)
    shell.register_magics(magics)
    magics.hooks.install()
    if session := shell.meta.get(_SESSION):
        session.listen()


def unload(shell: InteractiveShell) -> None:
    """Remove the magics, and stop everything that outlasts a cell."""
    manager = shell.magics_manager
    assert manager is not None
    # By name, since a reload may have made the class anew.
    if (magics := manager.registry.pop(GpuEnergyMagics.__name__, None)) is None:
        return
    from .monitor import stop_running

    if session := shell.meta.get(_SESSION):
        session.stop_listening()
    stop_running()
    magics.hooks.remove()
    for kind, table in magics.magics.items():
        for name in table:
            manager.magics[kind].pop(name, None)
