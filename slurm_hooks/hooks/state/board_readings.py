"""Readings of boards, as the hooks and the sampler leave them in a job's folder."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from gpuenergy_magic.clock import now_s
from gpuenergy_magic.meters.protocol import Backend, LimitState, MeterError, Pace, Source, Status

from .node_state import write_whole

PACE = Pace(drain_s=1.0, poll_s=0.25, status_s=1.0, counter_s=30.0)
PACE_WITHOUT_COUNTER = replace(PACE, poll_s=0.1)
SAMPLES_NAME = "samples.jsonl"


class BoardReadings(msgspec.Struct, omit_defaults=True):
    """Some readings of one board, each with its time first. It is a `Sink`."""

    uuid: str
    source: Source | None = None
    powers: list[tuple[float, float]] = []
    statuses: list[tuple[float, list[float | None]]] = []
    counters: list[tuple[float, float, int]] = []
    limits: list[tuple[float, LimitState]] = []
    losses: list[tuple[float, str]] = []

    def power(self, source: Source, samples: list[tuple[float, float]]) -> None:
        self.source = source
        self.powers += samples

    def status(self, time_s: float, status: Status) -> None:
        self.statuses.append((time_s, list(status)))

    def counter(self, time_s: float, energy_j: float, epoch: int) -> None:
        self.counters.append((time_s, energy_j, epoch))

    def limit(self, time_s: float, state: LimitState) -> None:
        self.limits.append((time_s, state))

    def lost(self, time_s: float, message: str) -> None:
        self.losses.append((time_s, message))

    @property
    def streams(self) -> tuple[list, ...]:  # type: ignore[type-arg]
        return self.powers, self.statuses, self.counters, self.limits, self.losses

    def extend(self, other: "BoardReadings") -> None:
        self.source = self.source or other.source
        for mine, theirs in zip(self.streams, other.streams, strict=True):
            mine += theirs

    def drop_before(self, time_s: float) -> None:
        """Forget old readings, except the power limit that is still in force."""
        in_force = [row for row in self.limits if row[0] < time_s][-1:]
        for stream in self.streams:
            stream[:] = [row for row in stream if row[0] >= time_s]
        self.limits[:0] = in_force


class Edge(msgspec.Struct):
    """A moment at which a job came to some boards or left them."""

    time_s: float
    readings: list[BoardReadings]
    shares: dict[str, float] = {}
    """For each board, the part of its energy that is this job's from now on."""
    crowded: list[str] = []
    """The boards that another job holds too."""


def read_once(backend: Backend, uuids: Iterable[str]) -> list[BoardReadings]:
    """The counter, the limits, the status and the last seconds of power."""
    found = [BoardReadings(uuid) for uuid in uuids]
    for readings in found:
        try:
            meter = backend.open_meter(readings.uuid, PACE)
            readings.source = meter.source
            meter.step(readings)
        except MeterError as error:
            readings.lost(now_s(), str(error))
    return found


def edge_path(folder: Path, edge: Edge) -> Path:
    return folder / f"edge.{edge.time_s:.6f}.json"


def save_edge(folder: Path, edge: Edge) -> None:
    write_whole(edge_path(folder, edge), msgspec.json.encode(edge))


def load_edges(folder: Path) -> list[Edge]:
    edges = []
    for path in folder.glob("edge.*.json"):
        with suppress(OSError, msgspec.DecodeError):
            edges.append(msgspec.json.decode(path.read_bytes(), type=Edge))
    return sorted(edges, key=lambda edge: edge.time_s)


def load_samples(folder: Path) -> list[BoardReadings]:
    """A line that a kill or a full disk cut short becomes a gap."""
    decoder, found = msgspec.json.Decoder(BoardReadings), []
    with suppress(FileNotFoundError):
        for line in (folder / SAMPLES_NAME).read_bytes().splitlines():
            try:
                found.append(decoder.decode(line))
            except msgspec.DecodeError:
                continue
    return found


def by_board(pieces: Iterable[BoardReadings]) -> dict[str, BoardReadings]:
    """All of each board's readings, in order of time."""
    boards: dict[str, BoardReadings] = {}
    for piece in pieces:
        if piece.uuid not in boards:
            boards[piece.uuid] = BoardReadings(piece.uuid)
        boards[piece.uuid].extend(piece)
    for board in boards.values():
        for stream in board.streams:
            stream.sort(key=lambda row: row[0])
    return boards
