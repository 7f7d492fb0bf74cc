"""One use of the magic: checking its flags, measuring, and then storing, saving and showing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from ..errors import GpuEnergyError
from . import output
from .flags import Flags


@contextmanager
def usage_errors() -> Iterator[None]:
    """IPython shows a `UsageError` as one line, and counts the cell as failed."""
    try:
        yield
    except GpuEnergyError as error:
        raise UsageError(str(error)) from None


class Measured:
    """Starts measuring when made. Whatever is wrong with the flags is raised before that."""

    def __init__(self, shell: InteractiveShell, flags: Flags) -> None:
        from ..recording.window import Window

        self._shell, self._flags, self._live = shell, flags, None
        with usage_errors():
            check_target(flags)
            self._window = window = Window(
                flags.gpus, label=flags.label, sync=flags.sync, power_limit_w=flags.power_limit_w
            )
            if flags.per:
                window.count(*flags.per)
            if not (window.failure or flags.quiet) and output.is_watched(shell):
                from .live import LivePlot

                self._live = LivePlot(shell)
                self._live.follow(window, raw=flags.raw)
            try:
                window.start()
            except BaseException:
                self._close_live()
                raise

    def stop(self) -> None:
        try:
            self._window.stop()
        finally:
            if self._live:
                self._live.freeze()

    def finish(self) -> None:
        from ..measurement import Measurement

        shell, flags, window = self._shell, self._flags, self._window
        measurement = Measurement(window)
        store(shell, flags, measurement)
        try:
            self.stop()
            # A quiet cell does not wait for the sensor.
            result = None if flags.quiet else window.result()
        finally:
            self._close_live()
        if window.failure:
            output.complain(f"nothing was measured. {window.failure}")
        elif result is not None:
            output.show(shell, result, raw=flags.raw)
        save(flags, measurement)

    def _close_live(self) -> None:
        if self._live:
            self._live.close()


def check_target(flags: Flags) -> None:
    if flags.save is not None:
        from ..files import files

        files.check_target(flags.save)


def store(shell: InteractiveShell, flags: Flags, outcome: object) -> None:
    if flags.variable is not None:
        shell.user_ns[flags.variable] = outcome


def save(flags: Flags, outcome: Any) -> None:
    """The work is done by now, so a failure to save is reported and does not fail the cell."""
    if flags.save is not None:
        try:
            outcome.save(flags.save)
        except GpuEnergyError as error:
            output.complain(str(error))
