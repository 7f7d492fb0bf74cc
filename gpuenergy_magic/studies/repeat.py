"""`repeat`: executing a body many times, to measure the energy of one execution.

Runs follow each other closely, so that the GPU behaves as it would in a long loop. Working out the
figures leaves the GPU idle, so that is done only between batches of runs. Several bodies take
turns, so that a card that warms up favours none of them.
"""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from numbers import Real

from ..devices.selection import GpuChoice
from ..devices.torch_load import with_simulated_load
from ..errors import GpuEnergyError
from ..limits.hold import checked_watts
from ..notices import Notice, to_stored
from ..recording.queued_work import wait_for_gpu
from ..recording.recording import Recording
from ..recording.sampling import Sampling
from ..recording.selected_gpus import SelectedGpus, select_gpus
from ..report import units
from ..results.counts import add_counts, per_unit, uncounted_choice
from ..results.result import Result, Work
from ..system.clock import now_s, sleep
from .pooling import STARTS_TO_COVER_A_CYCLE, PooledRuns, pool
from .repeat_report import MAX_NUMBER, MAX_RUNS, Repeated, Stopped, check_counts, pool_runs
from .study import ShowProgress, StudyWarning, notices_of, progress_line

_DEFAULT_PRECISION = 0.01
_DEFAULT_BUDGET_S = 30.0
_DEFAULT_RUNS = 7
_MIN_RUNS_FOR_PRECISION = 3
_MIN_RUNS_IN_TURNS = 6
"""Enough to cover a sensor's cycle, and even, so that a steady drift cancels."""
_RUN_S = 1.0
"""A card holds its limit only as a mean over about a second, and overshoots in the first one."""
_LAUNCH_S = 1.5e-6
"""An execution that is quicker than this cannot have launched a kernel."""
_LEAST_FIRST_S = 1e-3
_USED_UP_RATIO = 20
_START_SHIFT = (3 - math.sqrt(5)) / 2
"""The golden section. Any number of shifts by this share of a cycle spread evenly over it."""


def repeat(
    body: Callable[[], object],
    *,
    number: int | None = None,
    runs: int | None = None,
    precision: float | None = None,
    budget_s: float | None = None,
    per: tuple[float, str] | str | None = None,
    gpus: GpuChoice = None,
    label: str = "",
    sync: bool = True,
    power_limit_w: float | None = None,
    quiet: bool = False,
) -> Repeated:
    """Call `body` in runs of many executions, and return the energy and time of one execution.

    number, runs: executions in a run, and runs, as `-n` and `-r` are to timeit.
    precision: go on until the interval is this share of the energy. With no counts, 0.01.
    budget_s: stop after about this long. With a precision, 30 s.
    per: the work of one execution, such as (4096, "tokens"). `count` in the body adds to it.
        Or only the unit that figures are per, if the body counts several.
    quiet: show no progress.

    The rest are as for `measure`. An interrupt ends the repeat, which returns its finished runs.
    """
    if not callable(body):
        raise GpuEnergyError("repeat() takes a function, as in repeat(lambda: model(x)).")
    plan = make_plan(number, runs, precision, budget_s, per, sync)
    if power_limit_w is not None:
        plan = replace(plan, limit_w=checked_watts(power_limit_w))
    with progress_line(quiet) as show:
        return run_plan({str(label): body}, plan, show, gpus)[0]


@dataclass(frozen=True)
class Plan:
    """How often to execute a body, when to stop, and how to measure it."""

    number: int | None
    """Executions in each run. With None, the warm-up chooses."""
    runs: int | None
    """With a precision, this is the minimum."""
    precision: float | None
    budget_s: float
    work: Work | None
    sync: bool
    limit_w: float | None = None
    run_s: float = _RUN_S
    """The length of a run, if the warm-up chooses `number`."""

    @property
    def warms_up(self) -> bool:
        """As in timeit, there is no warm-up if `number` is fixed and there is no precision."""
        return self.number is None or self.precision is not None


def make_plan(
    number: int | None = None,
    runs: int | None = None,
    precision: float | None = None,
    budget_s: float | None = None,
    per: object = None,
    sync: bool = True,
) -> Plan:
    """Check a user's arguments, and fill in the defaults."""
    check_counts(number, runs)
    if precision is not None and not (isinstance(precision, Real) and 0 < precision < 1):
        raise GpuEnergyError(
            f"The precision must be a fraction between 0 and 1, as 0.01 is for 1%, "
            f"not {precision!r}."
        )
    check_budget(budget_s)
    number, runs, work = number and int(number), runs and int(runs), checked_work(per)
    if precision is None and (number or runs):
        return Plan(number, runs or _DEFAULT_RUNS, None, budget_s or math.inf, work, sync)
    precision, budget_s = precision or _DEFAULT_PRECISION, budget_s or _DEFAULT_BUDGET_S
    return Plan(number, runs and max(runs, 2), precision, budget_s, work, sync)


def check_budget(budget_s: float | None) -> None:
    if budget_s is not None and not (isinstance(budget_s, Real) and budget_s > 0):
        raise GpuEnergyError(f"The time budget must be over 0 seconds, not {budget_s!r}.")


def checked_work(per: object) -> Work | None:
    match per:
        case None:
            return None
        case str():
            return Work(count=0.0, unit=per)
        case (Real() as count, str() as unit) if 0 < float(count) < math.inf:
            return Work(count=float(count), unit=unit)
    raise GpuEnergyError(f'per is a count above 0 and a unit, as in (4096, "tokens"), not {per!r}.')


def refuse_lazy(body: object) -> None:
    """Refuse a function that does no work when it is called."""
    kinds = (inspect.iscoroutinefunction, inspect.isasyncgenfunction, inspect.isgeneratorfunction)
    if any(is_kind(body) for is_kind in kinds):
        raise GpuEnergyError(
            "Calling an async or generator function does none of its work. Give a function that "
            "runs it, as in lambda: asyncio.run(step())."
        )


def run_plan(
    bodies: Mapping[str, Callable[[], object]], plan: Plan, show: ShowProgress, gpus: GpuChoice
) -> list[Repeated]:
    """Repeat each body by the plan, and return its figures, with its key as their label."""
    for body in bodies.values():
        refuse_lazy(body)
    # This holds the power limit, and keeps the sampler awake through the warm-up.
    with closing(Sampling(select_gpus(gpus), plan.limit_w)) as sampling:
        pacers = [Pacer(body, plan, sampling.gpus, label, show) for label, body in bodies.items()]
        try:
            stopped = take_turns(pacers, plan)
            for pacer in pacers:
                pacer.results()  # this waits for the sensor, under the same power limit
        except KeyboardInterrupt:
            if not all(pacer.runs for pacer in pacers):
                raise
            stopped = "interrupt"
            for pacer in pacers:
                pacer.results()
    return [_finish(pacer, plan, stopped, sampling.notices) for pacer in pacers]


def _finish(pacer: "Pacer", plan: Plan, stopped: Stopped, others: list[Notice]) -> Repeated:
    """Pool a pacer's runs, and gather their warnings and some `others`."""
    runs = pacer.results()
    if plan.work:
        runs = [_with_work(run, plan.work, pacer.number) for run in runs]
    repeated = pool_runs(runs, pacer.number, shifted=True)
    notices = [*_ended_early(repeated, plan, stopped), *notices_of(repeated), *others]
    # A first execution that compiles is slow too, but the later ones then still use the GPU.
    is_idle = all(run.utilization_pct == 0 for run in runs) or repeated.duration_s < _LAUNCH_S
    if is_idle and pacer.first_s > max(_LEAST_FIRST_S, _USED_UP_RATIO * repeated.duration_s):
        first, later = units.duration(pacer.first_s), units.duration(repeated.duration_s)
        notices.insert(0, StudyWarning.WORK_USED_UP(first=first, later=later))
    distinct = list({str(notice): notice for notice in notices}.values())
    return replace(repeated, warm_up_s=pacer.warm_up_s, stopped=stopped, **to_stored(distinct))


def _with_work(run: Result, given: Work, number: int) -> Result:
    """Add the work that was given to what the body counted, as a single measurement does."""
    counts = add_counts([{given.unit: given.count * number}, run.counts])
    notices = [*run.notices, *uncounted_choice(counts)]
    return per_unit(replace(run, work=None, counts=counts, notices=notices), given.unit)


def _ended_early(repeated: Repeated, plan: Plan, stopped: Stopped) -> list[Notice]:
    """Return a warning if the repeat ended before it had done what was asked."""
    done = units.counted(len(repeated.runs), "run")
    if stopped == "interrupt":
        return [StudyWarning.REPEAT_INTERRUPTED(runs=done)]
    if stopped != "budget":
        return []
    when = f"after {done}"
    if plan.precision:
        wanted_j = plan.precision * (repeated.energy_j or 0.0)
        if len(repeated.runs) > 1 and (repeated.uncertainty_j or 0.0) <= wanted_j:
            return []
        when = f"before the interval was within {plan.precision * 100:g}%"
    return [StudyWarning.BUDGET_SPENT(budget_s=plan.budget_s, when=when)]


def take_turns(pacers: list["Pacer"], plan: Plan) -> Stopped:
    """Give each pacer equally many runs, in the order a b b a a b. Return why there are no more."""
    stops = [pacer.warm_up() for pacer in pacers if plan.warms_up]
    if "unmeasured" in stops:
        return "unmeasured"
    if stops == ["budget"]:
        return "budget"
    if alone := len(pacers) == 1:  # a slow body has kept a run of its warm-up
        done, min_runs, settling = len(pacers[0].runs), pacers[0].min_runs, 0.0
    else:  # let the card settle from the load of the body before
        done, min_runs, settling = 0, _MIN_RUNS_IN_TURNS, 0.5 if plan.warms_up else 0.0
    planned = min_runs = plan.runs or min_runs
    rewarm = settling  # the share of a run's time for which the body loops before its next run
    while True:
        while done < planned and (not done or all(pacer.has_time(rewarm) for pacer in pacers)):
            for pacer in reversed(pacers) if done % 2 else pacers:
                pacer.add_run(done, planned, rewarm)
            done, rewarm = done + 1, settling
        if plan.precision is None:
            return "count" if done >= planned else "budget"
        pools = {pacer: pooled for pacer in pacers if (pooled := pacer.pooled_runs())}
        if len(pools) < len(pacers):
            return "unmeasured"
        imprecise = [pacer for pacer in pools if not pools[pacer].reaches(plan.precision)]
        if not imprecise and done >= min_runs:
            return "precision"
        rewarm = 1.0  # the card was idle while the figures were worked out, and so can boost again
        if done < planned or done >= MAX_RUNS or not all(one.has_time(rewarm) for one in pacers):
            return "budget"
        planned = min(planned + (max(2, planned // 2) if alone else 2), MAX_RUNS)
        for pacer in imprecise:
            if pacer.lengthen_runs(pools[pacer], plan.precision, min_runs):
                done, planned = 0, min_runs


class Pacer:
    """Executes one body: it warms up, chooses the length of a run, and keeps to the budget."""

    def __init__(
        self,
        body: Callable[[], object],
        plan: Plan,
        gpus: SelectedGpus,
        label: str,
        show: ShowProgress,
    ) -> None:
        ordinal = next((one for one in gpus.choice or () if isinstance(one, int)), 0)
        self._body, self._plan, self._gpus = with_simulated_load(body, ordinal), plan, gpus
        self._label, self._show = label, show
        part_time = any(sensor.kind == "part_time" for sensor in gpus.profiles.values())
        self.min_runs = STARTS_TO_COVER_A_CYCLE if part_time else _MIN_RUNS_FOR_PRECISION
        self.runs: list[Recording] = []
        self.number = 1
        """The executions in each of `runs`."""
        self.warm_up_s = 0.0
        self.first_s = 0.0
        """The time of the first execution, or the mean in the first run if there is no warm-up."""
        self._next_number = plan.number or 1
        self._run_s = min(_RUN_S, plan.budget_s / 4)
        self._spent_s = 0.0
        self._execution_s = 0.0
        """The time of one execution, as last measured."""
        self._precision_so_far: float | None = None

    def results(self) -> list[Result]:
        return [run.result() for run in self.runs]

    @contextmanager
    def _spending(self) -> Iterator[None]:
        """Take the time of a block from the budget. The turns of other bodies do not count."""
        started_s = now_s()
        yield
        self._spent_s += now_s() - started_s

    def warm_up(self) -> Stopped | None:
        """Warm up and choose the length of a run. Return a reason to stop, if there is one."""
        self._show("Warming up…")
        with self._spending():
            first = self._record(1)
        if not self._gpus.profiles or self._spent_s > self._plan.budget_s:
            self.runs, self._next_number = [first], 1
            return "budget" if self._gpus.profiles else "unmeasured"
        with self._spending():
            # A slow first execution may have been compiling. A second shows if the body is slow.
            second = self._record(1) if first.duration_s >= self._run_s else None
            if second is None or second.duration_s < self._run_s:
                self._loop_for(self._run_s)
                wanted = round(min(self._run_s, self._plan.run_s) / self._execution_s)
                self._next_number = self._plan.number or min(max(wanted, 1), MAX_NUMBER)
            elif self._next_number == 1:
                self.runs = [second]
        self.warm_up_s = self._spent_s - sum(run.duration_s for run in self.runs)
        return None

    def add_run(self, done: int, planned: int, rewarm: float) -> None:
        """Make the run that follows `done` others. Any further runs become part of the warm-up."""
        with self._spending():
            self._loop_for(self._rewarm_s(rewarm))
            # Shift each start. Otherwise a body in step with the sensor is always read at the same
            # point of its cycle.
            period_s = max((one.period_s for one in self._gpus.profiles.values()), default=0.0)
            start_s = now_s() + _START_SHIFT * min(self._execution_s, period_s)
            self._show_progress(done + 1, planned)
            sleep(start_s - now_s())
            run = self._record(self._next_number)  # first, so that an interrupt loses no run
        self.warm_up_s += sum(one.duration_s for one in self.runs[done:])
        self.runs[done:], self.number = [run], self._next_number

    def has_time(self, rewarm: float) -> bool:
        """Return whether at least half of another run fits in the budget."""
        return self._execution_s * self.number / 2 < self._left_s(rewarm)

    def _left_s(self, rewarm: float) -> float:
        return self._plan.budget_s - self._spent_s - self._rewarm_s(rewarm)

    def _rewarm_s(self, share: float) -> float:
        return share * self._run_s if self._execution_s < self._run_s else 0.0

    def pooled_runs(self) -> PooledRuns | None:
        """Return the figures so far, or None if there is no energy."""
        with self._spending():
            pooled = pool(self.results(), shifted=True)
        if pooled.energy_j is None or not pooled.energy_j.mean:
            return None
        self._precision_so_far = (pooled.uncertainty_j or 0.0) / pooled.energy_j.mean
        return pooled

    def lengthen_runs(self, pooled: PooledRuns, precision: float, min_runs: int) -> bool:
        """Plan more executions for each run if that would help, and return whether it would.

        The sensor's error lies mostly at a run's two ends, so longer runs help where more do not.
        """
        assert pooled.energy_j is not None
        if self._plan.number or pooled.systematic_j < pooled.energy_j.half_width:
            return False
        # Aim for 60% of the interval, to leave room for scatter, and keep 10% of time to spare.
        wanted = pooled.systematic_j / (0.6 * precision * pooled.energy_j.mean)
        affordable = self._left_s(rewarm=1) / (1.1 * min_runs * pooled.duration_s.mean)
        if (factor := min(wanted, affordable)) >= 1.5:
            self._next_number = min(int(self.number * factor), MAX_NUMBER)
        return self._next_number > self.number

    def _loop_for(self, duration_s: float) -> None:
        """Execute the body for a time, in growing batches.

        Wait for the GPU after each batch, since the time to launch work is not the time to run it.
        """
        started_s, done = now_s(), 0
        while (spent_s := now_s() - started_s) < duration_s:
            fitting = math.ceil((duration_s - spent_s) / self._execution_s) if done else 1
            batch = min(fitting, 4 * done + 1)
            self._execute(batch)
            if self._plan.sync:
                wait_for_gpu()
            done += batch
            self._execution_s = (now_s() - started_s) / done

    def _show_progress(self, position: int, planned: int) -> None:
        text = f"Run {position} of {planned}, {units.counted(self._next_number, 'loop')}"
        if self._plan.precision:
            text += f", aiming for {self._plan.precision * 100:g}%"
        if self._precision_so_far:
            text += f", at {self._precision_so_far:.1%} so far"
        self._show(f"{text}…")

    def _record(self, number: int) -> Recording:
        run = Recording(self._gpus.choice, label=self._label, sync=self._plan.sync)
        try:
            run.start()
            self._execute(number)
        finally:
            if run.start_s is not None:
                run.stop()
        self._execution_s = run.duration_s / number
        self.first_s = self.first_s or self._execution_s
        return run

    def _execute(self, number: int) -> None:
        body = self._body
        for _ in itertools.repeat(None, number):
            body()
