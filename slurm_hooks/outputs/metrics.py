"""`gpuenergy-slurm metrics`: this node's jobs and hooks, in Prometheus's text format."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import click
from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.system.files import replace_file
from gpuenergy_magic.version import __version__

from ..node.status import local_node, node_health, running_records
from ..records.job_record import STALE_S, GpuRecord, NodeHealth, Record
from ..site.config import CONFIG_NAME, load_for_measuring
from ..site.safe_paths import open_folder
from ..site.slurm_conf import find_hooks_dir


class _GpuMetric(NamedTuple):
    name: str
    help: str
    value: Callable[[Record, GpuRecord], float | None]
    is_current: bool = False
    """It says what the GPU does now, which an old record cannot."""


def _idle_streak_s(record: Record, gpu: GpuRecord) -> float | None:
    if gpu.idle_since is not None:
        return max(record.end - gpu.idle_since, 0)
    return None if None in (gpu.power_w, gpu.utilization_pct) else 0


# Energy is no counter: a correction of its last minute may lower it, and look like a reset.
_GPU_METRICS = (
    _GpuMetric("energy_joules", "The job's energy on this GPU so far.", lambda _, g: g.energy_j),
    _GpuMetric(
        "idle_energy_joules", "The part used at utilisation 0.", lambda _, g: g.idle_energy_j
    ),
    _GpuMetric("idle_seconds_total", "The job's time at utilisation 0.", lambda _, g: g.idle_s),
    _GpuMetric("idle_streak_seconds", "Time since the GPU last worked.", _idle_streak_s, True),
    _GpuMetric("power_watts", "The whole board's power now.", lambda _, g: g.power_w, True),
    _GpuMetric(
        "power_limit_watts", "Its enforced limit now.", lambda _, g: g.power_limit_w.end, True
    ),
    _GpuMetric(
        "utilization_ratio",
        "The board's mean utilisation since the job began.",
        lambda _, g: None if g.utilization_pct is None else g.utilization_pct / 100,
    ),
)
_JOB_METRICS = {
    "start": ("start_timestamp_seconds", "When the job began on this node."),
    "end": ("updated_timestamp_seconds", "When the job's figures were taken."),
}
_NODE_METRICS = {
    "running_jobs": ("running_jobs", "Jobs that hold a GPU."),
    "unsampled_jobs": ("unsampled_jobs", "Running jobs that have no sampler."),
    "waiting_jobs": ("waiting_records", "Ended jobs whose records have not been delivered."),
    "unreadable_files": ("unreadable_files", "State files that were set aside."),
    "oldest_waiting": ("oldest_waiting_timestamp_seconds", "When the oldest of those jobs ended."),
    "last_delivery": ("last_delivery_timestamp_seconds", "When a record was last delivered."),
    "last_problem": ("last_problem_timestamp_seconds", "When hooks.log was last written."),
    "time": ("updated_timestamp_seconds", "When these metrics were made."),
}
# Prometheus keeps the label `job` for itself.
_JOB_LABELS = ("cluster", "node", "job_id", "user", "account", "partition", "simulated")
_GPU_FACTS = ("shared", "mapping_doubtful")
_DASHBOARD = Path(__file__).with_name("grafana-dashboard.json")
Labels = dict[str, str]


class NodeCollector(Collector):
    """The metrics of one node. A figure that is unknown has no sample."""

    def __init__(
        self, health: NodeHealth, records: Sequence[Record], *, private: bool = False
    ) -> None:
        self._health = health
        # An attempt whose epilog is late would repeat the next one's labels, which is an error.
        latest = {record.job_id: record for record in sorted(records, key=lambda r: r.start)}
        self._jobs = [(record, _labels(record, _JOB_LABELS)) for record in latest.values()]
        for number, (_, labels) in enumerate(self._jobs if private else ()):
            labels.update(job_id=f"private-{number}", user="", account="", partition="")

    def collect(self) -> Iterator[Metric]:
        gpus = [
            (record, gpu, labels | {"gpu": str(number), "uuid": gpu.uuid})
            for record, labels in self._jobs
            for number, gpu in enumerate(record.gpus)
        ]
        fresh = [one for one in gpus if one[0].end >= self._health.time - STALE_S]
        for name, text, value_of, is_current in _GPU_METRICS:
            shown = fresh if is_current else gpus
            yield _metric(f"job_{name}", text, ((own, value_of(r, g)) for r, g, own in shown))
        facts = (own | {"model": gpu.name} | _labels(gpu, _GPU_FACTS) for _, gpu, own in gpus)
        yield _metric("job_gpu_info", "Each GPU of a job.", ((own, 1) for own in facts))
        for field, (name, text) in _JOB_METRICS.items():
            yield _metric(f"job_{name}", text, ((own, getattr(r, field)) for r, own in self._jobs))
        node = {"node": self._health.node}
        for field, (name, text) in _NODE_METRICS.items():
            yield _metric(f"node_{name}", text, [(node, getattr(self._health, field))])
        yield _metric("build_info", "The release.", [({"version": __version__}, 1)])


def _metric(name: str, text: str, samples: Iterable[tuple[Labels, float | None]]) -> Metric:
    kind = "counter" if name.endswith("_total") else "gauge"
    metric = Metric(f"gpuenergy_{name}".removesuffix("_total"), text, kind)
    for labels, value in samples:
        if value is not None:
            metric.add_sample(f"gpuenergy_{name}", labels, value)
    return metric


def _labels(source: Record | GpuRecord, names: Sequence[str]) -> Labels:
    values = {name: getattr(source, name) for name in names}
    return {name: str(v).lower() if isinstance(v, bool) else str(v) for name, v in values.items()}


@click.command()
@click.argument("directory", metavar="[DIR]", required=False, type=click.Path(path_type=Path))
@click.option("--node", help="Slurm's name for this node.  [default: from slurm.conf]")
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Replace this file at once, so that node_exporter never reads half of it.",
)
@click.option("--dashboard", is_flag=True, help="Give a Grafana dashboard for them instead.")
@click.option("--names", is_flag=True, help="Name users and jobs even if the records are private.")
def metrics(
    directory: Path | None, node: str | None, output: Path | None, dashboard: bool, names: bool
) -> None:
    """Print this node's running jobs and the health of its hooks, for Prometheus.

    Run it as root. DIR holds the hooks, and by default is found from slurm.conf.
    """
    text = _DASHBOARD.read_bytes() if dashboard else _exposition(directory, node, names)
    if not output:
        click.echo(text, nl=False)
        return
    try:
        # The folder is often a service's and we are root, so no user's link is followed.
        folder = open_folder(output.expanduser().parent)
        try:
            replace_file(Path(output.name), [text], mode=0o644, dir_fd=folder)
        finally:
            os.close(folder)
    except OSError as error:
        raise GpuEnergyError(f"Cannot write {output}: {error.strerror}.") from None


def _exposition(directory: Path | None, node: str | None, names: bool) -> bytes:
    config = load_for_measuring((directory or find_hooks_dir()) / CONFIG_NAME)
    node = local_node(config, node)
    private = not names and (config.readers != "everyone" or config.own_jobs)
    records = running_records(config, node)
    return generate_latest(NodeCollector(node_health(config, node), records, private=private))
