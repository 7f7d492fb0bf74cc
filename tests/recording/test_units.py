"""Work that is counted in several units."""

import subprocess
import sys

import pytest
from click.testing import CliRunner

import gpuenergy_magic as ge
from gpuenergy_magic.cli import total
from gpuenergy_magic.devices.simulated.cards import Card
from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.measurement import recording_of
from gpuenergy_magic.notebook.flags import MEASURE
from gpuenergy_magic.recording.count_timeline import CountTimeline
from gpuenergy_magic.recording.marks import MOST_UNITS

BOTH = {"in": 100, "out": 8}


def serve(outputs=8):
    with ge.label("prompt"):
        ge.burn(0.2)
        ge.count(100, "in")
    with ge.label("reply"):
        ge.burn(0.2)
        ge.count(outputs, "out")


def measured(body=serve, **options):
    with ge.measure(**options) as m:
        body()
    return m


@pytest.mark.parametrize(("per", "unit"), [(None, "in"), ("out", "out")])
def test_every_unit_is_kept_and_figures_are_per_the_chosen_one(
    fake_time, world, tmp_path, per, unit
):
    m = measured(per=per, log=tmp_path / "run.log")
    m.save(tmp_path / "m.json")
    for one in (m, ge.load(tmp_path / "m.json"), ge.load(tmp_path / "run.log"), ge.total(m)):
        assert (one.counts, one.work.unit) == (BOTH, unit)
        assert one.energy_per_unit_j == pytest.approx(m.energy_j / BOTH[unit])
        labels = [one.by_label[name] for name in ("prompt", "reply")]
        assert [label.counts for label in labels] == [{"in": 100}, {"out": 8}]
        assert [label.work.unit for label in labels if label.work] == [unit]


def test_a_shared_request_is_per_the_chosen_unit(fake_time, world):
    m = measured(share=True, per="out")
    assert (m.counts, m.work.unit) == (BOTH, "out")


def test_a_reading_names_the_units_only_if_there_are_several(fake_time, world):
    with ge.measure() as m:
        ge.count(100, "in")
        assert "counts/in" not in m.read()
        ge.count(8, "out")
        running = m.read()
    for reading in (running, m.read()):
        assert (reading["work"], reading["counts/in"], reading["counts/out"]) == (100, 100, 8)


def test_a_chosen_unit_that_nobody_counts_gives_no_figure(fake_time, world):
    m = measured(per="uot")
    assert (m.energy_per_unit_j, m.warning_codes) == (None, ["unit_not_counted"])
    with pytest.raises(GpuEnergyError, match="no total per uot, since these counted in and out"):
        ge.total(measured(), per="uot")


def test_a_shared_request_says_that_its_chosen_unit_was_not_counted(fake_time, world):
    with ge.measure(share=True, per="uot") as m:
        ge.count(1, "out")
    assert "unit_not_counted" in m.warning_codes


def test_a_runaway_number_of_units_is_bounded(fake_time, world):
    m = measured(lambda: [ge.count(1, f"request {number % 500}") for number in range(1000)])
    assert list(m.counts.values()) == [2] * MOST_UNITS
    assert "too_many_units" in m.warning_codes


def test_a_total_counts_each_nested_unit_once(fake_time, world, tmp_path):
    with ge.measure() as outer:
        inner = measured(lambda: ge.count(5, "out"))
        serve()
    added = ge.total(inner, outer, measured(), per="in")
    assert (added.counts, added.work.unit) == ({"in": 200, "out": 21}, "in")
    added.save(tmp_path / "total.json")
    shown = CliRunner().invoke(total.command, [str(tmp_path / "total.json"), "--per", "out"])
    assert shown.output.index("21 out:") < shown.output.index("200 in:")


def test_a_total_is_per_a_unit_that_all_parts_count(fake_time, world):
    only_out = measured(lambda: (ge.burn(0.1), ge.count(2, "out")))
    assert ge.total(measured(), only_out).work.unit == "out"


def test_a_total_takes_the_work_from_a_copy_with_fewer_gpus(fake_time, simulate, tmp_path):
    simulate(Card(), Card())
    m = measured(gpus="all")
    m.save(tmp_path / "m.json")
    m.save(tmp_path / "m.csv")
    added = ge.total(ge.load(tmp_path / "m.json", gpus=0), tmp_path / "m.csv")
    assert (added.counts, added.by_label["reply"].counts) == (BOTH, {"out": 8})


def test_repeats_and_sweeps_are_per_the_chosen_unit(fake_time, world):
    repeated = ge.repeat(serve, number=2, runs=2, per="out")
    assert (repeated.counts, repeated.work.unit) == (BOTH, "out")
    assert repeated.by_label["reply"].work.count == 8
    assert "unit_not_counted" in ge.repeat(serve, number=1, runs=1, per="uot").warning_codes
    swept = ge.sweep(serve, {"outputs": [8, 16]}, number=1, runs=2, per="out")
    assert (swept.unit, [point.values for point in swept.best]) == ("out", [{"outputs": 16}])


def test_a_comparison_is_per_the_chosen_unit(fake_time, world):
    results = measured(), measured(lambda: serve(outputs=4))
    for per, ratio in ((None, 1), ("out", 2)):
        entry = ge.compare(*results, per=per).entries[1]
        assert entry.energy_ratio.value == pytest.approx(ratio, rel=0.1)
    with pytest.raises(GpuEnergyError, match="counted no uot"):
        ge.compare(*results, per="uot")


@pytest.mark.parametrize(
    ("line", "per"),
    [("--per 'output tokens' f(x)", "output tokens"), ("--per $n images f(x)", (4, "images"))],
)
def test_the_magics_take_a_unit_with_or_without_a_count(line, per):
    words, statement = MEASURE.split(line)
    assert (MEASURE.parse(words, {"n": 4}).per, statement) == (per, "f(x)")


def test_the_timeline_stays_bounded_and_keeps_every_count():
    timeline = CountTimeline()
    for number in reversed(range(50_000)):
        timeline.add(number / 50, "out" if number % 2 else "in", 1)
    times_s, totals = timeline.running_totals()
    assert len(times_s) <= 20_000
    assert times_s == sorted(times_s)
    counted = [round(time_s * 50) + 1 for time_s in times_s]
    assert list(map(sum, zip(*totals.values(), strict=True))) == counted


def test_a_log_says_that_counts_were_lost(fake_time, world, tmp_path):
    with ge.measure(log=tmp_path / "run.log") as m:
        serve()
        recording_of(m).marks.note_loss()
    for one in (m, ge.load(tmp_path / "run.log")):
        assert (one.complete, one.warning_codes) == (False, ["marks_lost"])


MOVED = """
import multiprocessing, os, sys, tempfile
import gpuenergy_magic as ge

with multiprocessing.get_context("spawn").Pool(1) as early:
    early.apply(ge.count, (1,))
    tempfile.tempdir = sys.argv[1]
    with ge.measure() as m:
        early.apply(ge.count, (20,))
        os.environ["TMPDIR"] = sys.argv[2]
        with multiprocessing.get_context("spawn").Pool(1) as late:
            late.apply(ge.count, (300,))
print(m.counts)
"""


def test_workers_find_a_parent_that_changed_its_temporary_directory(world, tmp_path_factory):
    folders = [tmp_path_factory.mktemp(name) for name in ("first", "second")]
    output = subprocess.check_output([sys.executable, "-c", MOVED, *folders], text=True)
    assert output == "{'units': 320.0}\n"
