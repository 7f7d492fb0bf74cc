"""What the fixture `gpu_energy` does: repeat a function, and hold it to limits and a baseline."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import ParamSpec, TypeVar

import pytest

from ..loading import load
from ..recording.selected_gpus import select_gpus
from ..report import methods, units
from ..report.model import Table
from ..report.renderers.text import table_lines
from ..studies import gate
from ..studies.comparison import compare_named, ratio_cells
from ..studies.gate import Finding
from ..studies.repeat import refuse_lazy, repeat
from ..studies.repeat_report import Repeated, runs_of
from ..studies.side_by_side import figure_cells
from ..system.arguments import parse_positive, parse_rise
from ..system.platforms import is_disabled

P = ParamSpec("P")
T = TypeVar("T")

_COLUMNS = ("Outcome", "Energy", "Time", "Energy ratio", "Time ratio")


class GpuEnergyFixture:
    """Call it with a function, once in a test. `result` is then the function's `Repeated`."""

    def __init__(self, request: pytest.FixtureRequest, record: Callable[[str, str], None]) -> None:
        self.result: Repeated | None = None
        self._warnings: list[str] = []
        self._config, self._test, self._record = request.config, request.node.nodeid, record
        options = {
            name: request.config.getoption(f"gpu_energy_{name}")
            for name in ("fail_above", "max_slowdown")
        }
        for marker in reversed(list(request.node.iter_markers("gpu_energy"))):
            if marker.args:  # a limit that was ignored would let the test pass
                pytest.fail('The marker gpu_energy takes only keywords, as in fail_above="5%".')
            options |= marker.kwargs

        def limit(name: str, parse: Callable[[str], float]) -> float | None:
            return None if (value := options.pop(name, None)) is None else parse(value)

        self._rises = limit("fail_above", parse_rise), limit("max_slowdown", parse_rise)
        self._most = limit("max_energy_j", parse_positive), limit("max_duration_s", parse_positive)
        self._repeat_options = {"quiet": True, "label": request.node.name} | options
        if not is_disabled() and not (gpus := select_gpus(options.get("gpus"))).profiles:
            pytest.skip(f"No GPU can be measured. {gpus.failure or 'It reports no power.'}")

    def __call__(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        __tracebackhide__ = True
        if is_disabled():
            return function(*args, **kwargs)
        if self.result is not None:
            pytest.fail("gpu_energy measures one function in each test. Parametrize the test.")
        refuse_lazy(function)
        last: list[T] = []

        def body() -> None:
            last.clear()  # first, or two outputs would take GPU memory at once
            last.append(function(*args, **kwargs))

        result = self.result = repeat(body, **self._repeat_options)
        if result.stopped == "interrupt":
            raise KeyboardInterrupt
        self._warnings = result.warnings
        findings = self._findings(result)
        finding = gate.worst(findings) if findings else None
        self._report(result, finding)
        if finding and finding.outcome == "failed":
            pytest.fail("SIMULATED: " * result.simulated + finding.reason, pytrace=False)
        return last[0]

    def _findings(self, result: Repeated) -> list[Finding]:
        if not (result.energy_j and result.complete):  # as in `fail_above`, it must not pass
            is_limited = (*self._rises, *self._most) != (None,) * 4
            outcome: gate.Outcome = "failed" if is_limited else "cannot tell"
            return [Finding(outcome, f"The energy is {units.energy_of(result)}.")]
        in_parallel = getattr(self._config, "workerinput", {}).get("workercount", 1) > 1
        if in_parallel and any(gpu.shared for run in result.runs for gpu in run.gpus):
            return [Finding("cannot tell", "Other tests may have used the GPU. Run without -n.")]
        findings = list(self._against_limits(result))
        if any(one.outcome == "failed" for one in findings):  # it must not become the baseline
            return findings
        return [*findings, *self._against_baseline(result)]

    def _against_limits(self, result: Repeated) -> Iterator[Finding]:
        figures = [
            (result.energy_j or 0.0, result.uncertainty_j, "J"),
            (result.duration_s, result.duration_uncertainty_s, "s"),
        ]
        shown = figure_cells(result, None)
        for (value, error, unit), text, most in zip(figures, shown, self._most, strict=True):
            if most is not None and value - (error or 0) > most:
                yield Finding("failed", f"{text} is above the limit of {most:g} {unit}.")
            elif most is not None and value + (error or 0) > most:
                yield Finding("cannot tell", f"{text} is too near the limit of {most:g} {unit}.")
            elif most is not None:
                yield Finding("passed", "")

    def _against_baseline(self, result: Repeated) -> Iterator[Finding]:
        """Save the result as this GPU model's baseline, or else compare it with that."""
        model = "SIMULATED " * result.simulated + methods.hardware(runs_of(result)[0])
        digest = hashlib.sha256(self._test.encode(errors="replace")).hexdigest()[:8]
        path = Path(
            self._config.rootpath / self._config.getoption("gpu_energy_dir"),
            _file_name(model.replace(" × ", "x ")),
            f"{_file_name(self._test)}-{digest}.json",
        )
        is_limited = self._rises != (None, None)
        if self._config.getoption("gpu_energy_save"):
            path.parent.mkdir(parents=True, exist_ok=True)
            result.save(path)
            self._record("Energy ratio", "saved")
        elif path.exists():
            comparison = compare_named([("the baseline", load(path)), ("this run", result)])
            (base, entry), unit = comparison.entries, comparison.unit
            for column, text in zip(_COLUMNS[-2:], ratio_cells(entry), strict=True):
                self._record(column, f"{units.per(unit)} {text}" if unit else text)
            self._warnings = comparison.warnings
            if is_limited:
                yield from gate.check(entry, base, unit, *self._rises)
        elif is_limited:
            yield Finding("cannot tell", f"No baseline for {model}. Use --gpu-energy-save.")

    def _report(self, result: Repeated, finding: Finding | None) -> None:
        energy, time = figure_cells(result, None)
        self._record("Energy", "SIMULATED: " * result.simulated + energy)
        self._record("Time", str(time))
        self._record("Outcome", finding.outcome if finding else "measured")
        reason = str(finding) if finding and finding.outcome != "passed" else ""
        self._record("Notes", " ".join([reason, *self._warnings]).strip())


def _file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", text)[-120:].strip("-")


def summary_lines(tests: Mapping[str, Mapping[str, str]]) -> list[str]:
    """Return a table of what the tests recorded, and then their notes."""
    rows = [
        [test, *(own.get(name, "") for name in _COLUMNS)] for test, own in sorted(tests.items())
    ]
    lines = table_lines(Table(("Test", *_COLUMNS), rows, name_columns=2))
    notes = [f"{test}: {own['Notes']}" for test, own in sorted(tests.items()) if own.get("Notes")]
    return [*lines, *map(units.printable, notes)]
