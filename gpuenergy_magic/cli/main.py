"""The `gpuenergy` command. Each subcommand is imported only when it is asked for."""

from importlib import import_module
from typing import Any

import click

from .. import __version__
from ..errors import GpuEnergyError
from .output import ClearError

# Kept here so that `--help` imports no subcommand.
_SUMMARIES = {
    "run": "Measure the GPU energy of any program.",
    "analyze": "Correct a power log, or open a saved measurement.",
    "devices": "Show each GPU, and how it would be measured.",
    "limit": "Show, set, test or restore power limits.",
    "calibrate": "Measure how this card's power sensor responds.",
    "demo": "Open a tour in JupyterLab.",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_SUMMARIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _SUMMARIES:
            return None
        command: click.Command = import_module(f".{cmd_name}", __package__).command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_SUMMARIES.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly when the reader has gone
        except GpuEnergyError as error:
            raise ClearError(str(error)) from None
        except OSError as error:
            place = f"{error.filename}: " if error.filename else ""
            raise ClearError(f"{place}{error.strerror or error}.") from None
        except click.UsageError as error:
            path = (error.ctx or ctx).command_path
            raise ClearError(f"{error.format_message()}\nSee `{path} --help`.", 2) from None
        except KeyboardInterrupt:
            raise ClearError("Interrupted.", 130) from None


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="gpuenergy %(version)s")
def main() -> None:
    """The energy that your NVIDIA GPU work really used.

    Set GPUENERGY_SIMULATE=1 to try any command on a simulated GPU.
    """
