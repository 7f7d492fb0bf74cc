"""The `gpuenergy-slurm` command. Each subcommand is imported only when it is asked for."""

from importlib import import_module

import click

from gpuenergy_magic import __version__
from gpuenergy_magic.cli.main import _LazyGroup

_COMMANDS = {
    "install": ("admin.install", "Write the hooks and their configuration."),
    "check": ("admin.check", "Verify this node, and say what to mend."),
    "report": ("reports.cli", "Show one job's energy, or totals."),
    "comment": ("reports.cli", "Copy jobs' totals into AdminComment."),
}


class _Group(_LazyGroup):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = import_module(f".{_COMMANDS[cmd_name][0]}", __package__)
        command: click.Command = getattr(module, cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="gpuenergy-slurm %(version)s")
def main() -> None:
    """GPU energy accounting for Slurm jobs."""
