"""`gpuenergy-slurm metrics`: this node's jobs and hooks, in Prometheus's text format."""

import os
from contextlib import ExitStack, suppress
from pathlib import Path

import click
from prometheus_client import CollectorRegistry, generate_latest

from gpuenergy_magic.errors import GpuEnergyError

from ..config import CONFIG_NAME, load_for_measuring
from ..hooks.node_status import local_node, node_health, running_records
from ..records.safe_folder import open_folder
from ..records.site_location import find_hooks_dir
from .metric_families import NodeCollector

_DASHBOARD = Path(__file__).with_name("grafana-dashboard.json")


@click.command()
@click.argument("directory", metavar="[DIR]", required=False, type=click.Path(path_type=Path))
@click.option("--node", help="Slurm's name for this node.  [default: from slurm.conf]")
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Replace this file at once, so that node_exporter never reads half of it.",
)
@click.option("--dashboard", is_flag=True, help="Give a Grafana dashboard for them instead.")
def metrics(directory: Path | None, node: str | None, output: Path | None, dashboard: bool) -> None:
    """Print this node's running jobs and the health of its hooks, for Prometheus.

    Run it as root. DIR holds the hooks, and by default is found from slurm.conf.
    """
    text = _DASHBOARD.read_bytes() if dashboard else _exposition(directory, node)
    if output:
        try:
            _replace(output.expanduser(), text)
        except OSError as error:
            raise GpuEnergyError(f"Cannot write {output}: {error.strerror}.") from None
    else:
        click.echo(text, nl=False)


def _replace(path: Path, content: bytes) -> None:
    """Replace the name itself, even a link: the folder is often a service's, and we are root."""
    draft, flags = f".gpuenergy-{os.urandom(6).hex()}.tmp", os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with ExitStack() as stack:
        stack.callback(os.close, folder := open_folder(path.parent))
        try:
            with open(os.open(draft, flags, 0o644, dir_fd=folder), "wb") as file:
                file.write(content)
            os.replace(draft, path.name, src_dir_fd=folder, dst_dir_fd=folder)
        finally:
            with suppress(OSError):
                os.unlink(draft, dir_fd=folder)


def _exposition(directory: Path | None, node: str | None) -> bytes:
    config = load_for_measuring((directory or find_hooks_dir()) / CONFIG_NAME)
    node = local_node(config, node)
    registry = CollectorRegistry()
    registry.register(NodeCollector(node_health(config, node), running_records(config, node)))
    return generate_latest(registry)
