"""What a node remembers while jobs run. Any writer may be killed, so files are replaced whole.

<state_dir>/<node>/<job id>.<start>/job.json       the job, its boards, and its end once known
                                    sampler.json   the sampler's process
                                    edge.*.json    a hook's readings, and the shares from then
                                    samples.jsonl  the sampler's recent readings
                                    tally.json     the sums of everything older
<state_dir>/<node>/pending/*.json                  records that await delivery
<state_dir>/epilog.<job id>.<node>                 the note of an epilog that has not finished
"""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Literal

import msgspec

from gpuenergy_magic.clock import now_s
from gpuenergy_magic.errors import GpuEnergyError

from ...allocation.gpu_mapping import HeldBoard
from ...allocation.job_request import JobRequest
from ...config import Config, load_config
from .hook_log import log
from .process_identity import Process, boot_id
from .trusted_paths import make_trusted, require_trusted

CUT_SHORT = "The record holds what was sampled until then."
"""How the warning of a job that was closed without its epilog ends."""


class JobState(msgspec.Struct, kw_only=True):
    """Times are seconds since the boot."""

    version: Literal[1] = 1
    name: str
    request: JobRequest
    simulate: str
    boot: str
    wall_offset_s: float
    start_s: float
    hook: Process
    """The last hook to work on this job."""
    end_s: float | None = None
    abandoned: bool = False
    """It was ended without its epilog."""
    driver_version: str | None = None
    gpus: list[HeldBoard] = []
    part_missing: bool = False
    displaces: list[str] = []
    """Jobs that held its boards when it came, and may or may not have been over."""
    warnings: list[str] = []


def write_whole(path: Path, content: bytes, *, durable: bool = False, mode: int = 0o600) -> None:
    temporary = path.with_name(f".{path.name}")
    try:
        with temporary.open("wb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def locked(directory: Path, timeout_s: float) -> Iterator[None]:
    """The lock is on the directory itself, so it leaves no file, and it ends with its holder."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        deadline_s = time.monotonic() + timeout_s
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline_s:
                    raise TimeoutError(f"Another process holds the lock on {directory}.") from None
                time.sleep(0.005)
        yield
    finally:
        os.close(descriptor)


class Node:
    def __init__(self, config_path: str, name: str) -> None:
        require_trusted(Path(config_path))
        self.config_path, self.name = config_path, name
        self.config: Config = load_config(Path(config_path))
        self.directory = Path(self.config.state_dir, name)
        self.pending = self.directory / "pending"
        for path in (self.directory.parent, self.directory, self.pending):
            make_trusted(path)
        self.patience_s = 0.4 * self.config.time_limit_s
        """How long to wait for any one thing, so that there is time left to say what failed."""

    def time_left_s(self, started_s: float) -> float:
        """The script stops a hook a little before the limit, and Python took time to start."""
        return started_s + 0.8 * self.config.time_limit_s - 0.3 - now_s()

    def log(self, message: str) -> None:
        log(self.config.state_dir, f"{self.name}: {message}")

    def warn(self, job: JobState, message: str) -> None:
        job.warnings.append(message)
        self.log(f"job {job.request.job_id}: {message}")

    def lock(self) -> AbstractContextManager[None]:
        """Guards every job.json. It is never held during analysis or delivery."""
        return locked(self.directory, self.config.time_limit_s)

    def new_job(self, request: JobRequest) -> JobState:
        wall_s, start_s = time.time(), now_s()
        return JobState(
            name=f"{request.job_id}.{round(wall_s * 1e3)}",
            request=request,
            simulate=self.config.simulation(self.name),
            boot=boot_id(),
            wall_offset_s=wall_s - start_s,
            start_s=start_s,
            hook=Process.of(os.getpid()),
        )

    def folder(self, job: JobState) -> Path:
        return self.directory / job.name

    def save(self, job: JobState) -> None:
        write_whole(self.folder(job) / "job.json", msgspec.json.encode(job), durable=True)

    def load(self, name: str) -> JobState | None:
        try:
            require_trusted(path := self.directory / name / "job.json")
            return msgspec.json.decode(path.read_bytes(), type=JobState)
        except FileNotFoundError:
            return None
        except (GpuEnergyError, msgspec.DecodeError) as error:
            self.log(f"The state of job {name} is refused. {error}")
            return None

    def jobs(self) -> list[JobState]:
        """Oldest first. Call it under the lock: it clears away folders with no usable job."""
        jobs = []
        for folder in self.directory.glob("[0-9]*.[0-9]*"):
            if job := self.load(folder.name):
                jobs.append(job)
            else:
                shutil.rmtree(folder, ignore_errors=True)
        return sorted(jobs, key=lambda job: job.wall_offset_s + job.start_s)

    def forget(self, job: JobState) -> None:
        with self.lock():
            (self.folder(job) / "job.json").unlink(missing_ok=True)
            shutil.rmtree(self.folder(job), ignore_errors=True)

    def sampler(self, job: JobState) -> Process:
        with suppress(OSError, msgspec.DecodeError):
            content = (self.folder(job) / "sampler.json").read_bytes()
            return msgspec.json.decode(content, type=Process)
        return Process(0, "")

    def attended(self, job: JobState) -> bool:
        return job.hook.alive or self.sampler(job).alive
