import re
from dataclasses import replace

import numpy as np
import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.results.result import Work
from gpuenergy_magic.results.usage import PowerLimit
from gpuenergy_magic.studies.comparison import typical_curve


def test_a_real_difference_is_given_with_its_interval(repeated):
    comparison = ge.compare(
        fp32=repeated(199, 201, 200), bf16=repeated(100, 99, 101, duration_s=0.4)
    )
    entry = comparison["bf16"]
    assert (comparison.different, entry.verdict) == (True, "less")
    assert 0.48 < entry.energy_ratio.low < 0.5 < entry.energy_ratio.high < 0.52
    assert entry.duration_ratio.value == pytest.approx(0.4)
    assert repr(comparison).startswith("bf16 used 50% less energy than fp32")


def test_noise_is_seldom_called_a_difference_and_five_percent_usually_is(repeated):
    random = np.random.default_rng(4)

    def series(energy_j):
        return repeated(*random.normal(energy_j, 1.0, 5))

    verdicts = [ge.compare(series(100), series(100), series(105)) for _ in range(200)]
    assert sum(one[1].verdict != "within_noise" for one in verdicts) <= 10
    assert sum(one[2].verdict == "more" for one in verdicts) >= 190


def test_noise_is_said_plainly(repeated):
    comparison = ge.compare(a=repeated(98, 102, 100), b=repeated(103, 99, 101))
    assert not comparison.different
    assert "between b and a is within the noise" in repr(comparison)


def test_single_runs_say_what_they_cannot_show(run):
    comparison = ge.compare(
        ge.Measurement(run(100, label="a")), ge.Measurement(run(150, label="b"))
    )
    assert "b used 50% more energy than a, in a single run" in repr(comparison)
    assert "cannot show run-to-run scatter" in repr(comparison)
    assert comparison["b"].duration_ratio.low is None


def test_equal_work_is_compared_where_it_was_counted(repeated):
    small = repeated(100, 100, work=Work(count=10, unit="tokens"))
    large = repeated(200, 200, work=Work(count=40, unit="tokens"))
    assert ge.compare(small, large)[1].energy_ratio.value == 0.5
    mixed = ge.compare(small, repeated(200, 200))
    assert mixed[1].energy_ratio.value == 2
    assert mixed.warning_codes[0] == "entry_units_differ"


def test_another_gpu_is_named_and_its_gain_error_counts(repeated):
    here, there = repeated(100, 100), repeated(104, 104, gpu={"uuid": "GPU-bbbbbbbb-2"})
    assert ge.compare(here, repeated(104, 104)).different
    comparison = ge.compare(here, there)
    assert not comparison.different
    assert comparison.warning_codes[0] == "gpus_differ"
    assert "GPU-bbbbbbbb" in comparison.warnings[0]


def test_other_limits_and_simulated_figures_are_named(repeated):
    limited = repeated(
        80, 80, gpu={"power_limit_w": PowerLimit(start=300, end=300)}, simulated=True
    )
    text = repr(ge.compare(a=repeated(100, 100), b=limited))
    assert "power limits differed: a, 700 W; b, 300 W" in text
    assert "Some of these are simulated" in text


@pytest.mark.parametrize("energy_j", [None, 40])
def test_missing_energy_is_never_called_cheaper(repeated, energy_j):
    comparison = ge.compare(repeated(100, 100), repeated(energy_j, complete=False))
    assert (comparison.different, comparison[1].verdict) == (False, "unknown")
    assert "cannot be compared" in repr(comparison)


def test_one_name_twice_loses_no_entry(repeated):
    same = repeated(100, 100, label="x")
    assert [entry.name for entry in ge.compare(same, same).entries] == ["x", "x #2"]
    assert len(ge.compare(repeated(1, label="x #3"), same, same).entries) == 3


@pytest.mark.parametrize("number", [1, 3, 1000])
def test_the_area_under_a_curve_is_one_executions_energy(repeated, number):
    time_s, power_w = typical_curve(repeated(100, 100, number=number))
    assert np.diff(time_s) @ power_w[:-1] == pytest.approx(100 / number)


def test_a_loops_curve_does_not_end_with_the_next_loops_start(fake_time, world):
    result = ge.repeat(lambda: (ge.burn(0.1), ge.burn(0.1, level=0.2)), number=5, runs=2)
    time_s, power_w = typical_curve(result)
    assert power_w[-2] == pytest.approx(196, rel=0.1)
    assert np.diff(time_s) @ power_w[:-1] == pytest.approx(result.energy_j, rel=0.01)


def test_long_names_that_start_alike_have_a_curve_each_and_stay_whole(repeated, tmp_path):
    names = [f"{'a rather long label, ' * 4}{end}" for end in ("fp32", "bf16")]
    comparison = ge.compare(*(repeated(j, j, label=n) for j, n in zip((9, 5), names, strict=True)))
    comparison.save(tmp_path / "c.svg")
    assert re.findall(r"(fp32|bf16)</text>", (tmp_path / "c.svg").read_text()) == ["fp32", "bf16"]
    assert re.match(r".{,48}bf16 used 44% less energy than .{,48}fp32", repr(comparison))
    assert [entry.name for entry in comparison.entries] == names


def test_runs_that_took_no_time_can_be_pooled_and_drawn(run, repeated, tmp_path):
    instant = replace(run(0.0), duration_s=0.0)
    uneven = ge.Repeated.from_runs([run(9), instant, instant])
    ge.compare(uneven, repeated(3)).save(tmp_path / "c.svg")
    assert "nan" not in (tmp_path / "c.svg").read_text()


def test_the_ratios_come_first(repeated):
    header = repr(ge.compare(repeated(2, 2), repeated(1, 1))).splitlines()[1]
    assert re.split(r"\s{2,}", header.strip())[:2] == ["Energy ratio", "Time ratio"]


def test_bad_arguments_are_named(repeated):
    with pytest.raises(ge.GpuEnergyError, match="2 to 32"):
        ge.compare(repeated(1))
    with pytest.raises(ge.GpuEnergyError, match="b is of type float"):
        ge.compare(a=repeated(1), b=2.0)


def test_the_methods_give_the_ratio_with_its_interval(repeated):
    comparison = ge.compare(a=repeated(99, 100, 101), b=repeated(49.5, 50, 50.5))
    assert re.search(r"The ratio is 0\.50 \(0\.4\d to 0\.5\d\)\.", comparison.methods())


def test_a_clear_difference_shows_whichever_side_may_be_zero(repeated):
    vague, large = repeated(10, uncertainty_j=11), repeated(1000)
    found = ge.compare(vague=vague, large=large)
    assert (found["large"].verdict, ge.compare(large, vague)[1].verdict) == ("more", "less")
    assert "× 100 (47.6 or more)" in repr(found)
    assert ge.compare(vague, repeated(20))[1].verdict == "within_noise"


def test_figures_for_other_tools_are_in_the_unit_that_is_compared(repeated):
    first = repeated(100, counts={"tokens": 50, "samples": 2})
    found = ge.compare(a=first, b=repeated(100, counts={"samples": 2, "tokens": 50}))
    assert (found.unit, found.to_dict()["b/energy_per_unit_j"]) == ("tokens", 2)
    assert list(found.to_dataframe()["work_unit"]) == ["tokens", "tokens"]


def test_runs_that_were_left_out_are_not_claimed(run, repeated):
    broken = ge.Repeated.from_runs([run(50), run(20, complete=False), run(None, complete=False)])
    assert "is from 1 run of" in broken.methods()
    assert "Student" not in broken.methods()
    assert "· 1 run ·" in repr(broken)
    assert "in a single run" in repr(ge.compare(repeated(100, 100), broken))


def test_the_paragraph_names_the_allowance_for_different_boards(repeated):
    other = repeated(100, 100, gpu={"uuid": "GPU-bbbbbbbb-2"})
    assert "5% for the gain" in ge.compare(repeated(100, 100), other).methods()
    assert "5% for the gain" not in ge.compare(other, other).methods()


def test_intervals_per_unit_follow_the_work_of_each_run(run):
    def pooled(*runs):
        return ge.Repeated.from_runs([run(j, j / 100, counts={"tokens": n}) for j, n in runs])

    padded = pooled((100, 100), (100, 10), (100, 50)), pooled((100, 200), (100, 20), (100, 100))
    assert ge.compare(*padded)[1].verdict == "within_noise"
    assert "2 ± 5 J each" in repr(padded[0])  # 215 J over 53.3 tokens, rounded up
    packed = pooled((100, 100), (10, 10), (50, 50)), pooled((180, 200), (18, 20), (90, 100))
    found = ge.compare(*packed)
    assert (found[1].verdict, found[1].duration_ratio.excludes_one) == ("less", True)
    for text in (repr(found), repr(packed[0]), packed[0].methods()):
        assert "1.000 ± 0.004 J" in text
