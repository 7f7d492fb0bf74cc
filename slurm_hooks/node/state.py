"""A node's state directory: its jobs, its locks, and the files that it could not read."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.notices import Notice
from gpuenergy_magic.system.clock import boot_id, now_s, wall_s
from gpuenergy_magic.system.files import lock

from ..site.config import Config, keep_as_last_good, load_for_measuring
from ..site.job_request import JobRequest, node_name
from ..site.safe_paths import make_trusted, require_trusted
from . import processes
from .hook_log import log
from .state_files import (
    CONFIRMED,
    JOB,
    JOB_FOLDERS,
    NOTE,
    PENDING_FOLDER,
    SAMPLER,
    UNREADABLE_FOLDER,
    Confirmation,
    JobState,
    Process,
    write_state,
)

T = TypeVar("T")
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
"""These errors say nothing about the file that was being read."""


@contextmanager
def locked(directory: Path, timeout_s: float) -> Iterator[None]:
    """Lock a directory itself, which leaves no file. A child forked meanwhile keeps the lock."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            lock(descriptor, timeout_s=timeout_s)
        except TimeoutError:
            raise TimeoutError(f"Another process holds the lock on {directory}.") from None
        yield
    finally:
        os.close(descriptor)


def node_names(state_dir: Path) -> list[str]:
    """Return the nodes that have anything in a state directory. Several slurmds may share one."""
    names = {path.parent.name for path in state_dir.glob(f"*/{PENDING_FOLDER}")}
    names |= {path.name.split(".", 2)[2] for path in NOTE.paths(state_dir, "*.*")}
    return sorted({node_name(name) for name in names})


def local_nodes(config_path: Path) -> "list[Node]":
    """Return the nodes that have state on this host: one, unless it runs several slurmds."""
    state_dir = Path(_load_config(config_path).state_dir)
    if state_dir.exists() and not os.access(state_dir, os.W_OK):
        raise GpuEnergyError(f"This user cannot write to {state_dir}. Run this as root.")
    return [Node(str(config_path), name) for name in node_names(state_dir)]


def _load_config(path: Path) -> Config:
    with suppress(FileNotFoundError):  # the last good one may take its place
        require_trusted(path)
    return load_for_measuring(path)


def _remove(folder: Path) -> None:
    import shutil  # it takes 3 ms, and most hooks remove nothing

    shutil.rmtree(folder, ignore_errors=True)


class Node:
    """One node's configuration and state. Making one creates the node's folders if need be."""

    def __init__(self, config_path: str, name: str) -> None:
        if not boot_id():
            raise GpuEnergyError("/proc gives no boot id, so a restart could go unseen.")
        self.config_path, self.name = config_path, name
        self.config = _load_config(Path(config_path))
        self.state_dir = Path(self.config.state_dir)
        self.directory = self.state_dir / name
        self.pending = self.directory / PENDING_FOLDER
        for path in (self.state_dir, self.directory, self.pending):
            make_trusted(path)
        keep_as_last_good(Path(config_path), self.config)
        self.timeout_s = 0.4 * self.config.time_limit_s
        """How long to wait for any one thing, so that there is time left to say what failed."""

    def reload_config(self) -> None:
        """Load changed settings, so that a sampler does not reopen records that the site closed."""
        with suppress(GpuEnergyError, OSError):  # the next hook logs it
            changed = _load_config(Path(self.config_path))
            self.config = replace(changed, state_dir=self.config.state_dir)

    def time_left_s(self, started_s: float) -> float:
        """Return how long a hook may still work. Its script stops it a little before the limit."""
        return started_s + 0.8 * self.config.time_limit_s - 0.3 - now_s()

    def log(self, message: str) -> None:
        log(self.config.state_dir, f"{self.name}: {message}")

    def warn(self, job: JobState, notice: Notice) -> None:
        """Add a warning to the log, and to a job, which the caller must save."""
        job.warn(notice)
        self.log(f"job {job.request.job_id}: {notice}")

    def lock(self) -> AbstractContextManager[None]:
        """Guard every job.json. This lock is never held during analysis or delivery."""
        return locked(self.directory, self.config.time_limit_s)

    def read(
        self, path: Path, decode: Callable[[bytes], T], *, part_of: Path | None = None
    ) -> T | None:
        """Return a state file's content, or None if it is missing or had to be set aside.

        part_of: a folder that is of no use without this file, and is set aside with it.
        """
        try:
            return decode(path.read_bytes())
        except FileNotFoundError:
            return None
        except (GpuEnergyError, OSError) as error:
            if isinstance(error, OSError) and error.errno in _OUT_OF_RESOURCES:
                raise
            self.set_aside(part_of or path, f"{path} cannot be used. {error}")
            return None

    def set_aside(self, path: Path, problem: str) -> None:
        """Move a file to `unreadable`, where it is kept and is in nobody's way, and log that."""
        make_trusted(directory := self.directory / UNREADABLE_FOLDER)
        in_subfolder = path.parent.parent == self.directory
        name = f"{path.parent.name}.{path.name}" if in_subfolder else path.name
        places = (directory / (f"{name}~{copy}" if copy else name) for copy in count())
        place = next(place for place in places if not os.path.lexists(place))
        with suppress(FileNotFoundError):  # another process was first
            path.rename(place)
            self.log(f"{problem} It is kept in {place}.")

    def unreadable(self, pattern: str) -> list[Path]:
        """Return what was set aside under a matching name. A job's files begin with its name."""
        return sorted((self.directory / UNREADABLE_FOLDER).glob(pattern))

    def new_job(self, request: JobRequest) -> JobState:
        since_1970_s, start_s = wall_s(), now_s()
        return JobState(
            name=f"{request.job_id}.{round(since_1970_s * 1e3)}",
            request=request,
            simulate=self.config.simulation(self.name),
            boot=boot_id(),
            wall_offset_s=since_1970_s - start_s,
            start_s=start_s,
            hook=Process.own(),
        )

    def folder(self, job: JobState) -> Path:
        return self.directory / job.name

    def save(self, job: JobState, *, durable: bool = True) -> None:
        write_state(JOB.path(self.folder(job)), job, durable=durable)

    def load(self, name: str) -> JobState | None:
        path = JOB.path(self.directory / name)

        def decode(content: bytes) -> JobState:
            require_trusted(path)
            return JOB.decode(content)

        return self.read(path, decode, part_of=path.parent)

    def load_unended(self, name: str) -> JobState | None:
        """Return a job, unless it has ended or gone."""
        job = self.load(name)
        return job if job and job.end_s is None else None

    def jobs(self) -> list[JobState]:
        """Return every job, oldest first. Hold the lock."""
        jobs = []
        for folder in list(self.directory.glob(JOB_FOLDERS)):
            try:
                job = self.load(folder.name)
            except OSError as error:
                self.log(f"{folder} was passed over. {error}")
                continue
            if job is not None:
                jobs.append(job)
            elif not os.path.lexists(JOB.path(folder)):
                _remove(folder)  # a killed hook left it half made
        return sorted(jobs, key=lambda job: job.offset_s() + job.start_s)

    def running_jobs(self) -> list[JobState]:
        return [job for job in self.jobs() if job.running]

    def forget(self, job: JobState) -> None:
        with self.lock():
            JOB.path(self.folder(job)).unlink(missing_ok=True)
            _remove(self.folder(job))

    def sampler(self, job: JobState) -> Process:
        """Return the job's sampler. If it has none, the process is not `alive`."""
        return self.read(SAMPLER.path(self.folder(job)), SAMPLER.decode) or Process(0, "")

    def start_sampler(self, name: str) -> bool:
        """Start a sampler for a running job that has none, and return whether one was started."""
        with self.lock():
            job = self.load_unended(name)
            if job is None or self.sampler(job).alive:
                return False
            module = f"{__package__}.job_sampler"
            sampler = Process.of(processes.start(module, self.config_path, self.name, name))
            try:
                write_state(SAMPLER.path(self.folder(job)), sampler)
            except OSError:
                sampler.stop(processes.KILL)  # nobody could find it, so hooks would start more
                raise
        return True

    def restart_samplers(self) -> int:
        """Give each running job a new sampler, which runs the installed code. Return their number.

        A sampler may be killed at any moment. The driver's buffer and counter cover the short gap.
        """
        with self.lock():
            jobs = self.running_jobs()
        restarted = 0
        for job in jobs:
            with self.lock():  # so that the old sampler is not in the middle of changing a limit
                self.sampler(job).stop(processes.KILL, self.timeout_s)
            restarted += self.start_sampler(job.name)
        return restarted

    def is_attended(self, job: JobState) -> bool:
        """Return whether a hook or a sampler is working on the job."""
        return job.hook.alive or self.sampler(job).alive

    def confirm(self, job: JobState, time_s: float, *, ended: bool = False) -> None:
        """Note that the job is known to have run until a time and, if it `ended`, no longer."""
        write_state(CONFIRMED.path(self.folder(job)), Confirmation(time_s, ended))

    def confirmation(self, job: JobState) -> Confirmation:
        """Return when the job was last known to run."""
        found = self.read(CONFIRMED.path(self.folder(job)), CONFIRMED.decode)
        return found or Confirmation(job.start_s)

    def confirm_by_epilog(self, job: JobState, time_s: float) -> None:
        """Take an unfinished epilog's time as the job's end, if the node never saw the job run.

        The epilog may be late, so any other sign gives a safer lower bound.
        """
        if self.confirmation(job) == Confirmation(job.start_s):
            self.confirm(job, time_s)
