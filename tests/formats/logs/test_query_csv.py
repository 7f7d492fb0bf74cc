import gzip
import random
import re
from datetime import datetime

import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.formats import text_file as text_module
from tests.formats.logs.made_up import HEADER, SAMPLES, query_rows, stamp, text, warned

ROWS = query_rows()
CLEAN = text(HEADER, *ROWS)
ENERGY_J = pytest.approx(1402.5, rel=0.002)
NO_UNITS = re.sub(r"(?<=\d) (W|%|MHz)", "", CLEAN)

SAME_AS_CLEAN = {
    "nounits": NO_UNITS,
    "noheader": text(*ROWS),
    "noheader and nounits": NO_UNITS.partition("\n")[2],
    "units in the values only": re.sub(r" \[\S+\]", "", CLEAN),
    "short names": CLEAN.replace("clocks.current.sm", "clocks.sm").replace("name", "gpu_name"),
    "header repeated": text(HEADER, *ROWS[:40], HEADER, *ROWS[40:]),
    "header only after a restart": text(*ROWS[:40], HEADER, *ROWS[40:]),
    "other columns after a restart": text(
        HEADER,
        *ROWS[:40],
        "power.draw [W], name, timestamp",
        *(", ".join(row.split(", ")[i] for i in (4, 1, 0)) for row in ROWS[40:]),
    ),
    "no final line break": CLEAN.rstrip(),
    "Windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": CLEAN.encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-be"),
    "semicolons and decimal commas": re.sub(r"(\d)\.(\d)", r"\1,\2", NO_UNITS.replace(", ", ";")),
    "quoted": text(*('"' + line.replace(", ", '","') + '"' for line in (HEADER, *ROWS))),
    "tabs": CLEAN.replace(", ", "\t"),
    "a title and empty cells": "GPU power, run 3\n,,,,\n" + CLEAN.replace("\n", ",,\n") + ",,,,\n",
    "thousands": NO_UNITS.replace(" 1410", '"1,410"'),
    "ISO stamps": CLEAN.replace("2024/03/14 ", "2024-03-14T"),
    "American stamps": re.sub(r"2024/03/14 (\S+),", r"3/14/2024 \1 AM,", CLEAN),
    "German stamps": CLEAN.replace("2024/03/14", "14.03.2024"),
    "minutes and tenths": re.sub(r"2024/03/14 10:(\S+)\d\d,", r"\1,", CLEAN),
    "newest first": text(HEADER, *ROWS[::-1]),
    "zero bytes after a crash": CLEAN + "\0" * 300,
}


@pytest.mark.parametrize("content", SAME_AS_CLEAN.values(), ids=SAME_AS_CLEAN)
@pytest.mark.parametrize("piece", [1 << 24, 4000])
def test_a_log_as_people_save_it_reads_as_the_clean_one(read, monkeypatch, content, piece):
    clean = read(CLEAN)
    monkeypatch.setattr(text_module, "PIECE_CHARACTERS", piece)
    m = read(content)
    assert m.energy_j == pytest.approx(clean.energy_j, rel=1e-6)
    assert (m.duration_s, m.complete) == (pytest.approx(10), True)
    assert [gpu.name for gpu in m.gpus] == ["NVIDIA A100-SXM4-80GB"]
    assert not [warning for warning in m.warnings if "no header" not in warning]


def test_the_log_gives_the_card_the_start_and_the_status(read):
    m = read(CLEAN)
    assert m.energy_j == ENERGY_J
    assert (m.gpus[0].source, m.gpus[0].profile.name) == ("average", "A100")
    assert (m.sm_clock_mhz, m.utilization_pct) == (1410, 50)
    assert (m.started_at, m.simulated) == ("2024-03-14T10:12:46", False)


def test_real_h100_logs_of_the_same_seconds_agree():
    window, logs = [(0.0, 5.9)], SAMPLES / "logs"
    query = ge.load(logs / "h100-query.csv", windows=window)
    assert (query.driver_version, query.gpus[0].power_limit_w.start) == ("580.178.04", 700)
    assert query.power_throttled_s == 0
    expected = query.phases[0]
    for name in ("h100-noheader.csv", "h100-dmon.txt"):
        other = ge.load(logs / name, gpu_name="H100", windows=window).phases[0]
        allowed_j = other.uncertainty_j + expected.uncertainty_j
        assert other.energy_j == pytest.approx(expected.energy_j, abs=allowed_j)


@pytest.mark.parametrize("cut", [1, 2, 5, 7, 20, 60])
def test_a_cut_last_line_never_gives_a_wrong_reading(read, cut):
    m = read(NO_UNITS.replace("60.25", "160.25")[: -cut - 1])
    assert m.gpus[0].series.raw_w.min() == pytest.approx(160.25, abs=0.06)
    assert bool(m.warnings) == (cut > 1)


@pytest.mark.parametrize("missing", ["[N/A]", "[Not Supported]", "[Unknown Error]", "N/A", ""])
def test_missing_readings_are_counted_and_never_zero(read, missing):
    rows = [row.replace("260.25 W", missing) if i == 50 else row for i, row in enumerate(ROWS)]
    m = read(text(HEADER, *rows))
    assert m.energy_j == ENERGY_J
    assert warned(m, "readings_missing", "1 of 101")


def test_a_stray_line_is_named(read):
    m = read(text(HEADER, *ROWS[:9], "Unable to determine the device handle", *ROWS[9:]))
    assert m.energy_j == ENERGY_J
    assert warned(m, "lines_unread", "line 11: 'Unable to determine")


def test_a_long_gap_is_reported_and_left_out(read):
    m = read(text(HEADER, *ROWS[:41], *ROWS[60:]), windows=[(0, 2), (4.5, 5.5)])
    assert m.energy_j == pytest.approx(1402.5 - 2 * 260.25, rel=0.01)
    assert warned(m, "gap")
    assert [m.complete, m.phases[0].complete, m.phases[1].energy_j] == [False, True, None]


@pytest.mark.parametrize("date", ["2024/03/14 ", "", "01/02/2024 "])
def test_midnight(read, date):
    log = text(HEADER, *query_rows(datetime(2024, 3, 14, 23, 59, 55)))
    following = {"2024/03/14 ": "2024/03/15 ", "": "", "01/02/2024 ": "02/02/2024 "}[date]
    m = read(log.replace("2024/03/14 ", date).replace("2024/03/15 ", following))
    assert (m.energy_j, m.duration_s, m.warnings) == (ENERGY_J, pytest.approx(10), [])


def test_a_clock_that_goes_back_loses_no_energy(read):
    m = read(text(HEADER, *ROWS[:50], *(row.replace(" 10:", " 09:") for row in ROWS[50:])))
    assert (m.energy_j, m.duration_s) == (ENERGY_J, pytest.approx(10))
    assert warned(m, "clock_went_back", "3599.9 s")


def test_a_clock_that_goes_forward_adds_none(read):
    m = read(text(HEADER, *ROWS[:15], *(row.replace(" 10:", " 11:") for row in ROWS[15:])))
    assert m.energy_j == pytest.approx(1402.5, rel=0.01)
    assert warned(m, "hour_skipped")


def test_rows_out_of_order(read):
    shuffled = random.Random(0).sample(ROWS, len(ROWS))
    swapped = [*ROWS[:10], ROWS[11], ROWS[10], *ROWS[12:]]
    for rows, code in ((shuffled, "rows_sorted"), (swapped, "stray_stamps")):
        m = read(text(HEADER, *rows))
        assert (m.energy_j, m.duration_s) == (ENERGY_J, pytest.approx(10))
        assert warned(m, code)


def test_stamps_that_lost_their_fraction_or_their_seconds(read):
    m = read(re.sub(r"\.\d{3},", ",", CLEAN), gpu_count=1)
    assert (m.energy_j, m.duration_s) == (ENERGY_J, pytest.approx(10))
    assert warned(m, "coarse_stamps")
    minutes = re.sub(r":\d\d\.\d{3},", ",", CLEAN)
    with pytest.raises(GpuEnergyError, match="--interval"):
        read(minutes)
    assert read(minutes, interval_s=0.1).energy_j == ENERGY_J


def two_gpus(identities=None, powers=("100.50", "300.50")):
    return [
        f"{stamp(i + gpu / 500)}, {identities[gpu] + ', ' if identities else ''}{powers[gpu]} W"
        for i in range(11)
        for gpu in (0, 1)
    ]


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(
    ("column", "identities"),
    [
        ("index", ("2", "5")),
        ("uuid", ("GPU-aaaaaaaa-1", "GPU-bbbbbbbb-2")),
        ("pci.bus_id", ("00000000:07:00.0", "00000000:0B:00.0")),
        ("name", ("Tesla T4", "Tesla V100")),
    ],
)
def test_gpus_are_told_apart(read, column, identities, header):
    m = read(text(*[f"timestamp, {column}, power.draw [W]"] * header, *two_gpus(identities)))
    assert [gpu.energy_j for gpu in m.gpus] == pytest.approx([1005, 3005], rel=0.001)
    assert m.complete


def test_gpus_selects_by_the_logs_own_index(read):
    log = text("timestamp, index, power.draw [W]", *two_gpus(("2", "5")))
    assert read(log, gpus=[5]).energy_j == pytest.approx(3005, rel=0.001)
    with pytest.raises(GpuEnergyError, match="2, 5"):
        read(log, gpus=[0])


@pytest.mark.parametrize(
    "log",
    [
        text("timestamp, power.draw [W]", *two_gpus()),
        text("timestamp, power.draw [W]", *two_gpus(powers=("200.50", "200.50"))),
        text("timestamp, name, power.draw [W]", *two_gpus(("Tesla T4", "Tesla T4"))),
        text("power.draw [W]", *["100.50 W", "300.50 W"] * 11),
    ],
)
def test_gpus_with_nothing_to_tell_them_apart(read, log):
    options = {} if "timestamp" in log else {"interval_s": 1}
    with pytest.raises(GpuEnergyError, match="--gpu-count 2"):
        read(log, **options)
    m = read(log, gpu_count=2, **options)
    assert (len(m.gpus), m.energy_j) == (2, pytest.approx(4010, rel=0.001))


def test_one_gpu_without_power_makes_the_total_a_lower_bound(read):
    rows = [row.replace("300.50 W", "[N/A]") for row in two_gpus(("0", "1"))]
    m = read(text("timestamp, index, power.draw [W]", *rows))
    assert (m.energy_j, m.gpus[1].energy_j) == (pytest.approx(1005, rel=0.001), None)
    assert not m.complete


def both_powers(instant):
    rows = (f"{stamp(i / 10)}, 200.00, {instant(i)}" for i in range(101))
    return text("timestamp, power.draw [W], power.draw.instant [W]", *rows)


def test_the_best_power_column_is_used_unless_source_says(read):
    def source(log, **options):
        return read(log, gpu_name="H100", **options).gpus[0].source

    restless = both_powers(lambda i: random.Random(i).choice([100, 300]))
    assert source(both_powers(lambda i: 200)) == "instant"
    assert source(both_powers(lambda i: 200), source="average") == "average"
    assert source(both_powers(lambda i: "[N/A]")) == "average"
    assert source(restless) == "average"
    assert source(restless, source="instant") == "instant"


def test_the_driver_and_gpu_name_choose_the_profile(read):
    rows = [f"{stamp(i / 10)}, 530.41.03, 200.00" for i in range(30)]
    log = text("timestamp, driver_version, power.draw [W]", *rows)
    assert "530" in read(log, gpu_name="RTX 3090").gpus[0].profile.name
    assert read(log).gpus[0].profile.name.startswith("Cautious")
    assert warned(read(log), "gpu_unnamed")


def test_a_change_of_limit_is_recorded(read):
    rows = [f"{stamp(i)}, 200.00, {400 if i < 5 else 250}.00" for i in range(11)]
    limit = read(text("timestamp, power.draw [W], power.limit [W]", *rows)).gpus[0].power_limit_w
    assert (limit.start, limit.end, limit.changes[0].time_s) == (400, 250, pytest.approx(5))


def test_columns_settles_a_log_with_no_header(read):
    log = text(*(f"{stamp(i)}, 100.25, 200.25" for i in range(11)))
    with pytest.raises(GpuEnergyError, match=r"(?s)several.*--columns"):
        read(log)
    m = read(log, columns="timestamp,module.power.draw.average,power.draw")
    assert m.energy_j == pytest.approx(2002.5)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (HEADER + "\n", "no readings"),
        (text(HEADER, ROWS[0]), "only one reading"),
        (CLEAN.replace("power.draw", "power.limit"), "no power column.*power.draw"),
        (re.sub(r"\S+ W$", "[N/A]", CLEAN, flags=re.M), "no power readings"),
        (re.sub(r"\S+ W$", "0.00 W", CLEAN, flags=re.M), "no power readings"),
        (re.sub(r"^[^,]*, ", "", CLEAN, flags=re.M), "no times.*--interval"),
        (CLEAN.replace("2024/03/14", "Thursday"), "line 2.*Thursday"),
        (gzip.compress(CLEAN.encode()), "compressed"),
        (text(*(f"{stamp(i)}, {i * 9}" for i in range(11))), "none of its 2 columns"),
        ("Dear diary,\nnothing happened.\n", "neither a table.*Dear diary"),
        (text("time_s,power_w,power_w", "0,50,25", "1,50,25"), "(?s)several power.*--columns"),
        (text("time_s,power_w,power_w.1", "0,50,25", "1,50,25"), "power_w.1"),
        (
            text(
                "timestamp, power.draw", *(f"{stamp(i / 50)}, 50" for i in range(99) if i % 5 < 4)
            ),
            "--gpu-count 4",
        ),
    ],
    ids=range(14),
)
def test_a_refusal_names_its_cause(read, content, cause):
    with pytest.raises(GpuEnergyError, match=cause):
        read(content)


def test_a_dropout_logged_as_zero_is_a_gap(read):
    m = read(
        text("time_s,power_w", *(f"{i / 10},{0 if 30 <= i < 70 else 400}" for i in range(101)))
    )
    assert not m.complete
    assert warned(m, "readings_missing", "40 of 101")


@pytest.mark.parametrize(("interval_s", "places"), [(0.0125, 2), (0.125, 1)])
def test_rounded_stamps_are_not_taken_for_several_gpus(read, interval_s, places):
    rows = (f"{i * interval_s + 1e-3:.{places}f},100" for i in range(161))
    assert read(text("time_s,power_w", *rows)).energy_j == pytest.approx(16_000 * interval_s)
