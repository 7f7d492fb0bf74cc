import csv
import io
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.formats import series_csv
from gpuenergy_magic.measurement import result_of
from gpuenergy_magic.report.renderers.csv import unguard
from gpuenergy_magic.results.combine import combine
from gpuenergy_magic.results.result import Result
from tests.formats.logs.made_up import HEADER, query_rows, text
from tests.formats.made_up import two_gpus
from tests.report.made_up import phase, result
from tests.report.views import saved

SAMPLE = Path(__file__).parents[1] / "samples" / "series-1.csv"
LOG = text(HEADER, *query_rows())


def rows_of(made):
    return list(csv.DictReader(io.StringIO(saved(made, ".csv"), newline="")))


def test_the_export_is_as_its_sample():
    lines = [line.rsplit(",", 5) for line in saved(two_gpus(), ".csv").splitlines()]
    assert [line[0] for line in lines] == SAMPLE.read_text().splitlines()
    assert lines[0][1:] == ["is_reading", "id", "share_group", "host", "started_unix_s"]


def test_rows_carry_their_phase_gpu_and_marks():
    rows = rows_of(two_gpus())
    assert [row["label"] for row in rows[:5]] == ["load"] * 2 + ["'=train"] * 3
    assert [row["corrected_w"] for row in rows[:2]] == ["100", "700"]
    assert len({row["gpu_uuid"] for row in rows}) == 2
    assert {(row["simulated"], row["memory_mib"]) for row in rows} == {("true", "")}


@pytest.mark.parametrize("label", ["=1+1", " @x", "-3", "+3", "\t=1", "'quoted", 'a,"b"\r\nc', "é"])
def test_labels_come_back_and_are_never_formulas(label):
    cell = rows_of(result(phases=[phase(label, 0, 0.82)]))[0]["label"]
    assert unguard(cell) == label
    assert not cell.lstrip().startswith(tuple("=+-@"))


def test_the_data_frame_has_plain_values():
    frame = series_csv.data_frame(two_gpus())
    assert frame.groupby("label").corrected_w.max().to_dict() == {"load": 700, "=train": 300}
    assert frame.simulated.all()
    assert list(series_csv.data_frame(Result(duration_s=1)).columns) == list(frame.columns)


def test_without_pandas_the_error_says_what_to_do(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(GpuEnergyError, match="pip install pandas"):
        series_csv.data_frame(result())


def test_an_export_keeps_its_gap(read, tmp_path):
    rows = query_rows()
    first = read(text(HEADER, *rows[:41], *rows[60:]))
    first.save(tmp_path / "m.csv")
    m = ge.load(tmp_path / "m.csv")
    assert (m.complete, m.energy_j) == (False, pytest.approx(first.energy_j, rel=1e-5))


def test_two_exports_in_one_file_are_refused(read):
    rows = [f"{n},{100 * run},GPU-a,{run},false" for run in (1, 2) for n in range(5)]
    with pytest.raises(GpuEnergyError, match="several measurements"):
        read(text("time_s,corrected_w,gpu_uuid,uncertainty_j,simulated", *rows))


def test_control_characters_in_a_label_are_exported_as_text(read, tmp_path):
    read(LOG, windows=[(0, 1, "\x1b[2Ja\0b")]).save(path := tmp_path / "m.csv")
    assert not {0, 0x1B} & set(path.read_bytes())
    assert ge.load(path).phases[0].label == r"\x1b[2Ja\x00b"
    # Earlier releases wrote them as they were.
    assert read(path.read_text().replace(r"\x00", "\0")).phases[0].label == r"\x1b[2Jab"


@pytest.mark.parametrize("step", [1, -1], ids=["oldest first", "newest first"])
def test_of_rows_that_rounding_gave_one_time_the_latest_holds(read, step):
    rows = ["0.00,100", "1.00,100", "1.00,700", "2.00,700"][::step]
    m = read(text("time_s,corrected_w,gpu_uuid,simulated", *(f"{x},GPU-a,false" for x in rows)))
    assert m.energy_j == pytest.approx(800)


def test_an_export_that_a_spreadsheet_spoilt_says_so(read):
    def export(decimals):
        rows = (f"{i / 10:.{decimals}f},100,GPU-a,false,1,côté" for i in range(31))
        return text("time_s,corrected_w,gpu_uuid,simulated,phase,label", *rows)

    assert read(export(1)).warning_codes == []
    assert read(export(0)).warning_codes == ["export_rounded"]
    assert read(export(1).encode("cp1252")).warning_codes == ["export_garbled"]


def test_an_unknown_word_for_true_or_false_is_refused(read):
    rows = [f"{n},100,GPU-a,false,FAŁSZ" for n in range(5)]
    with pytest.raises(GpuEnergyError, match="'FAŁSZ' for complete"):
        read(text("time_s,corrected_w,gpu_uuid,simulated,complete", *rows))


def test_trials_side_by_side_keep_their_own_labels(read):
    trials = []
    for n in (0, 1):
        log = text("t,uuid,power", *(f"{i / 10},GPU-{n},{100 * (n + 1)}" for i in range(101)))
        trial = result_of(read(log, windows=[(0, 10, f"t{n}")]))
        trials.append(replace(trial, id=f"id{n}", started_unix_s=1.9e9 + n))
    m = read(saved(combine(trials), ".csv"))
    assert (m.complete, m.energy_j) == (True, pytest.approx(3000))
    energies_j = {label: usage.energy_j for label, usage in m.by_label.items() if label}
    assert energies_j == pytest.approx({"t0": 1000, "t1": 2000})
    assert ge.total(m, *map(ge.Measurement, trials)).energy_j == pytest.approx(3000)


def test_the_export_of_a_shared_request_is_still_an_estimate(read):
    assert (
        "share_estimate" in read(saved(replace(two_gpus(), share_group="a"), ".csv")).warning_codes
    )
    assert "share_estimate" not in read(saved(two_gpus(), ".csv")).warning_codes
