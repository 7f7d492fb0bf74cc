import subprocess
import sys
from datetime import datetime, timedelta

import numpy as np
import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.errors import GpuEnergyError
from tests.formats.logs.made_up import SAMPLES, step_w, text, warned

TIMES_S = [i / 10 for i in range(101)]
ENERGY_J = pytest.approx(1402.5, rel=0.002)


def dmon(times):
    names = "#Time  gpu  pwr gtemp mtemp  sm  pclk" if times else "# gpu  pwr gtemp mtemp  sm  pclk"
    lines = []
    for i in range(21):
        lines += [names, "# Idx    W     C     C   %   MHz"] * (i % 8 == 0)
        clock = f"{(86390 + i) // 3600 % 24:02}:{(86390 + i) // 60 % 60:02}:{(50 + i) % 60:02}"
        lines += [
            f" {clock * times}    {gpu}  {'-' if (i, gpu) == (5, 0) else watts}  40  -  99  1410 "
            for gpu, watts in enumerate((100, 300))
        ]
    return lines


def test_dmon_over_midnight(read):
    m = read(text(*dmon(times=True)))
    assert [gpu.energy_j for gpu in m.gpus] == pytest.approx([2000, 6000], rel=0.001)
    assert (m.utilization_pct, m.sm_clock_mhz, m.peak_temperature_c) == (99, 1410, 40)
    assert not warned(m, "lines_unread")


def test_the_tail_of_a_dmon_log(read):
    assert read(text(*dmon(times=True)[4:])).duration_s == 19


def test_dmon_without_times_or_power(read):
    log = text(*dmon(times=False))
    with pytest.raises(GpuEnergyError, match="--interval"):
        read(log)
    assert read(log, interval_s=2).energy_j == pytest.approx(16000, rel=0.001)
    with pytest.raises(GpuEnergyError, match="no power column"):
        read(log.replace("pwr", "enc"))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("time_s,power_w", lambda t, p: f"{t + 5},{p}"),
        ("", lambda t, p: f"{t},{p}"),
        ("# time_s power_w", lambda t, p: f"{t:.18e} {p:.18e}"),
        ("Power (mW);Time (ms)", lambda t, p: f"{p * 1000:.0f};{t * 1000:.0f}"),
        ("time,power\nms,W", lambda t, p: f"{t * 1000:.0f},{p}"),
        (",timestamp,power", lambda t, p: f"7,{1700000000000 + round(t * 1000)},{p}"),
        ("timestamp,power.draw [W]", lambda t, p: f"{45365.5 + t / 86400:.12f},{p}"),
    ],
)
def test_a_plain_table(read, header, row):
    m = read(text(header, *(row(t, step_w(t)) for t in TIMES_S)), gpu_name="A100")
    assert (m.energy_j, m.duration_s) == (ENERGY_J, pytest.approx(10, abs=1e-4))


def test_milliwatts_are_not_taken_for_watts(read):
    log = text(*["250000"] * 11)
    with pytest.raises(GpuEnergyError, match="power_mw"):
        read(log, interval_s=1)
    assert read(log, interval_s=1, columns="power_mw").energy_j == pytest.approx(2500)


@pytest.mark.parametrize("line", ["{:.6f}", "{:.2f} W", "{:.18e}"])
@pytest.mark.parametrize("times", [{"interval_s": 0.1}, {"duration_s": 10}])
def test_one_reading_on_each_line(read, line, times):
    log = text(*(line.format(step_w(t)) for t in TIMES_S))
    m = read(log, gpu_name="A100", **times)
    assert (m.energy_j, m.duration_s) == (ENERGY_J, pytest.approx(10))
    with pytest.raises(GpuEnergyError, match=r"--interval.*--duration"):
        read(log)


@pytest.mark.parametrize(
    "options",
    [
        {"interval_s": 0},
        {"interval_s": float("nan")},
        {"duration_s": "10"},
        {"interval_s": 1, "duration_s": 1},
        {"gpu_count": 0},
        {"source": "counter"},
    ],
)
def test_bad_options(read, options):
    with pytest.raises(GpuEnergyError, match="--" + next(iter(options)).partition("_")[0]):
        read(text("1", "2"), **options)


def test_tagged_lines_among_a_programs_output(read):
    lines = ['{"epochs": 3}', "time,power"]
    for t in TIMES_S:
        stamp_us = 1_700_000_000_000_000 + round(t * 1e6)
        lines += [f"C:{stamp_us}:705", f"working...W:{stamp_us}:{step_w(t) * 1000:.0f}", "W: 3"]
    m = read(text(*lines) + "W:1700000010100000:60", gpu_name="A100")
    assert (m.energy_j, m.duration_s, m.sm_clock_mhz) == (ENERGY_J, 10, 705)
    assert m.started_at == "2023-11-14T22:13:20+00:00"
    assert warned(m, "last_reading_cut")
    with pytest.raises(GpuEnergyError, match="no power"):
        read(text("C:1700000000000000:705"))


def k20_trace(command="./app arg "):
    """150 W from 2 to 4 s over 48 W, seen through the K20's lag, with a limit of 160 W."""
    time_s = (np.arange(700) * 0.014).round(6)
    rise, fall = (-np.expm1(-np.maximum(time_s - edge_s, 0) / 0.84) for edge_s in (2, 4))
    power_w = (48 + 102 * (rise - fall) + np.random.default_rng(0).normal(0, 0.2, 700)).round(3)
    true_w, active_s, active_j = list(power_w), 0.0, 0.0
    for i in range(1, 699):
        slope = (power_w[i + 1] - power_w[i - 1]) / (time_s[i + 1] - time_s[i - 1])
        true_w[i] = min(max(power_w[i] + 0.84 * slope, 0), 160)
        if true_w[i] > 55:
            active_s, active_j = active_s + 0.014, active_j + 0.014 * true_w[i]
    content = text(
        *("K20Power 1.1\t#version", "node7\t#hostname", f"{command}\t#command line", ""),
        *(f"{active_s:.4f}\t#active time [s]", f"{active_j:.4f}\t#active energy [J]", ""),
        "time [s]\tpower [W]\ttrue power [W]",
        *map("{:.6f}\t{:.3f}\t{:.3f}".format, time_s, power_w, true_w),
    )
    return content, true_w, active_s, active_j


def test_k20powers_profile_reproduces_its_file(read):
    content, true_w, active_s, active_j = k20_trace()
    m = read(content, profile="k20power")
    assert m.gpus[0].series.corrected_w == pytest.approx(true_w, abs=1e-6)
    assert (m.active.duration_s, m.active.energy_j) == pytest.approx((active_s, active_j))
    assert m.energy_j == pytest.approx(0.014 * sum(true_w[1:]))
    assert (m.host, m.simulated, m.warnings) == ("node7", False, [])


def test_a_k20power_file_through_the_estimator(read):
    m = read(k20_trace()[0], gpu_name="Tesla K20c", windows=[(2, 4)])
    assert m.phases[0].energy_j == pytest.approx(300, rel=0.02)
    assert m.phases[0].uncorrected_energy_j < 230


def test_a_simulated_k20power_file_says_so(read):
    assert read(k20_trace("GPUENERGY_SIMULATE=1 ./app ")[0]).simulated


def test_a_profile_file_serves_for_a_log_from_elsewhere():
    m = ge.load(SAMPLES / "logs" / "h100-noheader.csv", profile=SAMPLES / "profile-1.json")
    assert (m.gpus[0].profile.provenance, m.gpus[0].profile.kind) == ("calibrated", "average")


def test_milliseconds_taken_for_seconds_are_pointed_out(read):
    log = text("time,power", *(f"{i * 100},{300 + i / 10}" for i in range(50)))
    assert warned(read(log), "sparse_log", "100 s")
    assert warned(read(log), "time_unit_assumed", "--columns time_ms,power")
    assert not read(log, columns="time_ms,power", gpu_name="A100").warnings


@pytest.mark.parametrize("header", ["time,power", ""])
@pytest.mark.parametrize("apart_ms", [2, 5, 50, 50.125])
@pytest.mark.parametrize("low_w", [200, 100], ids=["constant", "two levels"])
def test_times_that_may_be_milliseconds_get_the_flag_that_settles_it(read, header, apart_ms, low_w):
    times_ms = [*np.arange(0, 1999, apart_ms), 2000]
    log = text(header, *(f"{t},{200 if 500 < t <= 1500 else low_w}" for t in times_ms))
    m = read(log)
    assert m.duration_s == 2000
    assert warned(m, "time_unit_assumed", "--columns time_ms,power")
    settled = read(log, columns="time_ms,power", gpu_name="A100")
    assert settled.energy_j == pytest.approx(200 + low_w, rel=0.02)
    assert not warned(settled, "time_unit_assumed")


@pytest.mark.parametrize(
    ("name", "time"),
    [
        ("time_s", str),
        ("time", "{} s".format),
        ("time", lambda i: 1_930_000_000 + i),
        ("time", lambda i: i / 10),
        ("time", str),
        ("time", lambda i: f"{i * 1.003:.3f}"),
        ("time", lambda i: f"{i * 2.003:.3f}"),
    ],
)
def test_times_that_are_clearly_seconds_get_no_warning(read, name, time):
    log = text(f"{name},power", *(f"{time(i)},200" for i in range(1001)))
    assert read(log, gpu_name="A100").warnings == []


def test_times_that_may_be_minutes_and_seconds_get_the_flag_that_settles_it(read):
    log = text("elapsed,power", *(f"{i // 60:02}:{i % 60:02},200" for i in range(0, 101, 2)))
    assert warned(read(log), "time_unit_assumed", "60 times too high: give --interval 2")
    assert read(log, interval_s=2).energy_j == pytest.approx(20_000)


@pytest.mark.parametrize("header", ["timestamp,power", "unix_date,power"])
@pytest.mark.parametrize(
    ("form", "started_at"),
    [
        ("%Y%m%d%H%M%S", "2025-03-14T23:59:30"),
        ("%Y%m%d_%H%M%S", "2025-03-14T23:59:30"),
        ("%Y%m%dT%H%M%S.%fZ", "2025-03-14T23:59:30+00:00"),
        ("%Y-%m-%d_%H-%M-%S", "2025-03-14T23:59:30"),
        ("%d.%m.%Y %H.%M.%S", "2025-03-14T23:59:30"),
        ("%Y-%m-%d %H:%M:%S+02", "2025-03-14T23:59:30+02:00"),
        ("%Y-%m-%d %H:%M:%S-03:30", "2025-03-14T23:59:30-03:30"),
        ("%H:%M:%S:123", None),
        ("%b %d %H:%M:%S", None),
        ("0 days %H:%M:%S", None),
    ],
)
def test_stamps_as_scripts_write_them(read, header, form, started_at):
    stamps = (datetime(2025, 3, 14, 23, 59, 30) + timedelta(seconds=i) for i in range(61))
    m = read(text(header, *(f"{stamp:{form}},200" for stamp in stamps)), gpu_name="A100")
    assert (m.energy_j, m.started_at, m.warnings) == (pytest.approx(12_000), started_at, [])


@pytest.mark.parametrize(
    ("header", "row", "footer"),
    [
        ("time_s,power_w,average", "{},200,45.5", ""),
        ("time_s,Average (W),Power (W)", "{},45.5,200", ""),
        ('"time_s, power.draw [W]"', '"{}, 200.00 W"', ""),
        ("time_s,GPU 0,GPU 1,CPU", "{},150 W,50 W,30 W", ""),
        ("time_s,power_w", "{},200", "^C"),
        ("Date,Time,GPU Power [W],", "1.3.2025,14:0:{}.5,200,", ",,GPU [#0]: NVIDIA RTX A4000: ,"),
    ],
)
def test_tables_as_spreadsheets_and_monitors_leave_them(read, header, row, footer):
    m = read(text(header, *map(row.format, range(11)), footer), gpu_name="A100")
    assert (m.energy_j, m.warnings) == (pytest.approx(2000), [])


@pytest.mark.parametrize("missing", ["nan", "None", "null"])
def test_a_scripts_missing_reading_keeps_its_turn(read, missing):
    m = read(text("power", *(missing if i == 5 else "200" for i in range(11))), interval_s=1)
    assert m.energy_j == pytest.approx(2000)
    assert warned(m, "readings_missing", "1 of 11")


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("time,source,power", "N,nvml,200\nN,ipmi,350"),
        ("time,metric,power", "N,draw,200\nN,limit,350"),
        ("", '{"t": N, "devices": [{"type": "gpu", "power": 200}, {"type": "cpu", "power": 50}]}'),
    ],
)
def test_other_sources_and_limits_are_not_added_as_gpus(read, header, rows):
    with pytest.raises(GpuEnergyError, match="not all whole GPUs"):
        read(text(header, *(rows.replace("N", str(i)) for i in range(20))))


def test_a_monotonic_clock_in_nanoseconds_is_not_read_as_seconds(read):
    log = text("time,power", *(f"{86_400 * 10**9 + i * 10**8},200" for i in range(11)))
    with pytest.raises(GpuEnergyError, match="--columns time_ns,power"):
        read(log)


def test_microseconds_in_a_windows_code_page_are_not_seconds(read):
    log = text("Time (µs),Power (W)", *(f"{i * 100_000},200" for i in range(11)))
    assert read(log.encode("cp1252")).duration_s == pytest.approx(1)


def test_the_sample_of_our_own_k20power_trace_opens():
    sample = SAMPLES / "k20power-1.1.trace"
    measurement = ge.load(sample, gpu_name="H100", source="buffer")
    assert (measurement.simulated, measurement.host) == (True, "node7")
    time_s, _, true_w = np.loadtxt(sample, skiprows=8).T
    assert measurement.energy_j == pytest.approx(np.diff(time_s) @ true_w[1:], rel=0.01)


def test_a_program_may_fork_after_reading_a_log():
    code = f"""import os, signal, sys, gpuenergy_magic as ge
ge.load({str(SAMPLES / "logs" / "h100-query.csv")!r})
if not os.fork():
    signal.alarm(30)
    sys.exit()
print(os.wait()[1])"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "0\n"


def test_ctrl_c_inside_duckdb_is_a_keyboard_interrupt(read, monkeypatch):
    def interrupted(config):
        raise RuntimeError("Query interrupted")

    monkeypatch.setattr("duckdb.connect", interrupted)
    with pytest.raises(KeyboardInterrupt):
        read("t,power\n0,100\n1,100\n")
