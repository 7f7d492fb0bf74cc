"""Statements for a paper, flat numbers and data frames."""

import html
import math
import re
from dataclasses import replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import gpuenergy_magic as ge
from gpuenergy_magic.measurement import result_of
from gpuenergy_magic.results.combine import combine
from gpuenergy_magic.results.cpu_energy import CpuResult
from gpuenergy_magic.results.result import LabelUsage
from gpuenergy_magic.studies.sweep import Point, sweep_of
from tests.studies.conftest import a_run

SAMPLES = Path(__file__).parents[1] / "samples"
STUDIES = ["repeat-1", "comparison-1", "sweep-1", "session-1", "total-1", "step-profile-1"]
AWKWARD = r"[a]_b *c* | <i>&amp; $x$ 50% #1 \input{x} --~^ `é` 训"


def rank(number, start_s, **more):
    """One hour at 1 kW, on a GPU of its own."""
    known = {"id": f"{number}@{start_s}", "host": "n1", "started_unix_s": 1e9 + start_s}
    return ge.Measurement(a_run(3.6e6, 3600, gpu={"uuid": f"GPU-{number}"}, **known, **more))


def run_log(attempts):
    """What loading a run log gives."""
    return ge.Measurement(combine(map(result_of, attempts)))


def saved(result, path):
    result.save(path)
    return path.read_text(encoding="utf-8")


def test_ranks_and_a_restart_are_stated_with_hours_energy_and_carbon(monkeypatch, tmp_path):
    monkeypatch.setenv("GPUENERGY_PUE", "1.2")
    monkeypatch.setenv("GPUENERGY_CO2_G_PER_KWH", "300")
    total = run_log(ge.total([rank(0, 0), rank(1, 2), rank(0, 9000), rank(1, 9001)]).parts)
    for fact in ("2 ranks at a time, with 1 restart", "4.00 GPU-hours", "1.4 kg CO₂e"):
        assert fact in total.methods()
    assert "single run" not in total.methods()
    text = saved(total, tmp_path / "t.md")
    assert text.startswith("---\nco2_eq_emissions:\n  emissions: 1440\n")
    assert 'hardware_used: "2 × NVIDIA H100"\n---\n' in text
    for row in ("GPU-hours | 4.00", "Ranks measured | 2", "Restarts | 1", "PUE | 1.2"):
        assert f"| {row} |" in text
        assert row.replace("|", "&") in saved(total, tmp_path / "t.tex")


@pytest.mark.parametrize(
    ("parts", "said"),
    [
        ([rank(0, 0, label="train"), rank(0, 3600, label="test")], "1 rank at a time, with 0"),
        ([rank(0, 0), rank(1, -3000), rank(1, 700)], "2 ranks at a time, with 1 restart"),
        ([rank(n, 0, command=["torchrun"]) for n in (0, 1)], "2 measurements ran at a time"),
    ],
)
def test_only_ranks_and_restarts_are_called_so(parts, said):
    assert said in run_log(parts).methods()


def test_a_total_and_a_single_run_claim_no_ranks_or_restarts(tmp_path):
    total = ge.total([rank(0, 0), rank(1, 2), rank(0, 9000)])
    assert "At most 2 measurements ran at a time." in total.methods()
    assert not re.search("rank|restart", total.methods())
    assert "| Restarts seen | at most 1 |" in saved(total, tmp_path / "t.md")
    assert "| Restarts seen | 0 |" in saved(ge.total([rank(0, 0)]), tmp_path / "t.md")
    assert "Restarts" not in saved(rank(0, 0), tmp_path / "m.md")


def test_a_choice_is_open_if_a_point_lacks_readings(repeated):
    results = {"whole": repeated(100, 100), "partial": repeated(50, 50, complete=False)}
    swept = sweep_of([Point(name=name, values={}, result=one) for name, one in results.items()])
    choice = swept.choose()
    assert (choice.name, choice.clear) == ("whole", False)
    assert "missing: partial" in choice.reason


def test_the_hosts_energy_and_the_counts_are_given(tmp_path):
    cpu = CpuResult(name="package-0", kind="package", energy_j=1.8e6, complete=True)
    measurement = rank(0, 0, host_energy_j=1.8e6, cpus=[cpu], counts={"input tokens": 5.0})
    assert "| CPU energy (kWh) | 0.500 |" in saved(measurement, tmp_path / "m.md")
    flat = measurement.to_dict()
    assert (flat["host_energy_j"], flat["counts/input_tokens"]) == (1.8e6, 5)


def test_a_single_run_has_kwh_and_no_made_up_emissions(tmp_path):
    assert "0.0100 kWh in 0.0100 GPU-hours" in ge.Measurement(a_run(36_000, 36)).methods()
    assert "co2" not in saved(rank(0, 0), tmp_path / "m.md").lower()


@pytest.mark.parametrize("suffix", ["md", "tex"])
def test_a_simulated_or_incomplete_figure_says_so_in_each_piece(monkeypatch, tmp_path, suffix):
    monkeypatch.setenv("GPUENERGY_CO2_G_PER_KWH", "300")
    total = ge.total([rank(0, 0, simulated=True, complete=False)])
    blocks = saved(total, tmp_path / f"t.{suffix}").split("\n\n")
    assert all("at least" in block for block in blocks)
    assert all("SIMULATED" in block for block in blocks if not block.startswith("|"))


def test_labels_stay_text(repeated, tmp_path):
    comparison = ge.compare(**{AWKWARD: repeated(1, 1), "1. b": repeated(2, 2)})
    page = MarkdownIt("js-default", {"html": True}).render(saved(comparison, tmp_path / "c.md"))
    assert f">{html.escape(AWKWARD)}</td>" in page
    assert set(re.findall(r"<(\w+)", page)) == {"p", "table", "thead", "tbody", "tr", "th", "td"}
    assert (
        r"{[}a{]}\_b {*}c{*} \textbar{} \textless{}i\textgreater{}\&amp; \$x\$ 50\% \#1 "
        r"\textbackslash{}input\{x\} -{}-\textasciitilde{}\textasciicircum{} \`{}\'{e}\`{} "
        r"{\ifdefined\Umathcode 训\else[U+8BAD]\fi} & baseline"
    ) in saved(comparison, tmp_path / "c.tex")


@pytest.mark.parametrize("name", [*STUDIES, "measurement-v1"])
def test_every_result_has_a_statement_flat_numbers_and_a_frame(name, tmp_path):
    result = ge.load(SAMPLES / f"{name}.json")
    assert "\n| :--- |" in saved(result, tmp_path / "r.md")
    assert r"\begin{tabular}" in saved(result, tmp_path / "r.tex")
    flat = result.to_dict()
    assert {type(value) for value in flat.values()} == {float}
    assert all(re.fullmatch(r"[\w-]+(/\w+)?", key) for key in flat)
    assert flat.get("energy_j") == getattr(result, "energy_j", None)
    assert len(result.to_dataframe())


def test_a_wide_latex_table_shrinks_and_wraps_and_a_narrow_one_does_not(repeated, tmp_path):
    def table(name):
        comparison = ge.compare(a=repeated(99, 101), **{name: repeated(99, 102)})
        return saved(comparison, tmp_path / "c.tex").partition(r"\medskip")[2]

    assert "\n\\small\\setlength" in saved(rank(0, 0), tmp_path / "m.tex")
    assert "\n\\small" not in (wide := table("b" * 60))
    assert r"\begin{tabular}{p{" in wide
    assert r"b\allowbreak{}b" in wide
    profile = saved(ge.load(SAMPLES / "step-profile-1.json"), tmp_path / "p.tex")
    assert r"\multicolumn{8}{l}{\quad 82\% estimated: custom operator} \\" in profile


def test_a_latex_table_is_split_by_its_lines_so_that_no_row_is_cut_off(repeated, tmp_path):
    def pages(name):
        points = [Point(name=f"{name}{n}", values={}, result=repeated(9 + n)) for n in range(30)]
        return saved(sweep_of(points), tmp_path / "s.tex").count(r"\begin{tabular}")

    assert (pages("short"), pages("long " * 12) > 1) == (1, True)


def test_labels_become_keys_and_columns(run):
    def labelled(train_j):
        usage = LabelUsage(count=1, duration_s=0.5, energy_j=train_j, complete=True)
        return replace(run(100), by_label={"train": usage, "a b": usage, "a.b": usage})

    repeat = ge.Repeated.from_runs([labelled(60), labelled(62)])
    assert repeat.to_dataframe()["train/energy_j"].tolist() == [60, 62]
    assert [repeat.to_dict()[f"{key}/energy_j"] for key in ("train", "a_b", "a_b_3")] == [61] * 3
    failed = Point(name="n=2", values={"n": 2}, error="No memory")
    swept = sweep_of([Point(name="n=1", values={"n": 1}, result=repeat), failed])
    frame = swept.to_dataframe()
    assert (frame["value_n"].tolist(), frame["a b/energy_j"][0]) == ([1, 2], 61)
    assert swept.to_dict()["n_1/energy_j"] == 100
    assert math.isnan(swept.to_dict()["n_2/energy_j"])
    assert ge.total(repeat.runs[:1]).to_dataframe()["train/energy_j"].tolist() == [60]


def test_a_frame_has_nan_for_unknown_figures_and_can_be_filtered_by_its_flags(repeated):
    failed = Point(name="n=2", values={"n": 2}, error="No memory")
    points = [Point(name="n=1", values={"n": 1}, result=repeated(100)), failed]
    frame = sweep_of(points).to_dataframe()
    for name in ("power_limit_w", "duration_uncertainty_s", "energy_per_unit_j", "work_count"):
        assert (frame[name].dtype, frame[name].isna().all()) == (float, True)
    assert frame[frame["complete"]]["name"].tolist() == ["n=1"]
    assert frame["work_unit"].dtype != float
    assert repeated(None).to_dataframe()["energy_j"].dtype == float


@pytest.mark.parametrize("length_s", [0.05, 6])
def test_overlapping_windows_of_one_label_count_each_moment_once(tmp_path, length_s):
    log = tmp_path / "power.csv"
    log.write_text("time_s,power_w\n" + "".join(f"{n / 50},100\n" for n in range(501)))
    windows = [(1 + n / 100, 1 + n / 100 + length_s, "request") for n in range(200)]
    result = ge.load(log, windows=windows)
    usage, covered_s = result.by_label["request"], 1.99 + length_s
    assert (usage.energy_j, usage.duration_s) == pytest.approx((100 * covered_s, covered_s))
    assert f" {covered_s / 10:.0%} " in repr(result)


def test_greek_letters_in_a_name_are_set_as_such_in_latex(repeated, tmp_path):
    repeated(1, label="λ ≤ 0.1").save(tmp_path / "a.tex")
    assert r"$\lambda$ $\le$ 0.1" in (tmp_path / "a.tex").read_text(encoding="utf-8")
