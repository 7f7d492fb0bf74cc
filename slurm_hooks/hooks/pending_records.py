"""Getting records to the accounting directory, which may be gone or may never answer.

A child process does the writing, so that it can be another user and can be left behind. It
inherits the lock on the pending records, so a node has one writer even if that one is stuck.
"""

import os
import select
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import msgspec

from gpuenergy_magic.clock import now_s
from gpuenergy_magic.errors import GpuEnergyError

from ..config import Config
from ..records.accounting_dir import AccountingDir
from ..records.job_record import Record
from .state.hook_log import describe
from .state.node_state import Node, locked, write_whole

_BATCH = 100


class Parcel(msgspec.Struct):
    record: Record
    unless_known: bool = False
    """It comes from an epilog that found no state, which may be a repeat."""


class Writer:
    """Does tasks in order in a child, which sends a dot for each, or else why it failed."""

    def __init__(self, config: Config, tasks: Sequence[Callable[[AccountingDir], object]]) -> None:
        self._count, self._heard = len(tasks), b""
        self._pipe, sending = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                store = AccountingDir(config)
                for task in tasks:
                    task(store)
                    os.write(sending, b".")
            except Exception as error:
                os.write(sending, f" {describe(error)}".encode(errors="replace"))
            finally:
                os._exit(0)
        os.close(sending)

    def finish(self, timeout_s: float) -> tuple[int, str]:
        """How many tasks were done, and what kept the next from it."""
        self._listen(timeout_s)
        os.kill(self._pid, signal.SIGKILL)
        # Without a moment to die it stays a zombie, and a long stall would give a sampler many.
        os.waitpid(self._pid, 0 if self._listen(0.1) else os.WNOHANG)
        os.close(self._pipe)
        dots, _, problem = self._heard.decode(errors="replace").partition(" ")
        return len(dots), "" if len(dots) == self._count else problem or "It did not answer."

    def _listen(self, timeout_s: float) -> bool:
        """Whether the child has ended."""
        deadline_s = now_s() + timeout_s
        while select.select([self._pipe], [], [], max(deadline_s - now_s(), 0))[0]:
            if not (piece := os.read(self._pipe, 4096)):
                return True
            self._heard += piece
        return False


def post(node: Node, name: str, parcel: Parcel) -> None:
    """Put a record where it survives a reboot. If the node's disk is full, deliver it at once."""
    try:
        write_whole(node.pending / f"{name}.json", msgspec.json.encode(parcel), durable=True)
    except OSError as error:
        node.log(f"The record of job {parcel.record.job_id} could not be kept here. {error}")
        with locked(node.pending, node.patience_s / 2):
            if not _send(node, [parcel], node.patience_s / 2):
                raise GpuEnergyError("Nor could it be delivered.") from None


def deliver(node: Node, timeout_s: float) -> bool:
    """Whether nothing is left waiting."""
    deadline_s = now_s() + timeout_s
    with suppress(TimeoutError), locked(node.pending, timeout_s):
        for torn in node.pending.glob(".*"):
            with suppress(FileNotFoundError):
                if time.time() - torn.stat().st_mtime > node.config.time_limit_s:
                    torn.unlink()
        while now_s() < deadline_s:
            # Oldest first, so that a repeated epilog finds the record that it repeats.
            paths = sorted(node.pending.glob("[0-9]*.json"), key=lambda path: path.suffixes)
            parcels = {}
            for path in paths[:_BATCH]:
                try:
                    parcels[path] = msgspec.json.decode(path.read_bytes(), type=Parcel)
                except msgspec.DecodeError as error:
                    node.log(f"{path} is damaged, and was set aside: {error}.")
                    path.rename(path.with_suffix(".damaged"))
            done = _send(node, list(parcels.values()), deadline_s - now_s()) if parcels else 0
            for path in list(parcels)[:done]:
                path.unlink()
            if done < len(parcels) or not paths:
                return not paths
    return False


def _send(node: Node, parcels: list[Parcel], timeout_s: float) -> int:
    def add(parcel: Parcel) -> Callable[[AccountingDir], None]:
        return lambda store: store.add(parcel.record, unless_known=parcel.unless_known)

    clusters = {parcel.record.cluster for parcel in parcels}
    tasks = [*map(add, parcels), lambda store: store.prepare(node.config_path, clusters)]
    done, problem = Writer(node.config, tasks).finish(max(timeout_s, 0.2))
    if done < len(parcels):
        node.log(f"Records wait on this node for {node.config.accounting_dir}. {problem}")
    return min(done, len(parcels))
