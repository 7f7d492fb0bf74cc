"""What slurm.conf, gres.conf and cgroup.conf say of one node's GPUs."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

_MAX_INCLUDE_DEPTH = 8
_GPU_COUNT = re.compile(r"(?i)(?:^|,)gpu(?::[^:,(]*)*?:([0-9]{1,3})(?=$|[,(])")
_PAIR = re.compile(r'(\w+)\s*=\s*(?:"([^"]*)"|(\S*))')


@dataclass(frozen=True)
class GresLayout:
    """How Slurm numbers a node's GPUs and hands them out."""

    autodetect: bool = False
    files: list[str] = field(default_factory=list)
    """The device file at each position."""
    confined: bool = False
    """Jobs can open only the devices that they were given."""
    divisible: bool | None = None
    """The node offers shards or MPS. None if the files do not describe the node."""
    offered_gpus: int = 0
    """How many slurm.conf says that the node has."""


def expand(names: str) -> Iterator[str]:
    """Each name in a list such as `n[01-03,7],login`."""
    for name in re.findall(r"(?:[^,\[]|\[[^]]*\])+", names):
        parts = re.fullmatch(r"([^\[]*)\[([0-9,-]+)\](.*)", name)
        if parts is None:
            yield name
            continue
        ends = list(expand(parts[3])) or [""]
        for first, last in re.findall(r"([0-9]+)(?:-([0-9]+))?", parts[2]):
            for number in range(int(first), int(last or first) + 1):
                yield from (f"{parts[1]}{number:0{len(first)}d}{end}" for end in ends)


def read_lines(path: Path, depth: int = 0) -> list[dict[str, str]]:
    """Each line's settings, with the keys in lower case. A missing file has none."""
    lines: list[dict[str, str]] = []
    with suppress(OSError):
        text = re.sub(r"(?<!\\)#.*", "", path.read_text(encoding="utf-8-sig", errors="replace"))
        for line in re.sub(r"\\[ \t]*\n", "", text).splitlines():
            if included := re.fullmatch(r"\s*include\s+(\S+)\s*", line, re.IGNORECASE):
                if depth < _MAX_INCLUDE_DEPTH:
                    lines += read_lines(path.parent / included[1], depth + 1)
            elif pairs := _PAIR.findall(line):
                lines.append({key.lower(): quoted or plain for key, quoted, plain in pairs})
    return lines


def setting(lines: list[dict[str, str]], key: str) -> str:
    return next((line[key] for line in reversed(lines) if key in line), "")


def read_layout(slurm_conf: str, node: str) -> GresLayout:
    if not slurm_conf:
        return GresLayout()
    path = Path(slurm_conf)
    gres = read_lines(path.with_name("gres.conf"))
    gres = [line for line in gres if node in expand(line.get("nodename", node))]
    files: list[str] = []
    for line in gres:
        if line.get("name", "").lower() == "gpu":
            # A MIG instance takes one position, and lists its board's file first.
            files += [*expand(line.get("multiplefiles", ""))][:1] or expand(line.get("file", ""))
    own_lines = [line for line in gres if "nodename" in line]
    detector = setting(own_lines, "autodetect") or setting(gres, "autodetect")
    offered = _node_gres(read_lines(path), node)
    names = ",".join([offered or "", *(line.get("name", "") for line in gres)])
    divisible = bool(re.search(r"(^|,)(shard|mps)\b", names, re.IGNORECASE))
    confined = setting(read_lines(path.with_name("cgroup.conf")), "constraindevices")
    return GresLayout(
        autodetect=detector.lower() in ("nvml", "nvidia"),
        files=files,
        confined=confined.lower() in ("yes", "true", "1"),
        divisible=divisible if divisible or offered else None,
        offered_gpus=sum(map(int, _GPU_COUNT.findall(offered or ""))),
    )


def _node_gres(lines: list[dict[str, str]], node: str) -> str | None:
    default = None
    for line in lines:
        if line.get("nodename", "").upper() == "DEFAULT":
            default = line.get("gres", default)
        elif node in expand(line.get("nodename", "")):
            return line.get("gres", default)
    return None
