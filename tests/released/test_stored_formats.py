"""What a release stored opens whole, and no renaming in the source changes a file."""

import json
from pathlib import Path

import msgspec
import pytest
from msgspec import inspect

import gpuenergy_magic as ge
from gpuenergy_magic.estimate.status_log import COLUMNS
from gpuenergy_magic.formats.measurement_json import StoredTrace
from gpuenergy_magic.limits.journal import Entry
from gpuenergy_magic.results.running_total import RunningTotal
from gpuenergy_magic.results.trace import Trace
from gpuenergy_magic.sensors.bursts import SensorRecording
from gpuenergy_magic.sensors.profile_store import Learnt, ProfileFile
from gpuenergy_magic.system.stored import NewerFile, UnreadableFile, check_version
from slurm_hooks.node.state_files import (
    BoardReadings,
    Confirmation,
    Delivery,
    Handover,
    HeldLimit,
    JobState,
    PendingRecord,
    Process,
    StepTimes,
)
from slurm_hooks.node.totals_file import StoredTotal, TotalsFile
from slurm_hooks.records.job_record import NodeHealth, Record
from slurm_hooks.reports.ledger import Acknowledgement, Closing, Invoice
from slurm_hooks.site.config import Site

SAMPLES = Path(__file__).parents[1] / "samples"
TYPES = {
    "*learnt-sensor*": Learnt,
    "recordings/*": SensorRecording,
    "profile-*": ProfileFile,
    "limit-journal-*": Entry,
    "site-*": Site,
    "invoice-*": Invoice,
    "closing-*": Closing,
    "acknowledgement-*": Acknowledgement,
    "job-record*": Record,
    "records-of-*": Record,
    "node-confirmed-*": Confirmation,
    "confirmed.json": Confirmation,
    "running.json": PendingRecord,
    "node-readings-*": BoardReadings,
    "node-delivery-*": Delivery,
    "node-health-*": NodeHealth,
    "node-steps-*": StepTimes,
    "node-limit-*": HeldLimit,
    "job.json": JobState,
    "sampler.json": Process,
    "edge.*": Handover,
    "samples.jsonl": BoardReadings,
    "pending/*": PendingRecord,
}
"""The type of each sample that `ge.load` does not open, except for tally.json."""
NOT_WRITTEN_AGAIN = [
    "cases/*",
    "slurm-*",
    "simulated-events.jsonl",
    "*run-log*",
    "*0.1.0/*/*/tally.json",
]
"""Reports are never read back. Logs and the first tallies become other things, in other tests."""


def saved_again(path, text, directory):
    if path.name == "tally.json":
        return msgspec.json.encode(TotalsFile.decode(text))
    for pattern, kind in TYPES.items():
        if path.match(pattern):
            return msgspec.json.encode(msgspec.json.decode(text, type=kind))
    ge.load(path).save(directory / "again.json")
    return (directory / "again.json").read_bytes()


def lost(old, new, place="$"):
    """The places where some JSON has a value that a later copy lacks. The copy may add names."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            yield from lost(old[key], new.get(key, "absent"), f"{place}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for pair in zip(old, new, strict=True):
            yield from lost(*pair, f"{place}[]")
    elif old != new:
        yield place


def migrated(value):
    """A JSON object, as version 2 if it is a trace of version 1."""
    if "channels" in value and value["version"] == 1:
        value["version"] = 2
        for row in value["status"]["values"]:
            row += [None] * (len(COLUMNS) - len(row))
    return value


@pytest.mark.parametrize(
    "path",
    [one for one in sorted(SAMPLES.rglob("*.json*")) if not any(map(one.match, NOT_WRITTEN_AGAIN))],
    ids=lambda path: str(path.relative_to(SAMPLES)),
)
def test_a_sample_opens_whole_and_saves_again_with_all_its_values(path, tmp_path):
    texts = path.read_bytes().splitlines() if path.suffix == ".jsonl" else [path.read_bytes()]
    for text in filter(None, texts):
        again = json.loads(saved_again(path, text, tmp_path))
        assert set(lost(json.loads(text, object_hook=migrated), again)) == set()


def test_a_run_log_of_0_3_0_gives_the_figures_of_its_measurement():
    log, m = (ge.load(SAMPLES / "0.3.0" / name) for name in ("run-log.jsonl", "measurement.json"))
    assert (log.work, log.complete, list(log.by_label)) == (m.work, True, list(m.by_label))
    assert log.energy_j == pytest.approx(m.energy_j, abs=m.uncertainty_j)
    assert log.host_energy_j == pytest.approx(m.host_energy_j)


def names(path, info, which):
    """Each field of a type and of the types within it, by its "name" or its key, "encode_name"."""
    for field in getattr(info, "fields", ()):
        yield (place := f"{path}.{getattr(field, which)}")
        yield from names(place, field.type, which)
    items = [getattr(info, name) for name in ("item_type", "value_type") if hasattr(info, name)]
    for member in (*getattr(info, "types", ()), *getattr(info, "item_types", ()), *items):
        yield from names(path, member, which)


@pytest.mark.parametrize(
    ("working", "stored"),
    [(Trace, StoredTrace), (RunningTotal, StoredTotal)],
)
def test_a_stored_struct_has_the_fields_of_its_working_type(working, stored):
    wanted, found = (set(names("", inspect.type_info(one), "name")) for one in (working, stored))
    for place in [name for name in wanted if name.endswith(".notices")]:  # stored as two lists
        wanted = {name for name in wanted if not name.startswith(place)}
        wanted |= {place.removesuffix("notices") + key for key in ("warnings", "warning_codes")}
    assert wanted == found - {".version"}


def test_every_released_key_is_still_stored():
    """Keep a renamed field's key with `msgspec.field(name=...)`. Never edit stored_keys.txt."""
    formats = {"trace": StoredTrace, "learnt": Learnt, "profiles": ProfileFile, "journal": Entry}
    formats |= {"tally": TotalsFile, "job": JobState, "edge": Handover, "pending": PendingRecord}
    released = set(Path(__file__).with_name("stored_keys.txt").read_text().split())
    for name, kind in formats.items():
        released -= set(names(name, inspect.type_info(kind), "encode_name"))
    assert released == set()


def test_the_columns_of_a_status_keep_their_order_and_names():
    # A trace holds them by position, and names them where a reading was set aside.
    assert tuple(COLUMNS[:10]) == (
        *("graphics_clock_mhz", "sm_clock_mhz", "memory_clock_mhz", "temperature_c"),
        *("utilization_pct", "memory_mib", "enforced_limit_w", "power_throttled"),
        *("thermal_throttled", "memory_power_w"),
    )


def test_only_a_higher_version_asks_for_an_update():
    with pytest.raises(NewerFile, match=r"x\.json is from a newer release.*Update gpuenergy"):
        check_version("x.json", 2)
    for version in (0, None, "next"):
        with pytest.raises(UnreadableFile, match=rf"format version {version!r}, .* version 1\.$"):
            check_version("x.json", version)
