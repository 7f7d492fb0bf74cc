"""The wording that several reports share: hardware, work, cost, the host and the sensor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from ..cost import Factors, UsedFactors
from ..results.usage import HasEnergy, Usage
from . import units

if TYPE_CHECKING:  # commands that start quickly use this module, and these import numpy
    from ..results.cpu_energy import HostEnergy
    from ..results.result import GpuResult, Result
    from ..sensors.profile import SensorProfile

_GAIN_NOTE = "The sensor's gain error, typically about 5%, comes on top."
_NOTABLE_THROTTLING_SHARE = 0.01
_SENSOR_MODELS = {
    "lag": "a first-order lag of {}",
    "average": "a moving mean over {}",
    "part_time": "a mean over {} of each period",
}


def interval_note(warning_codes: Sequence[str] = (), covers: str = "timing and sampling") -> str:
    """Say what ± means. The gain error of a card that may have no sensor is unknown."""
    gain = "" if "only_buffer" in warning_codes else _GAIN_NOTE
    return f"± is a 95% interval for {covers}. {gain}".strip()


def energy_and_time(result: Result) -> str:
    return energy_in(result, units.duration(result.duration_s))


def energy_in(figures: HasEnergy, extent: str) -> str:
    """Write an energy and what it was used in, such as a time or some cells."""
    energy = "Energy unknown," if figures.energy_j is None else units.energy_of(figures)
    return f"{energy} in {extent}"


def hardware(gpus: Sequence[GpuResult]) -> str:
    """Name each model with its count and limit, as in "8 × NVIDIA H100, limit 700 W each"."""
    kinds = []
    for (name, limit), count in Counter((gpu.name, _limit(gpu)) for gpu in gpus).items():
        if count == 1:
            kinds.append(f"{name}, limit {limit}" if limit else name)
        else:
            kinds.append(f"{count} × {name}, limit {limit} each" if limit else f"{count} × {name}")
    return "; ".join(kinds)


def _limit(gpu: GpuResult) -> str:
    ends_w = dict.fromkeys((gpu.power_limit_w.start, gpu.power_limit_w.end))
    return " to ".join(units.quantity(watts, "W") for watts in ends_w if watts is not None)


def work_rate(figures: HasEnergy, count: float, unit: str) -> str:
    """Say what each unit of work cost, or nothing if that is unknown."""
    if not (count and figures.energy_j):
        return ""
    each = units.energy_of(figures, count)
    per_joule = units_per_joule(count / figures.energy_j, figures.complete)
    return f"{units.count(count)} {unit}: {each} each, {per_joule} {unit} per joule."


def units_per_joule(rate: float, complete: bool) -> str:
    """Write a rate. It is an upper bound if the energy is incomplete."""
    return units.significant(rate) if complete else f"at most {units.significant(rate)}"


def throttling(
    usages: Sequence[tuple[Usage, float]], *, several_gpus: bool = False, with_share: bool = True
) -> list[str]:
    """Return a sentence for each cause of throttling, from the usage that it affected most.

    Each usage comes with its duration in seconds.
    """
    where = " on the GPU most affected" if several_gpus else ""
    sentences = []
    for cause, name in (("the power limit", "power_throttled_s"), ("heat", "thermal_throttled_s")):
        shares = [(getattr(usage, name) or 0) / time_s for usage, time_s in usages if time_s > 0]
        if (share := max(shares, default=0)) >= _NOTABLE_THROTTLING_SHARE:
            extent = f" for {min(share, 1):.0%} of the time{where}" if with_share else ""
            sentences.append(f"Held back by {cause}{extent}.")
    return sentences


class _HasFactors(HasEnergy, Protocol):
    @property
    def factors(self) -> UsedFactors | None: ...


def cost_line(result: _HasFactors) -> str:
    """Describe cost and carbon by the result's own factors. Tiny amounts are left out."""
    if (factors := result.factors) is None:
        return ""
    figures = cost_and_carbon(result, factors, least_cost=0.005, least_co2_g=0.5)
    if not factors.note:
        return figures
    return f"{figures or 'Cost and carbon are left out'}. {units.printable(factors.note)}"


def cost_and_carbon(
    result: HasEnergy, factors: Factors, least_cost: float = 0.0, least_co2_g: float = 0.0
) -> str:
    """Write cost and carbon with their factors, or "" if the energy or all factors are unknown."""
    if (energy_j := result.energy_j) is None:
        return ""
    bound = units.at_least(result.complete)
    currency = f" {units.printable(factors.currency)}".rstrip()
    parts = []
    if (cost := factors.cost(energy_j)) is not None and cost >= least_cost:
        amount = f"{cost:.2f}" if cost >= 0.1 else units.significant(cost, 2)
        parts.append(f"cost {bound}{amount}{currency} at {factors.price_per_kwh:g}{currency}/kWh")
    if (co2_g := factors.co2_g(energy_j)) is not None and co2_g >= least_co2_g:
        parts.append(f"{bound}{mass(co2_g)} CO₂e at {factors.co2_g_per_kwh:g} g/kWh")
    if not parts:
        return ""
    overhead = "no PUE applied" if factors.pue is None else f"PUE {factors.pue:g}"
    return f"GPU only: {' · '.join(parts)} · {overhead}"


def mass(mass_g: float) -> str:
    scales = ((1e6, "t"), (1e3, "kg"), (1.0, "g"), (1e-3, "mg"))
    size_g, unit = next((scale for scale in scales if mass_g >= scale[0]), (1e-6, "µg"))
    return f"{units.significant(mass_g / size_g, 2)} {unit}"


def host_line(host: HostEnergy) -> str:
    """Describe the CPU and DRAM energy, or return "" if it is unknown."""
    if host.host_energy_j is None:
        return ""
    return f"{host_parts(host)}: {host_energy(host)} besides. {host.host_coverage}"


def host_parts(host: HostEnergy) -> str:
    kinds = {cpu.kind for cpu in host.cpus}
    names = [name for kind, name in (("package", "CPU"), ("dram", "DRAM")) if kind in kinds]
    return " and ".join(names)


def host_energy(host: HostEnergy) -> str:
    return units.energy(host.host_energy_j, None, all(cpu.complete for cpu in host.cpus))


def sensor_model(profile: SensorProfile) -> str:
    """Describe how a sensor responds."""
    delay = f" and a delay of {profile.delay_s * 1e3:.3g} ms" if profile.delay_s else ""
    return _SENSOR_MODELS[profile.kind].format(f"{profile.response_s * 1e3:.4g} ms") + delay


def sensor_period(profile: SensorProfile) -> str:
    """Say how often a sensor updates."""
    return f"every {profile.period_s * 1e3:.4g} ms"


def sensor_timing(profile: SensorProfile) -> str:
    """Say how well a profile's timing is known, to two standard deviations."""
    return f"timing known to ±{float(f'{2e3 * profile.timing_error_s:.2g}'):g} ms"
