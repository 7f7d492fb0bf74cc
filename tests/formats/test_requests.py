"""Each request's energy from a table, and the unit costs."""

import csv
import json
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import gpuenergy_magic as ge
from benchmarks import serving_recorded, unit_costs
from gpuenergy_magic.cli.analyze import command
from gpuenergy_magic.system import clock

HEADER = "start_s,first_token_s,end_s,input_tokens,output_tokens\n"
UNIX_S = 1_800_000_000.25
# The second waits while the first is served, the third is not streamed, and the last is too late.
ROWS = [(2, 4.02, 6, 1, 101), (2, 2.02, 4, 1, 101), (6, None, 8, 0, 50), (20, 21, 22, 1, 5)]


@pytest.fixture
def log(tmp_path):
    lines = (
        f"{datetime.fromtimestamp(UNIX_S + t):%Y/%m/%d %H:%M:%S.%f}, {400 if 2 < t <= 8 else 100} W"
        for t in np.arange(500) / 50
    )
    (path := tmp_path / "log.csv").write_text("timestamp, power.draw [W]\n" + "\n".join(lines))
    return path


def load(log, text):
    (path := log.with_name("requests.csv")).write_text(text)
    return ge.load(log, requests=path, gpu_name="H200", source="buffer")


@pytest.mark.parametrize("origin_s", [0, UNIX_S])
@pytest.mark.parametrize("marks", [",.", ";,"])
def test_each_row_gets_its_energy_in_the_files_order(log, origin_s, marks):
    rows = [["" if t is None else t + origin_s for t in row[:3]] + [*row[3:]] for row in ROWS]
    text = HEADER + "".join(",".join(map(str, row)) + "\n" for row in rows)
    m = load(log, text.translate(str.maketrans(",.", marks)))
    assert [one.energy_j for one in m.requests[:3]] == pytest.approx([800] * 3, rel=0.02)
    assert (m.requests[3].energy_j, m.requests[3].complete) == (None, False)
    assert "requests_uncovered" in m.warning_codes
    m.save(saved := log.with_name("m.json"))
    assert ge.load(saved).requests == m.requests


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("start_s,end_s\n1,2\n", "needs a header"),
        (HEADER, "no requests"),
        (HEADER + "1,2,3,many,4\n", "line 2: input_tokens is 'many'"),
        (HEADER + "1,2,3,4,-4\n", "output_tokens is '-4'"),
        (HEADER + "1,0.2,3,4,4\n", "in that order"),
        (HEADER + "100,200,300,4,4\n", "the readings end at"),
        ('{"ttfts": []}', "start_times"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(log, text, message):
    with pytest.raises(ge.GpuEnergyError, match=message):
        load(log, text)


def test_vllms_results_are_placed_by_the_power(log):
    results = {"start_times": [5000, 5004, 0], "ttfts": [0.02, 0.02, 0], "input_lens": [1, 1, 9]}
    results |= {"itls": [[0.02] * 199, [0.02] * 99, []], "output_lens": [200, 100, 0]}
    m = load(log, json.dumps(results))
    assert [one.energy_j for one in m.requests] == pytest.approx([1600, 800, 0], rel=0.02)
    assert "requests_aligned" in m.warning_codes


def test_analyze_saves_the_requests_as_csv(log):
    (table := log.with_name("in.csv")).write_text(HEADER + "2,2.02,8,1,300\n")
    out = log.with_name("out.csv")
    ran = CliRunner().invoke(command, [str(log), "--requests", str(table), "--save", str(out)])
    assert "1 request used" in ran.output
    assert np.genfromtxt(out, delimiter=",", names=True)["energy_j"] == pytest.approx(2400, 0.1)


def test_the_saved_table_keeps_the_other_columns(log):
    prompt = "# Sort\n3, 1, 2"
    rows = f'"{prompt}",2,2.02,4,1,100,007,-0.5,9,\n=1+1,4,4.02,8,1,200,,,,\n'
    m = load(log, f"Prompt,{HEADER.strip()},User ID,score,energy_j,\n{rows}")
    extra = {"Prompt": prompt, "User ID": "007", "score": "-0.5", "energy_j_9": "9"}
    assert m.requests[0].extra == extra
    m.save(copy := log.with_name("m.json"))
    ge.load(copy).save(out := log.with_name("out.csv"))
    with out.open(newline="") as file:
        first, second = csv.DictReader(file)
    assert list(first) == [*HEADER.strip().split(","), "energy_j", "complete", "simulated", *extra]
    assert {title: first[title] for title in extra} == extra
    assert (float(first["energy_j"]), second["Prompt"]) == (m.requests[0].energy_j, "'=1+1")


@pytest.mark.parametrize("scheduler", ["separate", "chunked"])
def test_shares_and_costs_on_a_real_recording(scheduler, tmp_path):
    m = serving_recorded.load(serving_recorded.SAMPLES, scheduler)
    table = Path(serving_recorded.SAMPLES, f"{scheduler}-requests.csv")
    assert max(serving_recorded.group_errors(m, table)) < 0.06
    assert np.abs(serving_recorded.prediction_errors(m, tmp_path)).max() < 0.03


def test_only_the_work_within_the_readings_is_counted(log):
    m = load(log, HEADER + "-3,-2,2,500,100\n2,2.5,8,40,10\n")
    assert m.counts == {"input tokens": 40, "output tokens": 60}


def test_requests_that_count_nothing_share_equally(log):
    m = load(log, HEADER + "2,,8,0,0\n2,,8,0,0\n")
    assert [one.energy_j for one in m.requests] == pytest.approx([1200, 1200], rel=0.02)
    assert "A cost is unknown" not in repr(m)


@pytest.mark.parametrize("tokens", ["10,100", "1000,0"])
def test_waiting_costs_nothing_without_a_time_for_the_first_token(log, tokens):
    m = load(log, HEADER + "".join(f"2,,{end_s},{tokens}\n" for end_s in range(3, 9)))
    assert [one.energy_j for one in m.requests] == pytest.approx([400] * 6, rel=0.03)


@pytest.mark.parametrize(("end_s", "warned"), [(8, False), (5, True)])
def test_work_outside_all_requests_is_pointed_out(log, end_s, warned):
    m = load(log, HEADER + f"2,2.1,{end_s},10,100\n")
    assert ("requests_miss_work" in m.warning_codes) == warned


@pytest.mark.parametrize(
    ("per", "tokens", "unit"),
    [(None, "9,5", "output"), (None, "9,0", "input"), ("input tokens", "9,5", "input")],
)
def test_figures_are_per_output_token_unless_chosen(fake_time, world, tmp_path, per, tokens, unit):
    with ge.measure(per=per) as m:
        ge.burn(1)
    m.save(saved := tmp_path / "m.json")
    (table := tmp_path / "requests.csv").write_text(f"{HEADER}0,,1,{tokens}\n")
    assert ge.load(saved, requests=table).work.unit == f"{unit} tokens"


def test_a_table_of_some_requests_leaves_the_measurements_counts(fake_time, world, tmp_path):
    with ge.measure() as m:
        ge.burn(1)
        ge.count(4, "replies")
        ge.count(400, "output tokens")
    m.save(saved := tmp_path / "m.json")
    (table := tmp_path / "requests.csv").write_text(f"{HEADER}0,0.1,1,9,100\n")
    loaded = ge.load(saved, requests=table)
    assert (loaded.work, loaded.counts) == (m.work, m.counts | {"input tokens": 9})
    assert "75% of the GPU's work" in loaded.warnings[0]


def load_recorded(tmp_path, change):
    rows = np.genfromtxt(Path(serving_recorded.SAMPLES, "chunked-requests.csv"), delimiter=",")
    table = tmp_path / "changed.csv"
    np.savetxt(table, change(rows[1:, :5]), "%.4f", ",", header=HEADER.strip(), comments="")
    return ge.load(Path(serving_recorded.SAMPLES, "chunked-buffer.csv"), requests=table)


@pytest.mark.parametrize("inputs", [0, 100])
def test_a_request_that_timed_out_does_not_change_the_costs(tmp_path, inputs):
    plain = load_recorded(tmp_path, lambda rows: rows)
    failed = load_recorded(tmp_path, lambda rows: np.vstack([rows, [10, np.nan, 30, inputs, 0]]))
    assert failed.busy_power_w == pytest.approx(plain.busy_power_w, rel=0.01)


def test_a_unit_that_was_never_counted_leaves_the_other_costs_known(tmp_path):
    def without_prompts(rows):
        return rows * [1, 1, 1, 0, 1]

    def without_answers(rows):
        return rows[:, [0, 2, 2, 3, 4]] * [1, np.nan, 1, 1, 0]

    for change in (without_prompts, without_answers):
        assert load_recorded(tmp_path, change).busy_power_w == pytest.approx(330, rel=0.2)


def test_intervals_hold_on_drawn_loads_and_a_steady_load_gives_none():
    assert np.nanmean(unit_costs.outcomes(40)) > 0.9
    assert np.isnan(unit_costs.outcomes(5, steady=True)).all()


@pytest.mark.parametrize("every_s", [0.25, 1.5])
def test_pauses_are_found_between_counts_that_are_far_apart(fake_time, world, every_s):
    with ge.measure() as m:
        for tokens in np.random.default_rng(0).integers(100, 8000, 22).tolist():
            clock.sleep(0.75)
            world.add_load(0, clock.now_s(), clock.now_s() + 1.5, 150 + 0.03 * tokens)
            for _ in range(round(1.5 / every_s)):
                clock.sleep(every_s)
                ge.count(tokens * every_s, "tokens")
    found = [m.busy_power_w, m.unit_costs["tokens"].energy_j]
    assert found == pytest.approx([150, 0.03], rel=0.03)


def test_a_light_load_is_not_taken_for_idle(fake_time, world):
    with ge.measure():
        clock.sleep(2)
    with ge.measure() as m:
        for tokens in [100, *np.random.default_rng(0).integers(11_000, 14_000, 19).tolist()]:
            world.add_load(0, clock.now_s(), clock.now_s() + 1, 180 + 0.03 * tokens)
            for _ in range(10):
                clock.sleep(0.1)
                ge.count(tokens / 10, "tokens")
    assert m.busy_power_w == pytest.approx(180, rel=0.05)


def test_a_live_measurement_finds_the_costs_and_saves_them(fake_time, world, tmp_path):
    chance = np.random.default_rng(0)
    with ge.measure() as m:
        for period, (inputs, outputs) in enumerate(chance.integers(1, [600, 200], (20, 2))):
            clock.sleep(0.0 if period % 5 else 1.0)
            power_w = 150 + (0.008 * inputs + 0.03 * outputs) / 0.04
            world.add_load(0, clock.now_s(), clock.now_s() + 1, float(power_w))
            for _ in range(25):
                clock.sleep(0.04)
                ge.count(inputs, "input tokens")
                ge.count(outputs, "output tokens")
    found = [m.busy_power_w, *(cost.energy_j for cost in m.unit_costs.values())]
    assert found == pytest.approx([150, 0.008, 0.03], rel=0.06)
    assert "One more" in repr(m)
    assert m.to_dict()["unit_costs/output_tokens/energy_j"] == pytest.approx(0.03, rel=0.06)
    m.save(tmp_path / "m.json")
    assert ge.load(tmp_path / "m.json").unit_costs == m.unit_costs
