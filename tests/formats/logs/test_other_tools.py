"""Logs of other monitors and scripts, and tables whose figures cannot be a GPU's."""

import json
import os
import re
import shutil
import tempfile

import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.formats import text_file
from gpuenergy_magic.formats.logs import log_result
from gpuenergy_magic.sensors.profile_store import Learnt, choose_profile, keep
from tests.formats.logs.made_up import SAMPLES, stamp, text, warned
from tests.formats.logs.test_never_guess import CASES, table


def refusal(read, log):
    """A refusal's text, and the result of each --columns that it offers."""
    with pytest.raises(GpuEnergyError) as refused:
        read(log)
    offered = re.findall(r"give --columns (\S+)", str(refused.value))
    return str(refused.value), (read(log, columns=columns) for columns in offered)


@pytest.mark.parametrize(
    ("name", "energy_j"),
    [
        ("limit_flag.csv", 2800),
        ("unpadded_time.csv", 36_000),
        ("json_lines.jsonl", 2800),
        ("afterburner.hml", 9600),
    ],
)
def test_a_sample_gives_its_energy(name, energy_j):
    m = ge.load(CASES / name)
    assert m.energy_j == pytest.approx(energy_j, rel=0.001)
    assert not warned(m, "lines_unread")


def test_a_flag_is_no_power_limit(read):
    assert ge.load(CASES / "limit_flag.csv").gpus[0].power_limit_w.start is None
    log = table("t,power,power limit", lambda i: f"{i},100,300")
    assert read(log).gpus[0].power_limit_w.start == 300


def test_times_need_no_leading_zeros(read):
    log = table("time,power", lambda i: f"14:{(55 + i) // 60}:{(55 + i) % 60}.890,100")
    assert read(log).energy_j == pytest.approx(1000)


def test_a_log_gets_the_profile_of_a_live_measurement(read, tmp_path, monkeypatch):
    log = table("t,name,driver_version,power", lambda i: f"{i},NVIDIA Z900,580.1,100")
    cautious = choose_profile("NVIDIA Z900", "average", "580")
    learnt = type(cautious)(**vars(cautious) | {"name": "Learnt", "provenance": "learnt"})
    keep(Learnt(gpu="NVIDIA Z900", driver="580", source="average", profile=learnt, trusted=True))
    assert read(log).gpus[0].profile.name == "Learnt"
    rules = json.loads((SAMPLES / "profile-rules-v1.json").read_text())
    rules["rules"][0] |= {"gpu": "Z900", "sources": ["average"]}
    (tmp_path / "site.json").write_text(json.dumps(rules))
    monkeypatch.setattr(log_result, "SITE_PROFILE_DIRECTORY", tmp_path)
    assert read(log).gpus[0].profile.name == "Site H100"


@pytest.mark.parametrize("in_turn", [True, False])
@pytest.mark.parametrize(
    ("column", "labels"),
    [
        ("sensor", ["CPU Package", "GPU Package"]),
        ("sensor", ["GPU Core", "GPU Memory"]),
        ("device", ["cuda:0", "cpu"]),
        ("domain", ["package-0", "dram"]),
        ("gpu", ["0", "total"]),
        ("device", ["NVIDIA A100", "AMD EPYC 7763"]),
        ("component", ["gpu0", "motherboard"]),
    ],
)
def test_rows_that_are_not_all_gpus_are_refused(read, column, labels, in_turn):
    rows = [(i, label) for label in labels for i in range(600)]
    rows = [f"{i},{label},100" for i, label in (sorted(rows) if in_turn else rows)]
    with pytest.raises(GpuEnergyError, match=f"not all whole GPUs.*{labels[1]}"):
        read(text(f"time_s,{column},watts", *rows))


def test_sensors_that_are_all_gpus_add_up(read):
    log = table("t,sensor,watts", lambda i: f"{i // 2},GPU {i % 2} Power,100", 22)
    assert read(log).energy_j == pytest.approx(2000)
    log = table("t,device,watts", lambda i: f"{i // 2},{('alpha', 'beta')[i % 2]}:gpu0,100", 22)
    assert read(log).energy_j == pytest.approx(2000)
    with pytest.raises(GpuEnergyError, match="CPU Cores"):
        ge.load(CASES / "sensor_rows.csv")


@pytest.mark.parametrize(
    ("header", "cell", "cause", "powers_w"),
    [
        ("gpu_power_w", "5120", "too much", [5.12, 0.00512, 5120]),
        ("Power [W]", "250000", "too much", [250, 0.25]),
        ("power_mw", "250", "too little", [250, 0.25]),
        ("power", "0.25", "too little", [0.25, 250]),
    ],
)
def test_power_that_no_gpu_draws_is_refused(read, header, cell, cause, powers_w):
    message, results = refusal(read, table(f"t,{header}", lambda i: f"{i},{cell}"))
    assert cause in message
    assert [m.mean_power_w for m in results] == pytest.approx(powers_w, rel=0.01)


@pytest.mark.parametrize("apart_ms", [1, 2, 10])
def test_milliseconds_with_no_unit_are_refused(read, apart_ms):
    def row(i):
        return f"{i * apart_ms},{200 + i * apart_ms // 100 * 0.37:.2f}"

    message, results = refusal(read, table("time,power", row, 1000 // apart_ms + 1))
    assert "milliseconds" in message
    assert [m.duration_s for m in results] == pytest.approx([1, 1000])


def test_nanoseconds_with_no_unit_are_refused(read):
    message, results = refusal(read, table("elapsed,power", lambda i: f"{i * 10**8},100"))
    assert "too far apart" in message
    assert [m.duration_s for m in results][2] == pytest.approx(1)


def test_parts_of_a_day_with_no_unit_are_refused(read):
    log = table("time,power", lambda i: f"{0.5833 + i / 864000:.12f},100")
    message, results = refusal(read, log)
    assert "parts of a day" in message
    assert next(results).duration_s == pytest.approx(1, rel=1e-4)


def test_a_clock_is_preferred_to_times_with_no_unit(read):
    log = table("time,timestamp,power", lambda i: f"{2 * i},{stamp(i / 500)},100", 501)
    assert read(log).duration_s == pytest.approx(1)


@pytest.mark.parametrize(
    "preamble", ['{"run": "a"}', "Power,Fan\n300,1\n", "GPU: RTX 4090\nPower limit,450"]
)
def test_a_preamble_is_skipped(read, preamble):
    log = table(f"{preamble}\ntime_s,power_w", lambda i: f"{i},100")
    assert read(log).energy_j == pytest.approx(1000)


def test_a_load_in_long_steps_is_not_taken_for_milliseconds(read):
    assert read(table("t,power", lambda i: f"{i},{100 + i // 20 % 2 * 99}", 401)).duration_s == 400


@pytest.mark.parametrize("name", ["pwr_{}", "power{}", "Power {} (W)", "watts_{}", "power_w_{}"])
def test_numbered_power_columns_add_up(read, name):
    header = f"t,{name.format(0)},{name.format(1)},temp_0,temp_1"
    m = read(table(header, lambda i: f"{i},100,200,40,70"))
    assert [gpu.energy_j for gpu in m.gpus] == pytest.approx([1000, 2000])
    assert [gpu.peak_temperature_c for gpu in m.gpus] == [40, 70]


def wandb(i):
    gpus = {f"system.gpu.{n}.powerWatts": 100 * (n + 1) for n in (0, 1)}
    gpus |= {f"system.gpu.{n}.{key}": 30 + i for n in (0, 1) for key in ("gpu", "powerPercent")}
    return {"_wandb": True, "_timestamp": 1930000000 + i, "_runtime": i, **gpus}


@pytest.mark.parametrize(
    "records",
    [
        lambda i: [*[{"loss": 0.5, "_timestamp": 1930000000.5 + i}] * 60, wandb(i)],
        lambda i: [{"t": i, "gpu": {"power_w": 300, "name": 'A "B"\n'}, "cpu": {"power_w": 50}}],
        lambda i: [{"t": i, "metrics": {"power_mw": 300_000}}],
        lambda i: [{"t": i, "power_w": [100, 200]}],
        lambda i: [{"time": stamp(i), "gpus": [{"power.draw": 100}, {"power.draw": "200 W"}]}],
        lambda i: [{"t": i, "gpu": n, "power": 150, "loss": float("nan")} for n in (0, 1)],
        lambda i: [{"t": i, "system/gpu.0.powerWatts": 300}, {"t": i, "x": None}],
    ],
    ids=["wandb", "nested", "wrapped", "list", "gpustat", "a row for each GPU", "slash"],
)
def test_json_lines(read, records):
    m = read(text(*(json.dumps(record) for i in range(11) for record in records(i))))
    assert m.energy_j == pytest.approx(3000)
    assert not warned(m, "lines_unread")
    as_list = json.dumps([record for i in range(11) for record in records(i)], indent=1)
    assert read(as_list).energy_j == pytest.approx(3000)


@pytest.mark.parametrize("place", [0, 50, 100])
def test_a_power_of_null_is_a_missing_reading(read, place):
    records = [{"t": i / 10, "power_w": None if i == place else 280} for i in range(101)]
    m = read(text(*map(json.dumps, records)))
    assert m.energy_j == pytest.approx(2800)
    assert warned(m, "readings_missing")


def test_a_gpu_that_joins_json_lines_late_is_counted(read):
    records = [{"t": i / 10, "power_w": [100, 200] if i >= 600 else [100]} for i in range(1001)]
    m = read(text(*map(json.dumps, records)))
    assert [gpu.energy_j for gpu in m.gpus] == pytest.approx([10_000, 8000], rel=0.01)


def test_json_lines_that_are_damaged_or_unknown(read):
    lines = [json.dumps({"t": i, "draw": 100}) for i in range(11)]
    message, results = refusal(read, text(*lines, "", '{"t": 11, "dr'))
    (m,) = results
    assert "no power column" in message
    assert (m.energy_j, warned(m, "lines_unread", '"t": 11')) == (pytest.approx(1000), True)


def test_afterburners_share_of_the_limit_is_not_watts(read):
    log = (CASES / "afterburner.hml").read_text()
    assert read(log).gpus[0].name == "NVIDIA GeForce RTX 4070"
    with pytest.raises(GpuEnergyError, match="no power column"):
        read(log.replace(",W ", ",% "))


def test_a_wide_table_gets_a_few_short_hints(read):
    names = [f"Kern {n} Leistung [W]" for n in range(400)] + ["GPU Leistung [W]"]
    log = table(",".join(["time", *names]), lambda i: f"{i}{',5.5' * 400},175")
    message, results = refusal(read, log)
    assert len(message) < 1000
    assert next(results).energy_j == pytest.approx(1750)
    with pytest.raises(GpuEnergyError, match="no column 999"):
        read(log, columns="999=power_w")
    _, results = refusal(read, (CASES / "hint_omits_gpu.csv").read_text())
    assert next(results).mean_power_w == pytest.approx(175, rel=0.01)


@pytest.mark.parametrize("place", [0, 1, 6, 12])
def test_a_run_of_zero_bytes_is_skipped(read, place, monkeypatch):
    lines = table("time_s,power_w", lambda i: f"{i},100").splitlines(keepends=True)
    lines.insert(place, "\0" * 1_500_001)
    assert read("".join(lines)).energy_j == pytest.approx(1000)
    monkeypatch.setattr(text_file, "PIECE_CHARACTERS", 1000)
    if place == 0:  # a run that is longer than a piece
        assert read("".join(lines)).energy_j == pytest.approx(1000)


def test_dcgmi_dmon(read):
    rows = [f"GPU {n}     99     {100 * (n + 1)}.000    40" for _ in range(11) for n in (0, 1)]
    log = text("#Entity   GPUTL  POWER  TMPTR", "ID               W      C", *rows, "GPU-I 0 9 9 9")
    m = read(log, interval_s=1)
    assert (m.energy_j, m.utilization_pct) == (pytest.approx(3000), 99)
    assert m.warning_codes.count("lines_unread") == 0
    with pytest.raises(GpuEnergyError, match="--interval"):
        read(log)
    with pytest.raises(GpuEnergyError, match="no power column"):
        read(log.replace("POWER", "MCUTL"), interval_s=1)


def test_tegrastats_is_refused_by_name():
    with pytest.raises(GpuEnergyError, match="log of tegrastats"):
        ge.load(CASES / "tegrastats.log")


@pytest.mark.parametrize("name", [b"caf\xe9", b"[a]*"])
def test_any_name_serves_for_a_log_and_for_tmpdir(tmp_path, monkeypatch, name):
    (folder := tmp_path / os.fsdecode(name)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    path = shutil.copy(CASES / "json_lines.jsonl", folder)
    m = ge.load(path, gpu_name=folder.name, windows=[(0, 1, folder.name)])
    for suffix in ("json", "csv", "html"):
        m.save(folder / f"m.{suffix}")
    assert ge.load(folder / "m.json").energy_j == pytest.approx(2800)
