"""The record of one job on one node, and where records lie. None is unknown.

The accounting directory:

    site.json                                   the site's factors; see `config.site_prices`
    site.<cluster>.json                         the same, as that cluster last wrote them
    jobs/<job id // 10000>/<YYYY-MM>.<cluster>.<node>.jsonl
    running/<job id>.<cluster>.<node>.jsonl     one provisional record, replaced as the job runs
    .nodes/<cluster>.<node>.json                the node's backlog and health
    .users/<uid>/                               with `own_jobs`, a copy of that user's records
    closed/<time>.jsonl                         the last records of a node that never came back
    closed/.invoice-<number>.json               the proof that a month was closed
    .invoices/<YYYY-MM>.json                    a closed month
    .acknowledged/<time>.json                   problems that an administrator has accepted

Each file has one writer, which is what makes appending safe on NFS. A job id leads to one folder,
and the month is that of the record's end, in UTC. A line is one record; the writer ends a torn line
before it adds the next. Any file of records may be gzipped or removed, and a late record then
starts a plain file beside the gzipped one. Readers of records skip names that start with a dot.

Records with one `id` are the same record: count it once, and prefer one that is not `running`.
One in `closed` is only a copy of a provisional record, so what its node says later replaces it.

Slurm reuses job ids. Take the records of one cluster and job id in order of `start`: a record
begins another job if its `uid` differs, if its `attempt` is lower, or if its attempt is the same
and either its node has been seen already or it starts over `REUSE_GAP_S` after all the others end.
A record of no length, with an `attempt` above 0, is from an epilog alone, which counts one too many
at a requeue. So the record after it may have the same attempt and node.
"""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import quote

import msgspec

from gpuenergy_magic.results.usage import EnergySource, PowerLimit, Usage

from ..site.gpu_mapping import Method

FORMAT = "gpuenergy-job"
VERSION = 1
NODES = ".nodes"
USERS = ".users"
CLOSED, INVOICES, ACKNOWLEDGED = "closed", ".invoices", ".acknowledged"
JOBS_PER_FOLDER = 10_000
CURVE_POINTS = 60
REUSE_GAP_S = 3600.0
STALE_S = 180.0
"""A provisional record is renewed every 30 s. One this old no longer tells what a GPU does."""


@dataclass(frozen=True, kw_only=True)
class GpuRecord(Usage):
    """One board. If it is `shared`, the energies are estimates of this job's share of it.

    Power, the curve and the other readings are always those of the whole board.
    """

    uuid: str
    name: str
    source: EnergySource | None = None
    mapping: Method = "assumed"
    """How Slurm's GPU number led to this board."""
    mapping_doubtful: bool = False
    shared: bool = False
    board_energy_j: float | None = None
    """What the whole board used meanwhile."""
    idle_s: float | None = None
    """Time for which the board was allocated, but its utilisation read 0."""
    idle_energy_j: float | None = None
    """The part of `energy_j` that was spent in `idle_s`."""
    power_w: float | None = None
    """The mean of the last seconds. Only a provisional record has it, and the next two."""
    idle_since: float | None = None
    """Seconds since 1970, if utilisation has read 0 ever since."""
    idle_since_energy_j: float | None = None
    job_limit_w: float | None = None
    """The power limit that the hooks set at the job's request."""
    power_limit_w: PowerLimit = field(default_factory=PowerLimit)
    """The times of its changes count from the record's `start`."""
    curve_w: list[int | None] = field(default_factory=list)
    """Mean power over equal steps from `start` to `end`, at most CURVE_POINTS of them."""
    warnings: list[str] = field(default_factory=list)
    warning_codes: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Record:
    format: str = FORMAT
    version: int = VERSION
    id: str
    cluster: str
    node: str
    node_count: int | None = None
    """All the job's nodes. One on which it had no GPU leaves no record."""
    job_id: int
    """Slurm's raw id, which each array task and each het component has for itself."""
    het_job_id: int | None = None
    attempt: int = 0
    """0 at first, and one more after each requeue."""
    user: str = ""
    uid: int | None = None
    account: str = ""
    partition: str = ""
    start: float
    """Seconds since 1970, as is `end`."""
    end: float
    running: bool = False
    """A provisional record: the job went on after `end`."""
    energy_j: float | None = None
    """The sum of what is known of the GPUs' energies."""
    uncertainty_j: float | None = None
    complete: bool = False
    """False if `energy_j` is a lower bound, as it is while the job runs."""
    unconfirmed_energy_j: float | None = None
    """With no epilog or a late one, what was sampled after `end`. It is charged to nobody."""
    cpu_energy_j: float | None = None
    """Of the node's CPU packages, if the job had it alone. Like DRAM's, it is not in `energy_j`."""
    dram_energy_j: float | None = None
    simulated: bool = False
    driver_version: str | None = None
    warnings: list[str] = field(default_factory=list)
    warning_codes: list[str] = field(default_factory=list)
    """One for each warning. A record that release 0.1.0 wrote has none."""
    gpus: list[GpuRecord] = field(default_factory=list)
    """Empty if the job had GPUs that could not be identified."""
    energy_curve: list[tuple[float, float, float]] = field(default_factory=list)
    """How `energy_j` grew, from (0, 0, 0) to the record's end. Empty before release 0.4.0.

    A point has the seconds since `start`, the joules until then, and the most joules by which the
    straight line from the previous point can be wrong.
    """
    step_times_s: list[float] = field(default_factory=list)
    """When the node saw a step begin or end, in seconds since `start`. Some may be missing."""


def record_id(cluster: str, node: str, job_name: str) -> str:
    """Return a record's id. `job_name` is its folder's name, so each attempt has its own."""
    return f"{cluster}/{node}/{job_name}"


def own_dir(accounting_dir: Path, uid: int) -> Path:
    """Return the folder of one user's copies, which is laid out as an accounting directory."""
    return accounting_dir / USERS / str(uid)


def job_folder(accounting_dir: Path, job_id: int) -> Path:
    return accounting_dir / "jobs" / str(job_id // JOBS_PER_FOLDER)


def record_path(accounting_dir: Path, record: Record) -> Path:
    month = time.strftime("%Y-%m", time.gmtime(record.end))
    name = f"{month}.{writer_name(record.cluster, record.node)}.jsonl"
    return job_folder(accounting_dir, record.job_id) / name


def running_path(accounting_dir: Path, record: Record) -> Path:
    name = f"{record.job_id}.{writer_name(record.cluster, record.node)}.jsonl"
    return accounting_dir / "running" / name


def writer_name(cluster: str, node: str) -> str:
    return f"{quote(cluster, safe='')}.{quote(node, safe='')}"


class NodeHealth(msgspec.Struct, frozen=True, kw_only=True):
    """What a node says of itself, so that a total can know of records that have not arrived.

    Times are seconds since 1970. It names no job and no user.
    """

    version: Literal[1] = 1
    cluster: str
    node: str
    time: float
    waiting_jobs: int = 0
    """Jobs that have ended, and whose records have not arrived."""
    oldest_waiting: float | None = None
    """When the first of them ended."""
    running_jobs: int = 0
    unsampled_jobs: int = 0
    """Running jobs that have lost their sampler."""
    unreadable_files: int = 0
    last_delivery: float | None = None
    last_problem: float | None = None
    """When the hooks last logged a problem."""
    config_mistake: str = ""
    """Why the node cannot use its configuration. The prices in `site.json` may then be outdated."""


def health_path(accounting_dir: Path, health: NodeHealth) -> Path:
    return accounting_dir / NODES / f"{writer_name(health.cluster, health.node)}.json"


def published_health(accounting_dir: Path) -> list[NodeHealth]:
    """Return what each node last published. A node that is cut off cannot say so here."""
    found = []
    with suppress(OSError):
        for path in sorted((accounting_dir / NODES).glob("[!.]*.json")):
            with suppress(OSError, ValueError, msgspec.DecodeError):
                found.append(msgspec.json.decode(path.read_bytes(), type=NodeHealth))
    return found
