"""The pytest plugin. Every pytest run imports this module, so it imports nothing more of ours."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .pytest_fixture import GpuEnergyFixture

_PROPERTY = "gpu_energy_"
"""Figures travel as a test's properties, which also reach pytest-xdist and JUnit XML."""


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("gpuenergy", "GPU energy (the fixture gpu_energy)").addoption
    add("--gpu-energy-save", action="store_true", help="Save the results as the baselines.")
    add("--gpu-energy-dir", default=".gpuenergy", metavar="DIR", help="Where the baselines are.")
    add("--gpu-energy-fail-above", metavar="P%", help="Fail if energy rose by more than this.")
    add("--gpu-energy-max-slowdown", metavar="P%", help="Fail if time rose by more than this.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "gpu_energy(fail_above, max_slowdown, max_energy_j, max_duration_s, ...): limits for the "
        "fixture gpu_energy, and any arguments of gpuenergy_magic.repeat.",
    )


@pytest.fixture
def gpu_energy(request: pytest.FixtureRequest) -> "GpuEnergyFixture":
    """Measure a function's GPU energy: `gpu_energy(function, *args)` returns what it returns."""
    from .pytest_fixture import GpuEnergyFixture

    record: Callable[[tuple[str, str]], None] = request.node.user_properties.append
    return GpuEnergyFixture(request, lambda name, text: record((_PROPERTY + name, text)))


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Mark a test as "cannot tell" if it has the fixture or the marker, and measured nothing."""
    asked = [*getattr(item, "funcargs", ()), *(marker.name for marker in item.own_markers)]
    if "gpu_energy" in asked and _PROPERTY + "Outcome" not in dict(item.user_properties):
        from ..system.platforms import is_disabled

        if not is_disabled():
            item.user_properties += [
                (_PROPERTY + "Outcome", "cannot tell"),
                (_PROPERTY + "Notes", "Nothing was measured. Call gpu_energy(function)."),
            ]


def _recorded(report: object) -> dict[str, str]:
    found = getattr(report, "user_properties", ()) if getattr(report, "when", "") == "call" else ()
    return {k.removeprefix(_PROPERTY): text for k, text in found if str(k).startswith(_PROPERTY)}


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report: pytest.TestReport) -> tuple[str, str, Any] | None:
    if report.passed and _recorded(report).get("Outcome") == "cannot tell":
        return "cannot tell", "?", ("CANNOT TELL", {"yellow": True})
    return None


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = [report for reports in terminalreporter.stats.values() for report in reports]
    if rows := {report.nodeid: row for report in reports if (row := _recorded(report))}:
        from .pytest_fixture import summary_lines

        terminalreporter.section("GPU energy per execution")
        terminalreporter.line("\n".join(summary_lines(rows)))
