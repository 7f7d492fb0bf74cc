"""The prolog: note the job, take its boards and their first readings, and start its sampler."""

import os
import subprocess

from gpuenergy_magic.spawn import python_command

from ..allocation.job_request import JobRequest, read_request
from ..records.job_warnings import CutShort, JobWarning
from .board_sharing import abandon, begin, identify
from .driver_timeout import ask_driver
from .finish_jobs import reason_to_abandon
from .node_sweep import sweep
from .state.hook_log import describe
from .state.job_state import JobState
from .state.node_state import Node
from .state.process_identity import SAMPLER_NAME, Process
from .state.versioned_files import write_state

_INHERITED = ("HOME", "LD_LIBRARY_PATH", "OMP_NUM_THREADS", "XDG_CACHE_HOME")


def run(config_path: str, started_s: float) -> None:
    request = read_request(os.environ)
    if not request.numbers:
        return
    node = Node(config_path, request.node)
    job = _register(node, request)
    try:
        if not job.gpus:
            begin(node, job.name, ask_driver(lambda: identify(node, job), node.patience_s))
    except Exception as error:
        with node.lock():
            if current := node.load(job.name):
                node.warn(current, JobWarning.PROLOG_READ_FAILED(reason=describe(error)))
                node.save(current)
    _start_sampler(node, job.name)
    sweep(node, request, min(node.patience_s / 2, node.time_left_s(started_s)))


def _register(node: Node, request: JobRequest) -> JobState:
    """Save the job before the driver is touched, so that it gets a record whatever follows."""
    with node.lock():
        for old in node.jobs():
            if old.request.job_id != request.job_id or old.end_s is not None:
                continue
            if old.request == request and not reason_to_abandon(node, old):
                return old  # a prolog that was killed, and is being run again
            abandon(node, old, reason_to_abandon(node, old) or CutShort.JOB_BEGAN_AGAIN())
        job = node.new_job(request)
        node.folder(job).mkdir()
        node.save(job)
    return job


def _start_sampler(node: Node, name: str) -> None:
    with node.lock():
        job = node.load(name)
        if job is not None and job.end_s is None and not node.sampler(job).alive:
            write_state(node.folder(job) / SAMPLER_NAME, _spawn_sampler(node, name))


def _spawn_sampler(node: Node, name: str) -> Process:
    # slurmd waits for whoever holds the hook's output, and then kills its process group.
    sampler = subprocess.Popen(
        python_command(f"{__package__}.job_sampler", node.config_path, node.name, name),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={key: os.environ[key] for key in _INHERITED if key in os.environ},
        start_new_session=True,
    )
    return Process.of(sampler.pid)
