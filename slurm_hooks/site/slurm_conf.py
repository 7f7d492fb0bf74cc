"""Finding and reading slurm.conf, gres.conf and cgroup.conf, and the hooks that they name."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from glob import glob
from itertools import cycle
from pathlib import Path

MARK = b"`gpuenergy-slurm install` writes it"
"""Each of our scripts has these words in it."""
_USUAL_PATHS = ("/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf", "/usr/local/etc/slurm.conf")
_MAX_INCLUDE_DEPTH = 8
_GPU_ENTRY = re.compile(r"gpu(?::([^:]*?))??(?::no_consume)?(?::([0-9]{1,3}))?")
_IMPLY_ALLOC = {"alloc", "contain", "deferbatch", "forcerequeueonfail", "runinjob", "x11"}
_PAIR = re.compile(r'(\w+)\s*=\s*(?:"([^"]*)"|(\S*))')


class SlurmConf:
    """The settings of slurm.conf, or of a file beside it. A missing file has none.

    cluster: what %c stands for in an Include, unless the file itself gives ClusterName.
    """

    def __init__(self, path: str, cluster: str = "") -> None:
        self.path, self._cluster = path, cluster
        self.lines: list[dict[str, str]] = []
        """Each line's settings, with the keys in lower case."""
        self._read(Path(path), depth=0)

    @classmethod
    def of_host(cls) -> "SlurmConf":
        return cls(os.environ.get("SLURM_CONF") or next(filter(os.path.isfile, _USUAL_PATHS), ""))

    def _read(self, path: Path, depth: int) -> None:
        text = re.sub(r"(?<!\\)#.*", "", file_bytes(path).decode("utf-8-sig", errors="replace"))
        for line in re.sub(r"\\[ \t\r]*\n", "", text).splitlines():
            if included := re.fullmatch(r"\s*include\s+(\S+)\s*", line, re.IGNORECASE):
                if depth < _MAX_INCLUDE_DEPTH:
                    self._read(path.parent / included[1].replace("%c", self.cluster), depth + 1)
            elif pairs := _PAIR.findall(line):
                self.lines.append({key.lower(): quoted or plain for key, quoted, plain in pairs})

    def beside(self, name: str) -> "SlurmConf":
        return SlurmConf(self.path and str(Path(self.path).parent / name), self.cluster)

    def __getitem__(self, key: str) -> str:
        """Return the last value of a setting, or "" if it has none."""
        return _last(self.lines, key)

    def words(self, key: str) -> set[str]:
        """Return the entries of a setting that is a list, in lower case."""
        return set(self[key].lower().split(","))

    @property
    def cluster(self) -> str:
        return self["clustername"].lower() or self._cluster

    @property
    def has_slurmdbd(self) -> bool:
        return "slurmdbd" in self["accountingstoragetype"]

    @property
    def prolog_runs_on_every_node(self) -> bool:
        return bool(_IMPLY_ALLOC & self.words("prologflags"))

    def node(self, name: str) -> dict[str, str]:
        """Return a node's settings, with its defaults. A node that is not listed has none."""
        defaults: dict[str, str] = {}
        for line in self.lines:
            if line.get("nodename", "").upper() == "DEFAULT":
                defaults |= line
            elif name in expand(line.get("nodename", "")):
                return defaults | line
        return {}

    def nodes_on(self, host: str) -> list[str]:
        """Return the nodes that are on a host, given by its name without a domain."""
        found = []
        for line in (line for line in self.lines if "nodename" in line):
            hosts = expand(line.get("nodehostname", line["nodename"]))
            # Several nodes may be given one host.
            pairs = zip(expand(line["nodename"]), cycle(hosts))
            found += [node for node, own in pairs if own.partition(".")[0] == host]
        return found

    def scripts(self, key: str) -> list[Path]:
        """Return the files that a setting such as `prolog` names, in the order that they run.

        Links are resolved. Slurm runs the files of a glob in reverse order of name.
        """
        patterns = [str(Path(self.path).parent / line[key]) for line in self.lines if key in line]
        paths = (path for pattern in patterns for path in sorted(glob(pattern), reverse=True))
        return [Path(path).resolve() for path in paths]


class GresLayout:
    """How Slurm numbers a node's GPUs and hands them out."""

    def __init__(self, slurm_conf: SlurmConf, node: str) -> None:
        own, gres = slurm_conf.node(node), slurm_conf.beside("gres.conf").lines
        gres = [line for line in gres if node in expand(line.get("nodename", node))]
        own_lines = [line for line in gres if "nodename" in line]
        detector = (_last(own_lines, "autodetect") or _last(gres, "autodetect")).lower()
        self.detector = detector if detector in ("nvml", "nvidia", "full") else ""
        """AutoDetect, if it finds NVIDIA's GPUs."""
        self.files = list(_gpu_files(gres))
        """Each GPU's type and device file, in the order of gres.conf."""
        confined = slurm_conf.beside("cgroup.conf")["constraindevices"]
        self.confined = confined.lower() in ("yes", "true", "1")
        """Jobs can open only the devices that they were given."""
        names = ",".join([own.get("gres", ""), *(line.get("name", "") for line in gres)])
        divisible = bool(re.search(r"(^|,)(shard|mps)\b", names, re.IGNORECASE))
        self.divisible = divisible if divisible or own.get("gres") else None
        """The node offers shards or MPS. None if the files do not describe the node."""
        self.offered = _offered_gpus(own.get("gres", ""))
        """How many GPUs of each type slurm.conf gives the node, in its order. "" is any type."""
        self.cpus = _usable_cpus(own)
        """How many CPUs a job has if it leaves none for another job."""
        self.oversubscribed = any(map(_oversubscribes, slurm_conf.lines))
        """Some partition, or preemption, may give one CPU to several jobs."""
        spool_dir = slurm_conf["slurmdspooldir"] or "/var/spool/slurmd"
        self.spool_dir = spool_dir.replace("%n", node).replace("%h", host_name())
        """Where slurmd keeps a socket for each step that runs."""


def _last(lines: list[dict[str, str]], key: str) -> str:
    return next((line[key] for line in reversed(lines) if key in line), "")


def _gpu_files(gres: list[dict[str, str]]) -> Iterator[tuple[str, str]]:
    for line in gres:
        if line.get("name", "").lower() == "gpu":
            # A MIG instance takes one position, and lists its board's file first.
            found = [*expand(line.get("multiplefiles", ""))][:1] or expand(line.get("file", ""))
            yield from ((line.get("type", "").lower(), file) for file in found)


def _offered_gpus(gres: str) -> Counter[str]:
    offered: Counter[str] = Counter()
    for entry in re.sub(r"\(.*?\)", "", gres.lower()).split(","):
        if parts := _GPU_ENTRY.fullmatch(entry):
            offered[parts[1] or ""] += int(parts[2] or 1)
    return offered


def _usable_cpus(node: dict[str, str]) -> int | None:
    """Return the node's CPUs, less those that are kept for the system."""
    given = {key: int(value) for key, value in node.items() if value.isdecimal()}
    shape = ("boards", "sockets", "socketsperboard", "corespersocket", "threadspercore")
    factors = [given[key] for key in shape if key in given]
    cpus = given.get("cpus") or given.get("procs") or (math.prod(factors) if factors else None)
    kept = given.get("corespeccount", 0) * given.get("threadspercore", 1)
    if "cpuspeclist" in node:
        kept = len([*expand(f"[{node['cpuspeclist']}]")])
    return cpus and cpus - kept


def _oversubscribes(line: dict[str, str]) -> bool:
    if re.search("gang|suspend", line.get("preemptmode", ""), re.IGNORECASE):
        return True
    sharing = line.get("oversubscribe", line.get("shared", "")).lower()
    return sharing.startswith(("yes", "force")) and sharing != "force:1"


def expand(names: str) -> Iterator[str]:
    """Yield each name in a list such as `n[01-03,7],login`."""
    for name in re.findall(r"(?:[^,\[]|\[[^]]*\])+", names):
        parts = re.fullmatch(r"([^\[]*)\[([0-9,-]+)\](.*)", name)
        if parts is None:
            yield name
            continue
        ends = list(expand(parts[3])) or [""]
        for first, last in re.findall(r"([0-9]+)(?:-([0-9]+))?", parts[2]):
            for number in range(int(first), int(last or first) + 1):
                yield from (f"{parts[1]}{number:0{len(first)}d}{end}" for end in ends)


def host_name() -> str:
    return os.uname().nodename.partition(".")[0]


def find_hooks_dir() -> Path:
    """Return the folder of slurm.conf's Prolog if that is ours, or else /etc/gpuenergy."""
    scripts = SlurmConf.of_host().scripts("prolog")
    ours = (path.parent for path in scripts if MARK in file_bytes(path))
    return next(ours, Path("/etc/gpuenergy"))


def file_bytes(path: Path) -> bytes:
    """Return a plain file's content, or no bytes if it cannot be read."""
    with suppress(OSError):
        if path.is_file():
            return path.read_bytes()
    return b""
