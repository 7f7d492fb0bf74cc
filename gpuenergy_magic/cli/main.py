"""The `gpuenergy` command. Each subcommand is imported only when it is asked for."""

import click

from ..version import __version__
from .lazy_group import LazyGroup

_SUBCOMMANDS = {
    "run": (".run.run_command:command", "Measure the GPU energy of any program."),
    "analyze": (".analyze:command", "Correct a power log, or open a saved measurement."),
    "devices": (".devices:command", "Show each GPU, and how it would be measured."),
    "limit": (".limit:command", "Show, set, test or restore power limits."),
    "calibrate": (".calibrate:command", "Measure how this card's power sensor responds."),
    "demo": (".demo:command", "Open a tour in JupyterLab."),
}


@click.group(cls=LazyGroup, package=__package__, subcommands=_SUBCOMMANDS)
@click.version_option(__version__, message="gpuenergy %(version)s")
def main() -> None:
    """The energy that your NVIDIA GPU work really used.

    Set GPUENERGY_SIMULATE=1 to try any command on a simulated GPU.
    """
