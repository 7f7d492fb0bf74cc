import csv
import json
from datetime import datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.cli.main import main
from gpuenergy_magic.cost import UsedFactors
from gpuenergy_magic.devices.simulated.cards import Card
from gpuenergy_magic.measurement import result_of
from gpuenergy_magic.notices import from_stored
from gpuenergy_magic.results.result import Result, Work
from gpuenergy_magic.system import clock
from tests.cli.commands import run_in_process
from tests.powercap import Powercap
from tests.report.made_up import gpu

SAMPLES = Path(__file__).parents[1] / "samples"
NOON = datetime(2026, 3, 1, 12, tzinfo=timezone.utc)
STEP_S = 0.25


def rank(start_s, power_w, board=0, *, zone_h=0, uuid=None, **more):
    """A measurement of one board, whose powers hold for `STEP_S` each."""
    duration_s, energy_j = len(power_w) * STEP_S, float(np.nansum(power_w)) * STEP_S
    usage = {"energy_j": energy_j, "uncertainty_j": 1.0, "complete": not np.isnan(power_w).any()}
    named = {"uuid": uuid} if uuid else {}
    started = (NOON + timedelta(seconds=start_s)).astimezone(timezone(timedelta(hours=zone_h)))
    usual = {"host": "node1", "started_at": started.isoformat(), "duration_s": duration_s}
    gpus = [gpu(board, [*power_w, 0.0], duration_s, **usage, **named)]
    return ge.Measurement(Result(**usage | usual | more, gpus=gpus))


def steady(start_s, duration_s, power_w=100.0, board=0, **more):
    return rank(start_s, [power_w] * round(duration_s / STEP_S), board, **more)


def invoke(*words):
    return run_in_process(main, *words)


def test_ranks_nodes_and_attempts_add_up_with_a_row_for_each_host():
    total = ge.total(
        steady(start_s, 10, board=board, host=host, work=Work(count=50, unit="tokens"))
        for board, host in enumerate(["node10", "node2", "node2"])
        for start_s in (0, 100)
    )
    assert (total.energy_j, total.uncertainty_j, total.complete) == (6000, 6, True)
    assert (total.duration_s, total.gpu_time_s, total.mean_power_w) == (20, 60, 300)
    assert (total.energy_per_unit_j, total.overlap_j, total.warnings) == (20, 0, [])
    rows = [(row.host, row.energy_j, len(row.gpus), row.part_count) for row in total.hosts]
    assert rows == [("node2", 4000, 2, 4), ("node10", 2000, 1, 2)]
    assert repr(total).startswith("6000 ± 6 J in 20.0 s · 6 measurements on 2 hosts · 3 × NVIDIA")
    assert "on 3 × NVIDIA H100" in total.methods()


def test_a_partial_overlap_is_cut_by_the_power_and_not_by_the_time():
    total = ge.total(rank(0, [100] * 8), rank(1, [100] * 4 + [700] * 4, zone_h=9))
    assert (total.energy_j, total.overlap_j, total.duration_s) == (900, 100, 3)
    assert "leaves out 100 J" in repr(total)


@pytest.mark.parametrize("seed", range(20))
def test_any_overlaps_and_gaps_give_the_energy_of_the_moments_seen(seed, tmp_path):
    random = np.random.default_rng(seed)
    truth_w, seen, ranks = random.uniform(70, 700, (2, 60)), np.zeros((2, 60), bool), []
    for _ in range(random.integers(1, 9)):
        board, (first, stop) = random.integers(2), np.sort(random.choice(61, 2, replace=False))
        power_w = truth_w[board, first:stop].copy()
        power_w[1:][random.random(stop - first - 1) < 0.1] = np.nan
        seen[board, first:stop] |= ~np.isnan(power_w)
        ranks.append(rank(float(first * STEP_S), power_w, board))
    energy_j = pytest.approx(truth_w[seen].sum() * STEP_S)
    (total := ge.total(ranks)).save(tmp_path / "t.json")
    assert total.energy_j == energy_j
    assert total.complete == all(one.complete for one in ranks)
    assert ge.total(ranks[::-1]).energy_j == energy_j
    assert ge.total(tmp_path / "t.json").energy_j == energy_j
    assert ge.total(total, *ranks).energy_j == energy_j


def test_a_long_series_is_thinned_without_losing_energy():
    power_w = np.random.default_rng(1).uniform(70, 700, 30_000)
    total = ge.total(rank(0, power_w[:20_000]), rank(2501, power_w[10_004:]))
    assert total.energy_j == pytest.approx(power_w.sum() * STEP_S, rel=1e-4)
    assert abs(total.energy_j - power_w.sum() * STEP_S) < total.uncertainty_j


@pytest.mark.parametrize("steps", [4, 1])
def test_cutting_into_a_saved_total_widens_the_interval(steps):
    coarse = ge.total(rank(steps * STEP_S, [100] * steps + [700] * steps))
    total = ge.total(rank(0, [100] * 2 * steps), coarse)
    assert abs(total.energy_j - 225 * steps) <= total.uncertainty_j


def test_a_cut_between_readings_is_as_exact_in_the_saved_total():
    total = ge.total(rank(0, [100] * 8), rank(1.1, [100] * 3 + [700] * 5))
    again = ge.total(total)
    assert (again.energy_j, again.uncertainty_j) == pytest.approx(
        (total.energy_j, total.uncertainty_j), abs=1e-3
    )


def test_a_board_is_its_uuid_whatever_its_host_is_called():
    total = ge.total(steady(0, 10, host="container-a"), steady(0, 10, host="container-b"))
    assert (total.energy_j, total.gpu_time_s) == (1000, 10)
    assert "on 1 × NVIDIA H100" in total.methods()
    simulated = ge.total([steady(0, 10, host=host, simulated=True) for host in "ab"])
    assert (simulated.energy_j, repr(simulated)[:9]) == (2000, "SIMULATED")


@pytest.mark.parametrize(
    "unknown", [{"started_at": None}, {"started_at": "noon"}, {"host": None, "uuid": "index-0"}]
)
def test_what_cannot_be_placed_counts_in_full_with_a_warning(unknown):
    total = ge.total(steady(0, 10, **unknown), steady(0, 5, **unknown))
    assert (total.energy_j, total.warning_codes) == (1500, ["overlap_unknown"])
    assert ge.total(steady(0, 10, **unknown)).warnings == []


def test_a_copy_adds_neither_energy_nor_work(tmp_path):
    (one := steady(0, 10, work=Work(count=5, unit="steps"))).save(tmp_path / "a.json")
    total = ge.total([one, tmp_path / "a.json", str(tmp_path / "a.json")])
    assert (total.energy_j, total.work.count, total.warning_codes) == (1000, 5, ["given_twice"])


def test_shares_add_up_except_where_the_whole_board_was_measured():
    share = {"notices": from_stored(["A share."], ["share_estimate"])}
    shares = [steady(0, 10, 50.0, **share), steady(0, 10, 50.0, **share)]
    assert ge.total(shares).energy_j == 1000
    assert ge.total(*shares, steady(2, 3)).energy_j == 1000
    assert ge.total(*shares, steady(5, 10)).energy_j == 1500


def test_a_logs_attempts_are_placed_one_by_one():
    attempts = [result_of(steady(0, 10)), result_of(steady(50, 10, complete=False))]
    log = ge.Measurement(Result(energy_j=2000, duration_s=20, attempts=attempts))
    total = ge.total(log, steady(55, 10))
    assert (total.energy_j, total.complete, len(total.parts)) == (2500, False, 3)


def test_unknown_is_never_zero():
    nothing = ge.Measurement(Result(duration_s=1.0, host="node2"))
    assert (ge.total(nothing).energy_j, ge.total(nothing).cost) == (None, None)
    assert ge.total(nothing).methods() == "No GPU energy was measured."
    total = ge.total(nothing, steady(0, 10))
    assert [row.energy_j for row in total.hosts] == [1000, None]
    assert repr(total).startswith("at least 1000")


@pytest.mark.parametrize(
    ("other", "count", "code"),
    [
        (steady(0, 1, board=1, work=Work(count=1, unit="images")), None, "part_units_differ"),
        (steady(0, 1, board=1), 5, "parts_without_work"),
        (steady(0, 1, work=Work(count=1, unit="steps")), 6, "work_may_overlap"),
    ],
)
def test_doubts_about_the_work_are_said(other, count, code):
    total = ge.total(steady(0, 10, work=Work(count=5, unit="steps")), other)
    assert (total.work and total.work.count, total.warning_codes) == (count, [code])


def test_a_run_holds_the_counts_of_the_ranks_inside_it():
    def counted(start_s, duration_s, steps, **more):
        return steady(start_s, duration_s, work=Work(count=steps, unit="steps"), **more)

    run = counted(0, 10, 8, command=["torchrun"])
    total = ge.total(run, counted(1, 8, 4), counted(2, 7, 4), counted(20, 1, 1))
    assert (total.energy_j, total.work.count, total.warnings) == (1100, 9, [])


def test_a_run_log_and_the_saved_result_of_one_attempt_are_the_same(world, fake_time, tmp_path):
    attempts = []
    for _ in range(2):
        with ge.measure(log=tmp_path / "run.log") as m:
            ge.burn(3.123456)
            ge.count(10, "steps")
        attempts.append(m.energy_j)
        fake_time.sleep(60)
    total = ge.total(tmp_path / "run.log", m)
    assert (total.energy_j, total.work.count) == (pytest.approx(sum(attempts)), 20)
    assert (total.duration_s, total.complete) == (pytest.approx(6.247, abs=0.01), True)


def test_live_shares_add_up_to_the_board(world, fake_time):
    with ge.measure() as whole, ge.measure(share=True) as a, ge.measure(share=True) as b:
        ge.burn(2.0)
    total = ge.total(a, b)
    assert (total.energy_j, total.uncertainty_j) == (pytest.approx(whole.energy_j, rel=0.01), None)
    assert ge.total(a, b, whole).energy_j == pytest.approx(whole.energy_j, rel=0.002)


def test_each_part_is_priced_by_its_own_factors_or_else_todays(monkeypatch):
    def site(board, **factors):
        return steady(0, 1, 3.6e6 * (board + 1), board, factors=UsedFactors(**factors))

    north = site(0, price_per_kwh=0.1, co2_g_per_kwh=30, currency="EUR")
    south = site(1, price_per_kwh=0.3, co2_g_per_kwh=500, currency="EUR", pue=1.5)
    total = ge.total(north, south)
    assert (total.energy_kwh, total.cost, total.co2_g) == pytest.approx((3, 1.0, 1530))
    assert ge.total(north, site(1)).co2_g is None
    monkeypatch.setenv("GPUENERGY_CO2_G_PER_KWH", "100")
    assert ge.total(north, site(1)).co2_g == pytest.approx(230)
    abroad = ge.total(north, site(1, price_per_kwh=1, co2_g_per_kwh=0, currency="USD"))
    assert (abroad.cost, abroad.co2_g) == (None, pytest.approx(30))


def test_a_thousand_warnings_of_one_kind_are_one_line():
    total = ge.total(
        steady(0, 1, board=n, host=f"n{n}", notices=from_stored([f"Pid {n}."], ["other_process"]))
        for n in range(1000)
    )
    assert total.warnings == ["In 1,000 of 1,000 measurements, first on n0: Pid 0."]


def test_live_overlapping_ranks_give_what_one_measurement_does(simulate, fake_time, tmp_path):
    Powercap(simulate(Card(), Card()), fake_time)
    with ge.measure("all") as whole:
        first = ge.measure("all").start()
        ge.burn(1.0)
        second = ge.measure("all").start()
        ge.burn(0.7, 0.3, gpu=1)
        first.stop()
        ge.burn(1.3)
        second.stop()
    first.save(tmp_path / "first.json")
    second.save(tmp_path / "second.json")
    for total in (ge.total(first, second), ge.total(tmp_path.glob("*.json"))):
        assert total.energy_j == pytest.approx(whole.energy_j, rel=0.003)
        assert (total.host_energy_j, total.host_complete) == (pytest.approx(990, rel=0.003), True)
        assert ge.total(total).host_energy_j == pytest.approx(total.host_energy_j)


@pytest.mark.parametrize("name", ["measurement-v1", "measurement-v1-live", "repeat-1"])
def test_files_of_the_first_release_add_up_however_they_are_laid_out(name, tmp_path):
    path, edited = SAMPLES / f"{name}.json", tmp_path / "edited.json"
    edited.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding="utf-8-sig")
    loaded = ge.load(path)
    energy_j = sum(run.energy_j for run in getattr(loaded, "runs", [loaded]))
    assert ge.total(path).energy_j == pytest.approx(energy_j)
    assert ge.total(path).to_json() == ge.total(edited).to_json() == ge.total(loaded).to_json()


def test_version_1_opens_whole():
    total = ge.load(SAMPLES / "total-1.json")
    saved = json.loads((SAMPLES / "total-1.json").read_text())
    again = json.loads(total.to_json())
    assert [name for name in saved if name != "parts" and saved[name] != again[name]] == []
    assert (len(total.hosts), len(total.parts)) == (2, 3)
    assert ge.total(total).energy_j == pytest.approx(saved["energy_j"])


def test_the_command_shows_and_saves(tmp_path):
    files = [tmp_path / f"{number}.json" for number in range(3)]
    for number, file in enumerate(files):
        steady(0, 10, board=number, host=f"<b>n{number // 2}").save(file)
    saved = [tmp_path / f"total{suffix}" for suffix in (".json", ".csv", ".html", ".svg")]
    done = invoke("total", *files, "--label", "run", *(f"--save={path}" for path in saved))
    assert done.stdout.strip() == repr(ge.load(saved[0]))
    assert done.stdout.startswith("run: 3000 ± 3 J")
    rows = list(csv.DictReader(saved[1].read_text().splitlines()))
    assert [float(row["energy_j"]) for row in rows] == [2000, 1000]
    assert all("&lt;b&gt;n1" in path.read_text() for path in saved[2:])
    assert json.loads(invoke("total", saved[0], "--json").stdout)["energy_j"] == 3000
    assert "would replace an input" in invoke("total", *files, "--save", files[0]).stderr


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-50], "not a valid saved measurement"),
        (lambda text: text.replace('"corrected_w":[', '"corrected_w":[1,'), "differ in length"),
        (lambda text: text.replace('"energy_j":1000', '"energy_j":-1000'), "negative"),
        (lambda text: text.replace('"trace":null', '"trace":' + "[" * 99_999), "nests deeper"),
        (lambda text: (SAMPLES / "sweep-1.json").read_text(), "of type Sweep"),
        (lambda text: "", "empty"),
    ],
)
def test_a_bad_file_is_named_and_never_skipped(tmp_path, damage, cause):
    steady(0, 10).save(good := tmp_path / "good.json")
    (bad := tmp_path / "bad.json").write_text(damage(good.read_text()))
    with pytest.raises(ge.GpuEnergyError, match=f"bad.json.*{cause}"):
        ge.total(good, bad)


@pytest.mark.parametrize(("given", "cause"), [([], "nothing"), ([3], "Item 1 is of type int")])
def test_bad_arguments_are_refused(given, cause):
    with pytest.raises(ge.GpuEnergyError, match=cause):
        ge.total(given)


def test_totals_can_be_compared():
    def job(power_w):
        return ge.total([steady(0, 10, power_w, board, host=f"n{board}") for board in range(3)])

    comparison = ge.compare(job(100), job(120))
    assert comparison[1].energy_ratio.value == pytest.approx(1.2)
    assert (comparison[1].verdict, "3 × NVIDIA H100" in comparison.methods()) == ("more", True)


def test_the_interval_holds_where_a_log_is_cut_just_before_a_burst(fake_time, world, tmp_path):
    start_s, earlier = clock.now_s(), ge.measure().start()
    clock.sleep(0.1)
    with ge.measure(log=tmp_path / "run.log"):
        clock.sleep(1.4)
        earlier.stop()
        ge.burn(0.3)
        end_s = clock.now_s()
    total = ge.total(earlier, tmp_path / "run.log")
    assert abs(total.energy_j - world.true_energy_j(0, start_s, end_s)) < total.uncertainty_j
