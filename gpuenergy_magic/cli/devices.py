"""`gpuenergy devices`: what each GPU is, and how it would be measured.

The facts are collected in the form that `--json` prints, in which None means unsupported.
"""

import math
import os
import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import click

from ..devices.backends import open_backend, open_cpu_meter, simulation_setting
from ..devices.device import Backend, Device
from ..devices.hangs import ask_each
from ..devices.meter import Meter
from ..devices.nvidia import cuda
from ..devices.possible import MOST_POWER_W, possible_limits, possible_status, power_ceiling_w
from ..devices.protocol import Board, Inventory, MeterError, Pace
from ..devices.selection import select_boards, visible_boards
from ..limits.journal import Journal, left_over
from ..recording.selected_gpus import Sensors, sensors_of
from ..report.phrases import sensor_model, sensor_period
from ..report.units import printable
from ..sensors.profile import SensorProfile
from ..sensors.profile_store import recall
from ..version import __version__
from .options import GPUS_HELP, gpus_option, json_option
from .terminal import ClearError, print_json

T = TypeVar("T")
Facts = dict[str, Any]
Rows = list[tuple[str, object]]

UNSUPPORTED = "unsupported"
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "NVIDIA_VISIBLE_DEVICES")


def reading(value: float | None, unit: str) -> str:
    if value is None:
        return UNSUPPORTED
    figure = f"{value:.0f}" if value >= 1e4 or unit == "MiB" else f"{value:g}"
    return figure + (unit if unit in ("", "%") else f" {unit}")


def switch(state: bool | None) -> str:
    return UNSUPPORTED if state is None else "on" if state else "off"


def limits_w(limit: Mapping[str, Any]) -> dict[str, float | None]:
    return {name: limit[f"{name}_w"] for name in ("requested", "enforced", "default")}


def allowed_range(limit: Mapping[str, Any]) -> str:
    low_w, high_w = limit["allowed_min_w"], limit["allowed_max_w"]
    return (
        UNSUPPORTED if low_w is None or high_w is None else f"{low_w:g} to {reading(high_w, 'W')}"
    )


def read_each(
    boards: list[Board], read: Callable[[Board], T], warnings: list[str]
) -> Iterator[tuple[Board, T]]:
    """Yield each GPU that answers, with its answer. Add a warning for each one that does not."""
    answers = ask_each(partial(read, board) for board in boards)
    for board, answer in zip(boards, answers, strict=True):
        if isinstance(answer, MeterError):
            warnings.append(f"GPU {board.index} could not be read. {answer}")
        else:
            yield board, answer


def collect(gpus: str | None) -> Facts:
    """Return the facts about this host and its GPUs. A driver's failure goes under "error"."""
    simulate = simulation_setting()
    cpus = open_cpu_meter(simulate)
    bindings = next((one.version for one in metadata.distributions(name="nvidia-ml-py")), None)
    facts: Facts = {
        "host": platform.node(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "versions": {
            "gpuenergy": __version__,
            "python": platform.python_version(),
            "nvidia-ml-py": bindings,
        },
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "simulated": bool(simulate),
        **dict.fromkeys(("driver_version", "cuda_version", "nvml_count", "cuda_count")),
        **dict.fromkeys(("count_reason", "error", "kernel")),
        "warnings": [],
        "gpus": [],
        "cpus": [asdict(zone) for zone in cpus.zones],
        "cpus_left_out": cpus.left_out,
        "cpus_problem": cpus.problem or None,
    }
    try:
        facts |= _driver_facts(open_backend(simulate), Journal(simulate), gpus)
    except MeterError as error:
        facts["error"] = str(error)
    if facts["error"]:
        facts["kernel"] = _seen_by_kernel()
    return facts


def _seen_by_kernel() -> Facts:
    """List the cards, module and device files that Linux sees.

    That tells a missing card from a missing driver, or from a container without either.
    """
    cards, module = [], None
    for card in sorted(Path("/sys/bus/pci/devices").glob("*")):
        with suppress(OSError):
            vendor, kind = ((card / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith("0x10de") and kind.startswith("0x03"):  # NVIDIA, and a display
                cards.append(card.name)
    with suppress(OSError):
        module = Path("/proc/driver/nvidia/version").read_text().partition("\n")[0]
    files = sorted(map(str, Path("/dev").glob("nvidia*")))
    return {"pci_gpus": cards, "module": module, "device_files": files}


def _driver_facts(driver: Backend, journal: Journal, gpus: str | None) -> Facts:
    inventory, count, version = driver.inventory(), driver.count(), driver.version()
    predicted = [board.bus_id for board in visible_boards(inventory.boards, os.environ)]
    can_ask = predicted and not driver.simulated  # CUDA refuses to start when it sees no GPU
    in_cuda = cuda.bus_ids_in_cuda_order(dict(os.environ)) if can_ask else predicted
    ordinals = predicted if in_cuda is None else in_cuda
    boards = select_boards(inventory.boards, gpus or "all", os.environ)
    described, warnings, journalled = [], list[str](), journal.read()
    for board, (gpu, impossible) in read_each(boards, partial(_readings, driver), warnings):
        described.append(_identity(board, ordinals) | gpu)
        if impossible:
            warnings.append(f"GPU {board.index} gave impossible readings: {', '.join(impossible)}.")
        if left := left_over(journalled, board.uuid, gpu["power_limit"]["requested_w"]):
            warnings.append(left.describe())
    sources = {gpu["uuid"]: gpu.pop("power_sources") for gpu in described}
    sensors, notices = sensors_of(boards, sources, version)
    for gpu in described:
        gpu |= _sensor(gpu["name"], version, sensors.get(gpu["uuid"], {}))
    return {
        "driver_version": version,
        "cuda_version": driver.cuda_version(),
        "nvml_count": count,
        "cuda_count": None if in_cuda is None else len(in_cuda),
        "count_reason": _why_counts_differ(count, in_cuda, inventory),
        "error": None if inventory.boards else "The NVIDIA driver offers no GPU to this process.",
        "warnings": [*inventory.refused, *map(str, notices), *warnings],
        "gpus": described,
    }


def _why_counts_differ(count: int, in_cuda: list[str] | None, inventory: Inventory) -> str | None:
    if in_cuda is None:
        return f"CUDA did not start ({cuda.LIBRARY} is missing or failed). Ordinals are predicted."
    if len(in_cuda) == count:
        return None
    reasons = []
    if len(visible_boards(inventory.boards, os.environ)) != len(inventory.boards):
        reasons.append("CUDA obeys CUDA_VISIBLE_DEVICES, and NVML ignores it.")
    if inventory.refused:
        reasons.append(f"NVML counts {len(inventory.refused)} that this process may not open.")
    if any(board.mig_uuids for board in inventory.boards):
        reasons.append("With MIG on, CUDA shows instances and NVML shows boards.")
    return " ".join(reasons) or "CUDA cannot use every GPU that NVML lists. Check `nvidia-smi -q`."


def _identity(board: Board, ordinals: list[str]) -> Facts:
    return {
        "name": board.name,
        "uuid": board.uuid,
        "pci_bus_id": board.bus_id,
        "nvml_index": board.index,
        "minor_number": board.minor,
        "cuda_ordinal": ordinals.index(board.bus_id) if board.bus_id in ordinals else None,
        "mig_uuids": list(board.mig_uuids),
    }


def _readings(driver: Backend, board: Board) -> tuple[Facts, list[str]]:
    """Return one GPU's readings, and a list of the impossible ones, which become None."""
    device = driver.device(board.uuid)
    status, limits = device.status(), device.limits()
    power_w = device.instant_w() or device.average_w() or None
    read = {"power_w": power_w, **asdict(limits), **status._asdict()}
    if not 0 < (power_w or 0) <= (power_ceiling_w(limits) or MOST_POWER_W):
        power_w = None
    limit = asdict(possible_limits(limits))
    kept = {name: _known(value) for name, value in possible_status(status)._asdict().items()}
    impossible = [
        f"{name} of {read[name]:g}"
        for name, value in {"power_w": power_w, **limit, **kept}.items()
        if value != _known(read[name])
    ]
    shown = {name: kept[name] for name in kept if not name.endswith(("throttled", "limit_w"))}
    facts = {"power_w": power_w, "power_limit": limit, **shown}
    return facts | device.details() | _sources(driver, device, board), impossible


def _known(value: float | None) -> float | None:
    return None if value is None or math.isnan(value) else value


def _sources(driver: Backend, device: Device, board: Board) -> Facts:
    meter = Meter(driver, board.uuid, Pace())
    meter.connect()
    answers = {
        "buffer": meter.source == "buffer",
        "instant": device.instant_w(),
        "average": device.average_w(),
        "counter": device.counter_j(),
    }
    sources = [name for name, answer in answers.items() if answer]
    return {"sources": sources, "source": next(iter(sources), None), "power_sources": meter.sources}


def _sensor(gpu_name: str, driver_version: str, sensors: Sensors) -> Facts:
    """Return the source that would be used, its profile, and any profile still being learnt."""
    if not sensors:
        return {"profile": None, "learning": None}
    source, profile = next(iter(sensors.items()))
    learnt = recall(gpu_name, driver_version, source)
    learning = None if learnt.trusted or profile.established else learnt.profile
    return {"source": source, "profile": asdict(profile), "learning": learning and asdict(learning)}


@click.command()
@gpus_option(f"{GPUS_HELP} By default, all.")
@json_option("Print JSON.")
def command(gpus: str | None, as_json: bool) -> None:
    """Show each GPU, and how it would be measured. Paste this into a bug report."""
    facts = collect(gpus)
    if as_json:
        print_json(facts)
    else:
        _show("SIMULATED host" if facts["simulated"] else "Host", _host_rows(facts))
        for gpu in facts["gpus"]:
            click.echo()
            _show(f"GPU {gpu['nvml_index']}: {gpu['name']}", _gpu_rows(gpu))
        click.echo()
        _show("CPU and DRAM", _cpu_rows(facts))
        for warning in facts["warnings"]:
            click.echo(f"\nWarning: {printable(warning)}")
    if facts["error"]:
        raise ClearError(f"{facts['error']}\nGPUENERGY_SIMULATE=1 gives a simulated GPU to try.")


def _show(title: str, rows: Rows) -> None:
    click.echo(printable(title))
    for name, value in rows:
        click.echo(printable(f"  {name:<22} {UNSUPPORTED if value is None else value}"))


def _host_rows(facts: Facts) -> Rows:
    versions = (f"{name} {version or 'missing'}" for name, version in facts["versions"].items())
    rows: Rows = [
        ("Name", facts["host"]),
        ("System", facts["system"]),
        ("Software", ", ".join(versions)),
        *((name, repr(value)) for name, value in facts["environment"].items()),
    ]
    if facts["driver_version"] is None:
        rows.append(("Driver", f"not usable. {facts['error']}"))
    else:
        in_cuda = "unknown" if facts["cuda_count"] is None else facts["cuda_count"]
        reason = f". {facts['count_reason']}" if facts["count_reason"] else ""
        rows += [
            ("Driver", f"{facts['driver_version']}, for CUDA {facts['cuda_version'] or 'unknown'}"),
            ("Devices", f"NVML {facts['nvml_count']}, CUDA {in_cuda}{reason}"),
        ]
    if kernel := facts["kernel"]:
        rows += [
            ("NVIDIA GPUs on PCI", ", ".join(kernel["pci_gpus"]) or "none found"),
            ("Kernel module", kernel["module"] or "not loaded"),
            ("Device files", ", ".join(kernel["device_files"]) or "no /dev/nvidia*"),
        ]
    return rows


def _cpu_rows(facts: Facts) -> Rows:
    rows: Rows = [(zone["name"], "counted, through RAPL") for zone in facts["cpus"]]
    rows += [(name, f"not counted: {why}") for name, why in facts["cpus_left_out"].items()]
    if problem := facts["cpus_problem"]:
        rows.append(("Energy", f"{'incomplete' if facts['cpus'] else 'unknown'}. {problem}"))
    return rows


def _several(unit: str, values: dict[str, float | None]) -> str:
    if all(value is None for value in values.values()):
        return UNSUPPORTED
    return ", ".join(f"{name} {reading(value, unit)}" for name, value in values.items())


def _gpu_rows(gpu: Facts) -> Rows:
    limit = gpu["power_limit"]
    clocks = {"graphics": "graphics", "SM": "sm", "memory": "memory"}
    errors = {name.replace("_", " "): count for name, count in gpu["ecc_errors"].items()}
    return [
        ("UUID", gpu["uuid"]),
        ("PCI id", gpu["pci_bus_id"]),
        ("NVML index", gpu["nvml_index"]),
        ("Minor number", gpu["minor_number"]),
        ("CUDA ordinal", "not visible" if gpu["cuda_ordinal"] is None else gpu["cuda_ordinal"]),
        ("Compute mode", gpu["compute_mode"]),
        ("MIG", ", ".join([switch(gpu["mig"]), *gpu["mig_uuids"]])),
        ("Persistence", switch(gpu["persistence"])),
        ("Power", reading(gpu["power_w"] and round(gpu["power_w"], 1), "W")),
        ("Power limit", _several("W", limits_w(limit))),
        ("Allowed limits", allowed_range(limit)),
        ("Power management", switch(limit["managed"])),
        ("Clocks", _several("MHz", {k: gpu[f"{v}_clock_mhz"] for k, v in clocks.items()})),
        ("P-state", None if gpu["p_state"] is None else f"P{gpu['p_state']}"),
        ("Temperature", reading(gpu["temperature_c"], "°C")),
        ("Fan", reading(gpu["fan_pct"], "%")),
        ("Memory", _several("MiB", {"used": gpu["memory_mib"], "total": gpu["total_memory_mib"]})),
        ("Utilisation", reading(gpu["utilization_pct"], "%")),
        ("ECC errors", _several("", errors)),
        ("InfoROM", gpu["inforom_version"]),
        ("Power sources", ", ".join(gpu["sources"]) or None),
        ("Source used", gpu["source"] or "none, so its energy would be unknown"),
        ("Sensor profile", gpu["profile"] and _profile(gpu["profile"])),
        *([("Learnt so far", _profile(gpu["learning"]))] if gpu["learning"] else []),
    ]


def _profile(fields: Facts) -> str:
    profile = SensorProfile(**fields)
    origin = f" from {profile.reference}" if profile.provenance == "learnt" else ""
    return (
        f"{profile.name} ({profile.provenance}{origin}): "
        f"{sensor_model(profile)}, {sensor_period(profile)}"
    )
