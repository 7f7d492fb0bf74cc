"""`gpuenergy-slurm metrics`: this node's jobs and hooks, in Prometheus's text format."""

import os
from pathlib import Path

import click
from prometheus_client import CollectorRegistry, generate_latest

from gpuenergy_magic.atomic_write import write_atomically

from ..allocation.job_request import node_name
from ..config import CONFIG_NAME, load_config
from ..hooks.node_status import node_health, running_records
from ..records.site_location import find_hooks_dir
from .metric_families import NodeCollector

_DASHBOARD = Path(__file__).with_name("grafana-dashboard.json")


@click.command()
@click.argument("directory", metavar="[DIR]", required=False, type=click.Path(path_type=Path))
@click.option("--node", help="Slurm's name for this node.  [default: the host's name]")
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
        write_atomically(output, [text])
    else:
        click.echo(text, nl=False)


def _exposition(directory: Path | None, node: str | None) -> bytes:
    config = load_config((directory or find_hooks_dir()) / CONFIG_NAME)
    node = node_name({"SLURMD_NODENAME": node} if node else os.environ)
    registry = CollectorRegistry()
    registry.register(NodeCollector(node_health(config, node), running_records(config, node)))
    return generate_latest(registry)
