"""Programs drawn at random: each figure is the truth, or says that it is a lower bound.

A program has up to three ranks of three threads each, on two simulated boards. They measure,
label, count, log, save and add up in any order, and are killed and resumed. `tests/drawn` has the
processes, the truth and the checks. A failure prints the program.

TEST_PROGRAMS=2000 draws more programs, and TEST_SEED draws others. TEST_SHRINK=1 shortens a failing
program, which can take an hour.
"""

import itertools
import os
import pkgutil
import shutil
import sys
from dataclasses import dataclass, replace
from importlib import import_module
from math import inf

import pytest
from hypothesis import HealthCheck, Phase, note, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import gpuenergy_magic as ge
from gpuenergy_magic.devices.simulated.cards import Card
from tests.drawn import checks, truth
from tests.drawn.ranks import MAIN, Job
from tests.drawn.truth import GPU_COUNT, Claim, Process, Run, Use

PROGRAMS = int(os.environ.get("TEST_PROGRAMS", 0))
SHRINK = bool(os.environ.get("TEST_SHRINK"))

ranks = st.sampled_from([0, 0, 1, 2])
threads = st.sampled_from([MAIN, MAIN, "thread 1", "thread 2"])
boards = st.integers(0, GPU_COUNT - 1)
named_gpus = st.sampled_from([[0], [1], [0, 1]])
log_names = st.sampled_from([None, "a.log", "a.log", "b.log"])
labels = st.sampled_from(["train", "eval", "save"])
durations_s = st.sampled_from([0.7, 0.13, 1.9, 4.3])
levels = st.sampled_from([1.0, 0.4])
mostly = st.sampled_from([True, True, False])
picks = st.integers(0, 11)
"""A place in a list of what exists at that step, counted round from the newest."""


def pick(items, place):
    return items[-1 - place % len(items)]


@dataclass(frozen=True)
class Source:
    """A result. `total` is given its `inputs`: the result itself, or the files that it is from."""

    name: str
    result: object
    inputs: list
    claims: list[Claim]


class Program(RuleBasedStateMachine):
    def __init__(self, fake_clock, simulate, monkeypatch, tmp_path_factory, verdicts):
        """`verdicts` collects, for each result, whether its 95% interval held the truth."""
        super().__init__()
        self.verdicts = verdicts
        self.world = simulate(*[Card()] * GPU_COUNT)
        self.folder = tmp_path_factory.mktemp("program")
        for name in ("XDG_CACHE_HOME", "XDG_STATE_HOME"):  # so that no program learns from another
            monkeypatch.setenv(name, str(self.folder / name))
        self.job = Job(fake_clock, self.folder)
        self.processes, self.runs, self.unread, self.sources = {}, [], [], []
        self.rotated = {"a.log": [], "b.log": []}
        self.counted_s, self.uses = {}, []
        self.numbers = itertools.count(1)

    def process(self, rank):
        return self.processes.setdefault(rank, Process(rank, self.uses))

    def open_runs(self):
        return [run for run in self.runs if run in run.process.open_runs()]

    def logs(self):
        return sorted({run.log for run in self.runs if run.log})

    def new_path(self, suffix):
        return self.folder / f"file{next(self.numbers)}{suffix}"

    # Measuring

    @initialize(gpus=st.none() | named_gpus, log=log_names, first_gpu=st.none() | boards)
    def begin(self, gpus, log, first_gpu):
        self.start(0, MAIN, gpus, log)
        if gpus is None and first_gpu is not None:
            self.load_data_then_step(0, first_gpu)

    @rule(rank=ranks, thread=threads, gpus=st.none() | named_gpus, log=log_names)
    def start(self, rank, thread, gpus, log):
        run = self.new_run(rank, thread, gpus=gpus, log=log)
        path = log and str(self.folder / log)
        self.job.do(rank, thread, "start", run.name, gpus=gpus, log=path)
        run.start_s = self.job.time_s

    @rule(places=st.lists(st.tuples(ranks, threads), min_size=1, max_size=3), gpus=named_gpus)
    def start_shares(self, places, gpus):
        for rank, thread in places:
            run = self.new_run(rank, thread, gpus=gpus, share=True)
            self.job.do(rank, thread, "start", run.name, gpus=gpus, share=True)
            run.start_s = self.job.time_s

    @rule(rank=ranks, thread=threads)
    def start_cell(self, rank, thread):
        run = self.new_run(rank, thread, cell=True)
        self.job.do(rank, thread, "start_cell", run.name)
        run.start_s = self.job.time_s

    def new_run(self, rank, thread, **kind):
        run = Run(f"m{len(self.runs)}", self.process(rank), thread, self.job.time_s, **kind)
        run.process.runs.append(run)
        self.runs.append(run)
        return run

    @precondition(open_runs)
    @rule(place=picks, wait=st.booleans())
    def stop(self, place, wait):
        run = pick(self.open_runs(), place)
        self.job.do(run.process.rank, run.thread, "stop", run.name)
        run.end_s = self.job.began_s
        self.unread.append(run)
        if run.cell:
            self.check_session(run.process)
        if wait:
            self.collect()

    # Working

    @precondition(open_runs)
    @rule(place=picks, label=st.none() | labels, gpu=boards, duration_s=durations_s, level=levels)
    def step(self, place, label, gpu, duration_s, level):
        """A step of training, on a thread that is measuring."""
        run = pick(self.open_runs(), place)
        if label:
            self.label(run.process.rank, run.thread, label)
        self.burn(run.process.rank, run.thread, None, gpu, duration_s, level)
        self.count(run.process.rank, run.thread)

    @precondition(open_runs)
    @rule(place=picks, gpu=boards)
    def load_data_then_step(self, place, gpu):
        """Until its first step, a program with no `gpus=` may be on any board."""
        self.idle(8.0)
        self.read(place)
        self.step(place, None, gpu, 0.7, 0.4)
        self.idle(1.0)
        self.read(place)

    @rule(rank=ranks, thread=threads, text=labels)
    def label(self, rank, thread, text):
        self.job.do(rank, thread, "label", text)
        for run in self.process(rank).receivers(thread):
            run.labels.append((self.job.time_s, text))

    @rule(
        rank=ranks,
        thread=threads,
        block=st.none() | labels,
        gpu=boards,
        duration_s=durations_s,
        level=levels,
    )
    def burn(self, rank, thread, block, gpu, duration_s, level):
        """Load a board, inside a `with ge.label(block)` if that is given."""
        self.job.do(rank, thread, "burn", duration_s, level, gpu, block)
        start_s, process = self.job.began_s, self.process(rank)
        if not any((use.process, use.gpu, use.end_s) == (process, gpu, inf) for use in self.uses):
            self.uses.append(Use(process, gpu, start_s))
        for run in process.receivers(thread) if block else ():
            run.labels += [(start_s, block), (self.job.time_s, run.label_at(start_s))]

    @rule(rank=ranks, thread=threads)
    def count(self, rank, thread):
        amount = 2 ** len(self.counted_s)
        self.job.do(rank, thread, "count", amount)
        self.note_count(amount, self.process(rank).receivers(thread))

    def parents(self):
        return [run for run in self.open_runs() if run.process.may_have_workers()]

    @precondition(parents)
    @rule(place=picks)
    def count_in_worker(self, place):
        run, amount = pick(self.parents(), place), 2 ** len(self.counted_s)
        self.job.do(run.process.rank, run.thread, "count_in_worker", amount)
        self.note_worker_count(amount, run)

    @precondition(parents)
    @rule(place=picks, gpu=boards, duration_s=durations_s, measures=st.booleans(), log=log_names)
    def work_in_child(self, place, gpu, duration_s, measures, log):
        """A child uses a board. If it measures too, it is like a script under `gpuenergy run`."""
        parent, amount = pick(self.parents(), place), 2 ** len(self.counted_s)
        process, options = parent.process, {"gpus": [gpu], "log": log and str(self.folder / log)}
        arguments = duration_s, gpu, amount, options if measures else None
        result, end_s = self.job.do(process.rank, parent.thread, "work_in_child", *arguments)
        start_s = self.job.began_s
        self.job.do(process.rank, MAIN, "end_child")
        self.uses.append(Use(process, gpu, start_s, self.job.time_s))
        self.note_worker_count(amount, parent)
        if measures:
            child = Process(process.rank, self.uses)
            run = Run(f"m{len(self.runs)}", child, MAIN, start_s, [gpu], log=log, end_s=end_s)
            self.runs.append(run)
            self.note_count(amount, [run])
            self.keep(run.name, result, [truth.finished_claim(run, [])])

    def note_worker_count(self, amount, parent):
        parent.process.worker_amounts.add(amount)
        self.note_count(amount, parent.process.worker_receivers(parent.thread))

    def note_count(self, amount, runs):
        self.counted_s[amount] = self.job.time_s
        for run in runs:
            run.counts[amount] = run.label_at(self.job.time_s)

    @rule(duration_s=durations_s)
    def idle(self, duration_s):
        self.job.note(f"sleep({duration_s})")
        self.job.sleep(duration_s)

    # Failing

    @precondition(open_runs)
    @rule(place=picks, resume=st.booleans())
    def kill_rank(self, place, resume):
        process = pick(self.open_runs(), place).process
        self.job.kill(process.rank)
        del self.processes[process.rank]
        for use in self.uses:
            if use.process is process:
                use.end_s = min(use.end_s, self.job.time_s)
        self.unread = [run for run in self.unread if run.process is not process]
        for run in process.open_runs():
            run.end_s, run.killed = self.job.time_s, True
            if resume and run.log:
                self.start(process.rank, run.thread, run.gpus, run.log)

    @precondition(open_runs)
    @rule(place=picks, watch=mostly)
    def kill_sampler(self, place, watch):
        self.kill_helper(place, "sampler", watch)

    @precondition(open_runs)
    @rule(place=picks, watch=mostly)
    def kill_follower(self, place, watch):
        self.kill_helper(place, "follower", watch)

    def kill_helper(self, place, kind, watch):
        """With `watch`, read once before the helper must be back, and once after."""
        self.read(place)  # which starts a follower
        self.idle(0.7)
        process = pick(self.open_runs(), place).process
        if self.job.do(process.rank, MAIN, "kill_helper", kind):
            process.kills_s[kind].append(self.job.time_s)
        for duration_s in (1.6, 2.5) if watch else (0.0,):
            self.idle(duration_s)
            self.read(place)

    @precondition(logs)
    @rule(place=picks)
    def rotate_log(self, place):
        log = pick(self.logs(), place)
        if (self.folder / log).exists():
            self.rotated[log].append((self.folder / log).rename(self.new_path(".log")))
            self.job.note(f"{log} is renamed to {self.rotated[log][-1].name}")

    # Reading

    @precondition(open_runs)
    @rule(place=picks)
    def read(self, place):
        run = pick(self.open_runs(), place)
        reading = self.job.do(run.process.rank, run.thread, "read", run.name)
        assert self.job.time_s - self.job.began_s < 0.06, "read() waited for more than a moment"
        checks.check_reading(self.world, reading, run, self.job.time_s)

    def collect(self):
        """Check the results of the measurements that have stopped."""
        while self.unread:
            run = self.unread.pop(0)
            result, reading = self.job.do(run.process.rank, MAIN, "result", run.name)
            checks.check_last_reading(reading, result)
            helpers = ("sampler", "follower") if run.share else ("sampler",)
            self.keep(run.name, result, [truth.finished_claim(run, helpers)])

    def keep(self, name, result, claims, inputs=None):
        """Check a result, and offer it to later saves and totals."""
        self.verdicts.append(checks.check_result(self.world, result, claims))
        if isinstance(result, ge.Total) and inputs is None:
            claims = [replace(claim, coarse=True) for claim in claims]
        self.sources.append(Source(name, result, inputs or [result], claims))

    def check_session(self, process):
        report = self.job.do(process.rank, MAIN, "report")
        if not any(run.cell for run in process.open_runs()):
            claims = [truth.finished_claim(run, ["sampler"]) for run in process.runs if run.cell]
            checks.check_energy(self.world, report, claims)

    @precondition(logs)
    @rule(place=picks)
    def copy_log(self, place):
        """Open a copy of a log as it is now, with the parts that were rotated away."""
        log = pick(self.logs(), place)
        paths = list(self.rotated[log])
        if (self.folder / log).exists():
            paths.append(shutil.copy(self.folder / log, self.new_path(".log")))
        name = " + ".join(path.name for path in paths)
        self.job.note(f"{log} is opened, as {name}")
        attempts = [run for run in self.runs if run.log == log]
        claims = [truth.logged_claim(run, self.job.time_s, self.counted_s) for run in attempts]
        if len(paths) == 1:
            self.keep(f"load({name})", ge.load(paths[0]), claims)
        self.keep(name, ge.total(paths), claims, paths)

    @precondition(lambda self: self.sources)
    @rule(place=picks, suffix=st.sampled_from([".json", ".json", ".csv"]))
    def save(self, place, suffix):
        source = pick(self.sources, place)
        result, claims = source.result, source.claims
        if isinstance(result, ge.Total) or not result.energy_j:
            suffix = ".json"  # a total's CSV is a table of hosts, and an empty series is refused
        result.save(path := self.new_path(suffix))
        self.job.note(f"{source.name} is saved as {path.name}, and loaded")
        if suffix == ".csv":  # which has no work
            claims = [replace(claim, sure_counts={}) for claim in claims]
        self.keep(path.name, ge.load(path), claims, [path])

    @precondition(lambda self: self.sources or self.unread)
    @rule(places=st.lists(picks, min_size=2, max_size=5))
    def total(self, places):
        self.collect()
        self.add_up([pick(self.sources, place) for place in places])

    def add_up(self, sources):
        name = f"t{next(self.numbers)}"
        self.job.note(f"{name} = total({', '.join(source.name for source in sources)})")
        result = ge.total([one for source in sources for one in source.inputs])
        claims = [claim for source in sources for claim in source.claims]
        self.keep(name, result, truth.newest(claims))

    def finish(self):
        """Stop what still runs. Add up the measurements, and then everything there is."""
        while self.open_runs():
            self.stop(0, wait=False)
        self.collect()
        names = {run.name for run in self.runs}
        if measurements := [source for source in self.sources if source.name in names]:
            self.add_up(measurements)
        for place in range(len(self.logs())):
            self.copy_log(place)
        if self.sources:
            self.add_up(list(self.sources))

    def teardown(self):
        try:
            if sys.exc_info()[0] is None:  # no step has failed
                self.finish()
        finally:
            note("\n".join(self.job.script).replace(f"{self.folder}/", ""))
            self.job.close()
            shutil.rmtree(self.folder)


def import_what_ranks_need():
    """Import once here, so that each forked rank need not."""
    unused = ("__main__", "cli", "integrations", "notebook", "profiler")
    for module in pkgutil.walk_packages(ge.__path__, f"{ge.__name__}."):
        if module.name.split(".")[1] not in unused:
            import_module(module.name)


@pytest.mark.timeout(180 + 10 * PROGRAMS)
def test_each_figure_is_true_or_a_lower_bound(fake_time, simulate, monkeypatch, tmp_path_factory):
    import_what_ranks_need()
    verdicts = []

    @seed(int(os.environ.get("TEST_SEED", 0)))
    def new_program():
        return Program(fake_time, simulate, monkeypatch, tmp_path_factory, verdicts)

    run_state_machine_as_test(
        new_program,
        settings=settings(
            max_examples=PROGRAMS or 20,
            stateful_step_count=25,
            phases=[Phase.generate, Phase.shrink] if SHRINK else [Phase.generate],
            database=None,
            deadline=None,
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        ),
    )
    held, missed = verdicts.count(True), verdicts.count(False)
    print(f"{len(verdicts)} results were checked. {held} of {held + missed} intervals held.")
    assert held >= 0.95 * (held + missed) > 0
