"""What one rank has measured, how that reaches the other ranks, and what it all adds up to."""

import logging
import math
import socket
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import msgspec
import numpy as np

from ..measurement import Measurement, recording_of
from ..results.combine import combine
from ..results.counts import first_work
from ..results.result import GpuResult, Result, Series
from ..results.usage import known_sum
from ..system.clock import now_s, sleep, wall_s

Figures = dict[str, Any]
"""What loggers get, such as `gpu_energy_j`. What is unknown is left out.

A checkpoint holds them too, with the "unit" of `gpu_work`.
"""
Position = tuple[int, int]
"""How far a rank has come: its step, and the number of evaluations since that step."""
_Body = TypeVar("_Body")

_NO_SERIES = Series.of_power(np.empty(0), np.empty(0))
_POLL_S = 0.002


@contextmanager
def never_raises() -> Iterator[None]:
    """Turn a failure of ours into a warning, so that training goes on. Also a decorator."""
    try:
        yield
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        _warn_once(f"failed, and training goes on without some figures. {problem}")


@cache
def _warn_once(sentence: str) -> None:
    logging.getLogger("gpuenergy").warning("gpuenergy: EnergyCallback %s", sentence)


class RankReport(msgspec.Struct, kw_only=True):
    """The defaults describe a rank that is not measured."""

    id: str | None = None
    host: str | None = None
    started_unix_s: float | None = None
    duration_s: float = 0.0
    lag_s: float = 0.0
    """The time from `duration_s` to the end of the latest step or evaluation, if that is later."""
    energies_j: dict[str, float] = {}
    powers_w: dict[str, float] = {}
    later_uuids: set[str] = set()
    """The GPUs that the rank has begun to use since it chose which to measure."""
    counts: dict[str, float] = {}
    complete: bool = False
    simulated: bool = False

    @property
    def lag_is_known(self) -> bool:
        """Whether the energy of `lag_s` can be estimated."""
        return not self.lag_s or self.energies_j.keys() <= self.powers_w.keys()

    def as_result(self, *, with_lag: bool) -> Result:
        """`with_lag` adds the time that the sensors have not shown yet, at the latest power."""
        lag_s, gpus = self.lag_s if with_lag else 0.0, []
        for uuid, shown_j in self.energies_j.items():
            used_j = shown_j + lag_s * self.powers_w.get(uuid, 0.0)
            gpus.append(
                GpuResult(uuid=uuid, name="", energy_j=used_j, complete=True, series=_NO_SERIES)
            )
        return Result(
            id=self.id,
            host=self.host,
            started_unix_s=self.started_unix_s,
            duration_s=self.duration_s + lag_s,
            energy_j=known_sum(gpu.energy_j for gpu in gpus),
            gpus=gpus,
            work=first_work(self.counts),
            counts=self.counts,
            complete=self.complete and (self.lag_is_known or not with_lag),
            simulated=self.simulated,
        )


def report_of(measurement: Measurement, worked_until_s: float) -> RankReport:
    """Return a measurement's figures so far, or its final figures once it has stopped."""
    window = recording_of(measurement)
    report = RankReport(id=window.id, host=socket.gethostname())
    assert window.start_s is not None
    report.started_unix_s = wall_s() - (now_s() - window.start_s)
    if window.end_s is not None:
        report.duration_s, report.complete = measurement.duration_s, bool(measurement.complete)
        report.energies_j = _known({gpu.uuid: gpu.energy_j for gpu in measurement.gpus})
        report.counts, report.simulated = measurement.counts, measurement.simulated
    elif so_far := window.so_far():
        report.duration_s = float(so_far.duration_s)
        report.complete = bool(so_far.complete and window.marks.complete)
        report.energies_j, report.powers_w = _known(so_far.energies_j), _known(so_far.powers_w)
        report.counts, report.simulated = window.marks.counts(), window.simulated
        report.lag_s = max(float(worked_until_s - window.start_s) - report.duration_s, 0.0)
    return report


def _known(values: Mapping[str, float | None]) -> dict[str, float]:
    return {uuid: float(x) for uuid, x in values.items() if not (x is None or math.isnan(x))}


def add_up(reports: Sequence[RankReport], earlier: Figures, *, for_checkpoint: bool) -> Figures:
    """Return the figures of all ranks together, on top of the `earlier` ones of a checkpoint."""
    # A resumed run keeps its unit, whichever it counts first. Release 0.3.0 saved no unit.
    unit = earlier.get("unit") or next((name for one in reports for name in one.counts), "units")
    if earlier:
        reports = [*reports, _before_resume(earlier, unit)]
    total = combine(report.as_result(with_lag=for_checkpoint) for report in reports)
    if total.energy_j is None:
        return {}
    measured = {uuid for report in reports for uuid in report.energies_j}
    if missed := {uuid for report in reports for uuid in report.later_uuids} - measured:
        _warn_once("misses a GPU that came into use after training began. Name it in gpus=.")
    powers_w = {(one.host, uuid): w for one in reports for uuid, w in one.powers_w.items()}
    work = total.counts.get(unit) or None
    figures = {
        "gpu_energy_j": total.energy_j,
        "gpu_power_w": sum(powers_w.values()) if powers_w else None,
        "gpu_work": work,
        "gpu_energy_per_unit_j": work and total.energy_j / work,
        "gpu_complete": total.complete and not missed,
        "gpu_simulated": total.simulated or None,
    }
    known = {name: float(value) for name, value in figures.items() if value is not None}
    return known | {"unit": unit} if for_checkpoint and work else known


def _before_resume(figures: Figures, unit: str) -> RankReport:
    """A checkpoint names no board and no time, so it overlaps nothing."""
    return RankReport(
        duration_s=1.0,
        energies_j=_known({"before the resume": figures.get("gpu_energy_j")}),
        counts=_known({unit: figures.get("gpu_work")}),
        complete=bool(figures.get("gpu_complete")),
        simulated=bool(figures.get("gpu_simulated")),
    )


class RankExchange:
    """Passes on the latest message of each sender, for one training run. Every wait has a limit.

    It uses the key-value store of PyTorch's process group. A collective would hang or crash
    training whenever one rank did not take part in it. With no store, nothing arrives.
    """

    def __init__(self, store: Any = None, rank: int = 0) -> None:
        self.position: Position = (0, 0)
        self._store = store
        self._heard: set[str] = set()
        self._overdue: set[str] = set()
        # The store outlives a training run, and under torchrun a restart too. So each rank numbers
        # its runs, and skips the numbers of runs that other ranks have made without it.
        while store is not None:
            self._number = store.add(f"gpuenergy/runs/{rank}", 1)
            if not store.check([self._key("used")]):
                break

    def send(self, sender: str, body: object) -> None:
        if self._store is not None:
            with self._using_store():
                self._store.set(self._key(sender), msgspec.json.encode((self.position, body)))

    def receive(
        self, senders: Iterable[str], kind: type[_Body], timeout_s: float
    ) -> tuple[list[_Body], bool]:
        """Return the senders' latest messages, and whether they have all reached our position.

        A sender that missed a time limit is not waited for again until it has caught up.
        """
        latest: dict[str, _Body] = {}
        behind, deadline_s = set(senders), now_s() + timeout_s
        while self._store is not None:
            with self._using_store():
                for name, message in self._read(behind):
                    position, body = msgspec.json.decode(message, type=tuple[Position, msgspec.Raw])
                    latest[name] = msgspec.json.decode(body, type=kind)
                    if position >= self.position:
                        behind.remove(name)
                        self._overdue.discard(name)
            if behind <= self._overdue or now_s() >= deadline_s:
                break
            sleep(_POLL_S)
        self._overdue |= behind
        return list(latest.values()), not behind

    def mark_used(self) -> None:
        """Keep a rank that took no part in this run from taking its number later."""
        self.send("used", None)

    def forgive_delays(self) -> None:
        """Wait again for senders that were late. Those that never sent anything stay overdue."""
        self._overdue -= self._heard

    def close(self) -> None:
        self._store = None

    def _read(self, senders: set[str]) -> Iterable[tuple[str, bytes]]:
        # Getting a key that does not exist would block.
        self._heard |= {one for one in senders - self._heard if self._store.check([self._key(one)])}
        names = sorted(senders & self._heard)
        values = self._store.multi_get([self._key(name) for name in names]) if names else []
        return zip(names, map(bytes, values), strict=True)

    def _key(self, sender: str) -> str:
        return f"gpuenergy/{self._number}/{sender}"

    @contextmanager
    def _using_store(self) -> Iterator[None]:
        """A store that has failed is not tried again, since each try may be slow."""
        with never_raises():
            try:
                yield
            except Exception:
                self.close()
                raise
