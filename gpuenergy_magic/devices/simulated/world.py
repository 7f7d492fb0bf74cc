"""The state of a simulated host. It lives in a directory, so that processes can share it."""

import json
import math
import os
import re
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from ...errors import GpuEnergyError
from ...system.clock import boot_id, now_s
from ...system.files import user_directory
from .cards import MODELS, Card, Waveform

Fault = Literal["no_driver", "lost", "hang", "reload", "hot", "silent_buffer", "slow_limiter"]

MAX_GPUS = 16
_FOREVER_S = 1e12
_STALE_LOG_BYTES, _STALE_LOG_S = 1 << 19, 120


class World:
    """Simulated cards, and a log of what happened to them. Times are those of `clock.now_s`."""

    def __init__(self, log: Path, cards: Sequence[Card]) -> None:
        self.directory = log.parent
        self.cards = cards
        self.models = [card.built() for card in cards]
        self.lock = threading.RLock()
        """Hold it to read a waveform too, since reading works out the waveform's new steps."""
        self._log = str(log)
        self._reset()

    def _reset(self) -> None:
        self._read_bytes = 0
        self.waveforms = [Waveform(model) for model in self.models]
        self.requested_limits_w = [model.limit_w for model in self.models]
        self.contexts: list[dict[int, tuple[float, float]]] = [{} for _ in self.cards]
        self.faults: list[tuple[Fault, int | None, float, float]] = []

    @classmethod
    def create(cls, directory: Path, cards: Sequence[Card]) -> "World":
        """Make a world that GPUENERGY_SIMULATE=<directory> selects."""
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "cards.json").write_text(json.dumps(list(map(asdict, cards))))
        (directory / "events.jsonl").touch()
        return cls(directory / "events.jsonl", cards)

    @classmethod
    def open(cls, setting: str) -> "World":
        """Open what a setting names: a count, a model, `model:count`, or a world's directory."""
        if os.sep in setting and (listing := Path(setting, "cards.json")).is_file():
            cards = [Card(**card) for card in json.loads(listing.read_text())]
            return cls(listing.with_name("events.jsonl"), cards)
        text = "1" if setting.lower() in ("true", "yes", "on") else setting.lower()
        parts = re.fullmatch(r"(?:([a-z]\w*):?)?([0-9]{1,3})?", text)
        model, count = (parts[1] or "h100", int(parts[2] or 1)) if parts else ("", 0)
        if model not in MODELS or not 1 <= count <= MAX_GPUS:
            raise GpuEnergyError(
                f"Cannot simulate {setting!r}. Give a number of GPUs from 1 to {MAX_GPUS}, a model "
                f"({', '.join(MODELS)}) or both, as in a100:4."
            )
        return cls(_user_log(f"{model}-{count}"), [Card(model)] * count)

    def uuid(self, gpu: int) -> str:
        return f"GPU-{gpu:02x}51a7ed-0000-4000-8000-{gpu:012x}"

    def add_load(self, gpu: int, start_s: float, end_s: float, above_idle_w: float) -> None:
        self._append("load", gpu, start_s, end_s=end_s, power_w=above_idle_w)

    def add_context(self, gpu: int, pid: int, end_s: float = _FOREVER_S) -> None:
        """Show a process on a GPU, from now until it exits or `end_s` comes."""
        self._append("context", gpu, now_s(), end_s=end_s, pid=pid)

    def set_limit(self, gpu: int, requested_w: float, enforced_w: float | None = None) -> None:
        enforced_w = enforced_w or requested_w
        self._append("limit", gpu, now_s(), requested_w=requested_w, enforced_w=enforced_w)

    def add_fault(
        self,
        fault: Fault,
        gpu: int | None = None,
        start_s: float | None = None,
        end_s: float = _FOREVER_S,
    ) -> None:
        """Switch a fault on, for one GPU or all. A "reload" restarts the counter at `end_s`."""
        self._append(
            "fault", gpu, now_s() if start_s is None else start_s, end_s=end_s, fault=fault
        )

    def has_fault(self, fault: Fault, gpu: int | None, time_s: float) -> bool:
        return any(
            kind == fault and target in (None, gpu) and start_s <= time_s < end_s
            for kind, target, start_s, end_s in self.faults
        )

    def last_reload_s(self, time_s: float) -> float:
        ends_s = (end_s for kind, _, _, end_s in self.faults if kind == "reload")
        return max((end_s for end_s in ends_s if end_s <= time_s), default=-math.inf)

    def true_energy_j(self, gpu: int, start_s: float, end_s: float) -> float:
        with self.lock:
            self.refresh()
            return self.waveforms[gpu].energy_j(end_s) - self.waveforms[gpu].energy_j(start_s)

    def refresh(self) -> None:
        """Apply the events that any process has added to the log."""
        with self.lock:
            try:
                size = os.stat(self._log).st_size
            except FileNotFoundError:
                size = 0
            if size < self._read_bytes:
                self._reset()
            if size == self._read_bytes:
                return
            with open(self._log, "rb") as log:
                log.seek(self._read_bytes)
                lines = log.read().split(b"\n")[:-1]
            for line in lines:
                self._read_bytes += len(line) + 1
                self._apply(json.loads(line))

    def _apply(self, event: dict[str, Any]) -> None:
        gpu, start_s = event["gpu"], event["start_s"]
        if event["kind"] == "load":
            self.waveforms[gpu].add_change(start_s, event["power_w"])
            self.waveforms[gpu].add_change(event["end_s"], -event["power_w"])
        elif event["kind"] == "limit":
            self.requested_limits_w[gpu] = event["requested_w"]
            self.waveforms[gpu].add_change(start_s, 0.0, event["enforced_w"])
        elif event["kind"] == "context":
            self.contexts[gpu][event["pid"]] = (start_s, event["end_s"])
        else:
            self.faults.append((event["fault"], gpu, start_s, event["end_s"]))

    def _append(self, kind: str, gpu: int | None, start_s: float, **details: object) -> None:
        event = {"kind": kind, "gpu": gpu, "start_s": start_s, **details}
        with open(self._log, "ab", buffering=0) as log:
            log.write(json.dumps(event).encode() + b"\n")


def _writable_cache() -> Path:
    """Return the user's cache directory or, with no home to write in, a private temporary one."""
    with suppress(OSError):
        (cache := user_directory("cache")).mkdir(parents=True, exist_ok=True)
        return cache
    cache = Path(tempfile.gettempdir(), f"simulated-gpus-{os.geteuid()}")
    cache.mkdir(0o700, exist_ok=True)
    if cache.lstat().st_uid != os.geteuid():
        raise GpuEnergyError(f"{cache} is another user's. Set HOME or TMPDIR to simulate a GPU.")
    return cache


def _user_log(name: str) -> Path:
    """Return the log of a world that was named by its model. Each user and boot has its own."""
    boot = boot_id() or "boot"
    log = _writable_cache() / "simulated" / name / f"{boot}.jsonl"
    with suppress(OSError):
        log.parent.mkdir(parents=True, exist_ok=True)
        # Every process replays the log, so a long one that nobody uses starts afresh.
        state = log.stat()
        if state.st_size > _STALE_LOG_BYTES and time.time() - state.st_mtime > _STALE_LOG_S:
            log.unlink()
    return log
