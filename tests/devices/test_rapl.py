import errno
import itertools
import json
import os
import time

import msgspec
import numpy as np
import pytest
from click.testing import CliRunner

import gpuenergy_magic as ge
from gpuenergy_magic.cli.main import main
from gpuenergy_magic.devices import rapl
from gpuenergy_magic.devices.protocol import Zone
from gpuenergy_magic.measurement import recording_of
from gpuenergy_magic.results.cpu_energy import ZoneTotal
from gpuenergy_magic.sampler.reader import CpuReader
from slurm_hooks.node.totals_file import TotalsFile
from tests.powercap import RANGE_J, Powercap

ZONE = Zone("package-0", "package", RANGE_J)


@pytest.fixture
def powercap(world, fake_time):
    return Powercap(world, fake_time)


@pytest.fixture
def fail(monkeypatch):
    """Makes files whose paths end so unreadable. Modes would not stop root."""

    def refuse(ending, number=errno.EACCES):
        def text(path, read=rapl._text):
            if path.endswith(ending):
                raise OSError(number, os.strerror(number), path)
            return read(path)

        monkeypatch.setattr(rapl, "_text", text)

    return refuse


def burn(duration_s=1.0):
    with ge.measure() as m:
        ge.burn(duration_s)
    return m


def devices(*flags):
    return CliRunner().invoke(main, ["devices", *flags], catch_exceptions=False).stdout


def test_each_package_and_its_memory_count_once_across_a_wrap(powercap):
    m = burn(2.0)
    assert {cpu.name: round(cpu.mean_power_w) for cpu in m.cpus} == {
        "package-0": 100,
        "package-0/dram": 10,
        "package-1": 200,
        "package-1/dram": 20,
    }
    assert m.host_energy_j == pytest.approx(330 * m.duration_s, rel=1e-3)
    assert m.energy_j == m.gpus[0].energy_j
    assert "CPU and DRAM: 660 J besides. It covers whole sockets" in repr(m)
    assert "package-1/dram 40.0 J" in m._repr_html_()
    assert "CPU and DRAM energy was 660 J by Linux's RAPL" in m.methods()


def test_power_outside_the_window_stays_outside(powercap, fake_time):
    with ge.measure():
        fake_time.sleep(1.07)
        fake_time.step()
        powercap.scale = 3.0
        inner = burn(0.3)
        powercap.scale = 1.0
        fake_time.sleep(1.0)
    assert inner.host_energy_j == pytest.approx(990 * inner.duration_s, rel=1e-3)


def test_a_flood_of_short_windows_each_has_a_figure(powercap):
    flood = [burn(0.004) for _ in range(60)]
    assert [m.host_energy_j / m.duration_s for m in flood] == pytest.approx([330] * 60, rel=0.02)


def test_it_is_saved_and_older_files_have_none(powercap, tmp_path, request):
    (m := burn()).save(tmp_path / "m.json")
    assert json.loads((tmp_path / "m.json").read_text())["host_energy_j"] == m.host_energy_j
    assert ge.load(tmp_path / "m.json").cpus == m.cpus
    old = ge.load(request.config.rootpath / "tests/samples/measurement-v1.json")
    assert (old.host_energy_j, old.cpus) == (None, [])


def test_it_can_be_followed_while_it_runs(powercap, fake_time):
    with ge.measure() as m:
        window = recording_of(m)
        reader = CpuReader(window.gpus.sampler.index, window.start_s)
        for second in (1, 2, 3):
            fake_time.sleep(1.0)
            assert reader.read(fake_time.time_s).host_energy_j == pytest.approx(330 * second)


def test_root_only_counters_are_unknown_and_explained_but_no_warning(powercap, fail):
    fail("energy_uj")
    m = burn()
    assert (m.host_energy_j, m.cpus, m.warnings) == (None, [], [])
    assert "CPU" not in repr(m)
    assert "may not read" in m._repr_html_()
    assert "unknown. This user may not read" in devices()


def test_one_unreadable_zone_makes_a_lower_bound(powercap, fail):
    fail("intel-rapl:1/energy_uj", errno.EIO)
    m = burn()
    assert m.host_energy_j == pytest.approx(130, rel=1e-3)
    assert "at least 130 J" in repr(m)
    assert "Input/output error" in m.host_coverage


def test_counters_that_stand_still_are_unknown_and_not_zero(powercap):
    powercap.scale = 0.0
    m = burn()
    assert m.host_energy_j is None
    assert "did not advance" in m.host_coverage


def test_a_host_without_rapl_says_so(tmp_path, world, fake_time):
    meter = rapl.CpuMeter(str(tmp_path / "none"), 1.0)
    assert (meter.zones, "no RAPL" in meter.problem) == ([], True)
    assert burn().host_coverage == "The simulated host has no CPU."


def test_dies_are_apart_and_mmio_serves_where_it_is_alone(world):
    zones = {f"intel-rapl-mmio:{die}": (f"package-0-die-{die}", 50.0) for die in (0, 1)}
    powercap = Powercap(world, zones=zones | {"intel-rapl:0": ("psys-1", 1)})
    powercap.counters_j["intel-rapl-mmio:1"] = 4000.0
    powercap.advance(0.0)
    meter = rapl.CpuMeter(str(powercap.root), 1)
    assert [zone.name for zone in meter.zones] == ["package-0-die-0", "package-0-die-1"]


def test_dies_that_show_their_sockets_counter_count_once(world, fake_time):
    zones = {}
    for place, (socket, die) in enumerate(itertools.product(range(2), range(4))):
        zones[f"intel-rapl:{place}"] = (f"package-{socket}-die-{die}", 90.0)
        zones[f"intel-rapl:{place}:0"] = ("dram", 10.0)
    powercap = Powercap(world, fake_time, zones)
    powercap.counters_j["intel-rapl:1"] -= 0.5  # read a moment earlier
    powercap.advance(0.0)
    assert burn().host_energy_j == pytest.approx(200, rel=1e-3)
    assert "it shows the same counter as package-1-die-0" in devices()


def test_a_zone_with_no_range_counts_until_it_wraps(powercap, fail):
    fail("intel-rapl:1/max_energy_range_uj")
    wrapped, after = burn(), burn()
    assert not ge.total([wrapped]).host_complete
    assert 130 <= wrapped.host_energy_j < 330
    assert ge.total([after]).host_complete
    assert after.host_energy_j == pytest.approx(330, rel=1e-3)


def test_a_zone_with_no_name_makes_a_lower_bound(powercap, fail):
    fail("intel-rapl:1/name", errno.EIO)
    m = burn()
    assert (m.host_energy_j, ge.total([m]).host_complete) == (pytest.approx(110, rel=1e-3), False)


def test_devices_says_why_each_other_zone_is_left_out(powercap):
    facts = json.loads(devices("--json"))
    assert (len(facts["cpus"]), facts["cpus_problem"]) == (4, None)
    assert set(facts["cpus_left_out"]) == {
        "package-0/core",
        "package-1/uncore",
        "psys",
        "intel-rapl-mmio:0",
        "intel-rapl-mmio:0:0",
    }
    assert "not counted: it is package-0 a second time" in devices()


def test_the_sampler_process_reads_them(world):
    powercap = Powercap(world)
    with ge.measure() as m:
        time.sleep(0.5)
        powercap.advance(0.5)
        time.sleep(0.5)
    assert m.host_energy_j == pytest.approx(165, rel=0.25)


def test_a_week_of_wraps_is_exact_in_bounded_memory_and_survives_being_stored():
    total = ZoneTotal(ZONE, 10.0)
    for time_s in np.split(np.arange(0.0, 7 * 86400 + 40, 2.0), 20):
        total.add(time_s, time_s * 400 % RANGE_J, end_s=10 + 7 * 86400)
        (total,) = TotalsFile.decode(msgspec.json.encode(TotalsFile({}, [total]))).zones
    result = total.result(10 + 7 * 86400)
    assert (result.energy_j, result.complete) == (pytest.approx(400 * 7 * 86400), True)
    assert len(result.time_s) <= 402


@pytest.mark.parametrize(
    ("time_s", "counter_j", "energy_j", "complete"),
    [
        ([0, 1, 60, 61], [0, 100, 6000, 6100], 6100, True),  # a short gap is bridged
        ([0, 1, 4000, 4001], [0, 100, 6000, 6100], 200, False),  # it may have gone round
        ([0, 1, 2, 3], [9000, 9100, 50, 150], 200, False),  # a restart is no wrap
        ([0, 1, 1.1, 2], [9000, 9100, 5, 95], 190, False),
        ([0, 1, 1, 2], [0, 100, 100, 200], 200, True),  # two readers at one moment
        ([0.01, 1, 2], [1, 100, 200], 200, True),  # the first read is a little late
        ([5, 6], [500, 600], 100, False),  # or very late
        ([3], [100], None, False),
    ],
)
def test_only_steps_that_are_certain_count(time_s, counter_j, energy_j, complete):
    total = ZoneTotal(ZONE, 0.0)
    total.add(time_s, counter_j)
    result = total.result(time_s[-1])
    assert (result.energy_j, result.complete) == (pytest.approx(energy_j), complete)


def test_readings_from_long_after_a_short_window_say_nothing_of_it():
    total = ZoneTotal(ZONE, 0.0)
    total.add([5.0, 6.0], [500.0, 600.0], end_s=0.2)
    assert total.result(0.2).energy_j is None
