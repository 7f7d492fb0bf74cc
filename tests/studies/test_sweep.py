import itertools

import numpy as np
import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.devices.simulated.cards import Card
from gpuenergy_magic.results.result import Work
from gpuenergy_magic.studies.sweep import Point, sweep_of

ONCE = {"number": 1, "runs": 1}


def test_every_combination_runs_after_its_setup(fake_time, world):
    calls = []
    result = ge.sweep(
        lambda batch, dtype: calls.append(("body", batch, dtype)),
        {"batch": np.array([8, 32]), "dtype": [np.float32]},
        setup=lambda batch, dtype: calls.append(("setup", batch, dtype)),
        **ONCE,
    )
    assert calls == [(kind, n, np.float32) for n in (8, 32) for kind in ("setup", "body")]
    assert result.points[1].values == {"batch": 32, "dtype": "float32"}


def test_power_limits_are_held_and_restored_and_a_refused_one_loses_nothing(world):
    result = ge.sweep(lambda: ge.burn(0.2), power_limits_w=[300, 5, 700], **ONCE)
    low, refused, high = result.points
    assert [p.result.runs[0].gpus[0].power_limit_w.start for p in (low, high)] == [300, 700]
    assert low.result.mean_power_w < 320
    assert refused.result is None
    assert "200" in refused.error
    world.refresh()
    assert world.requested_limits_w == [700]


def test_a_failing_value_loses_nothing(fake_time, world):
    result = ge.sweep(lambda n: 1 / n, {"n": [1, 0, 2]}, **ONCE)
    assert [point.result is None for point in result.points] == [False, True, False]
    assert "n=0 failed. ZeroDivisionError" in repr(result)


def test_an_interrupt_keeps_the_finished_points(fake_time, world):
    def body(n):
        if n == 2:
            raise KeyboardInterrupt

    result = ge.sweep(body, {"n": [1, 2, 3]}, **ONCE)
    assert (result.interrupted, [point.name for point in result.points]) == (True, ["n=1"])
    assert "after 1 of 3" in result.warnings[0]


def test_the_best_are_those_that_nothing_beats_for_equal_work(repeated):
    def point(name, energy_j, duration_s, count=1, **more):
        work = Work(count=count, unit="tokens")
        result = repeated(energy_j, energy_j, duration_s=duration_s, work=work, **more)
        return Point(name=name, values={}, result=result)

    points = [
        point("fast", 1000, 10.0, count=10),
        point("beaten", 110, 1.5),
        point("cheap", 80, 2.0),
        point("gap", 10, 0.5, complete=False),
    ]
    result = sweep_of(points)
    assert [point.name for point in result.best] == ["cheap", "fast"]
    assert "saves 20% of the energy and takes 100% longer" in repr(result)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "something to sweep"),
        ({"over": [1, 2]}, "something to sweep"),
        ({"over": {"n": []}}, "one or more values for n"),
        ({"over": {"n": "abc"}}, "one or more values for n"),
        ({"over": {"n": itertools.count()}}, "at most 1000"),
        ({"power_limits_w": [300, -1]}, "watts"),
        ({"over": {"n": [1]}, "gpus": [7]}, "7"),
    ],
)
def test_bad_settings_are_refused_before_anything_runs(fake_time, world, options, cause):
    with pytest.raises(ge.GpuEnergyError, match=cause):
        ge.sweep(lambda **_: pytest.fail("the body ran"), **options)


def test_a_win_within_the_noise_is_not_called_clear(repeated):
    def lead(*energies_j):
        points = [Point(name=f"{j} J", values={}, result=repeated(j, j)) for j in energies_j]
        return repr(sweep_of(points)).split(" · ")[0]

    assert lead(100, 100.5) == "Least energy: 100 J, but not clearly"
    assert lead(100, 120) == "Least energy: 100 J"


def test_values_that_print_alike_are_told_apart(fake_time, world):
    result = ge.sweep(lambda step: step(), {"step": [lambda: 1, lambda: 2]}, **ONCE)
    assert [point.name for point in result.points] == ["step=<lambda>", "step=<lambda> #2"]


def test_points_that_count_different_gpus_say_so_and_claim_no_saving(fake_time, simulate):
    simulate(*[Card()] * 8)

    def swept(**options):
        return ge.sweep(lambda g: ge.burn(3, gpu=g), {"g": [0, 1, 2]}, **ONCE, **options)

    unlike = swept()
    assert unlike.warning_codes == ["gpu_counts_differ"]
    assert "g=0, GPU 0; g=1, GPU 0 + GPU 1; g=2, GPU 0 + GPU 1 + GPU 2." in unlike.warnings[0]
    assert "but the points count different GPUs" in repr(unlike)
    assert "saves" not in repr(unlike)
    assert swept(gpus=[0, 1, 2]).warning_codes == []


def test_long_values_are_stored_whole_and_shown_by_what_differs(fake_time, world, tmp_path):
    paths = [f"/data/{'checkpoints/' * 9}{end}.pt" for end in ("early", "late")]
    result = ge.sweep(lambda path: ge.burn(1 / paths.index(path)), {"path": paths}, **ONCE)
    for suffix in ("json", "csv", "svg"):
        result.save(tmp_path / f"s.{suffix}")
    assert [point.values["path"] for point in ge.load(tmp_path / "s.json").points] == paths
    assert all(f",{path}," in (tmp_path / "s.csv").read_text() for path in paths)
    assert "late.pt" in repr(result).splitlines()[0]
    assert paths[0] not in repr(result)
    assert "early.pt (failed)" in (tmp_path / "s.svg").read_text()


@pytest.mark.parametrize(
    ("runs", "other_s", "said"),
    [
        (2, 2.0, "It is also the fastest for the same images."),
        (2, 1.004, "other is as fast within the noise"),
        (2, 0.996, "other is as fast within the noise"),
        (1, 2.0, "A single run cannot show"),
    ],
)
def test_a_point_is_called_fastest_only_if_it_really_is(repeated, runs, other_s, said):
    def point(name, energy_j, duration_s, count):
        work = Work(count=count, unit="images")
        result = repeated(*[energy_j] * runs, duration_s=duration_s, work=work)
        return Point(name=name, values={}, result=result)

    points = [point("big", 800, 10.0, 10), point("other", 100, other_s, 1)]
    assert said in repr(sweep_of(points))


@pytest.fixture
def swept(repeated):
    def make(runs=2, **figures):
        """Each point is (joules, seconds), and has little noise."""
        points = [
            Point(name=name, values={}, result=repeated(*[energy_j] * runs, duration_s=duration_s))
            for name, (energy_j, duration_s) in figures.items()
        ]
        return sweep_of(points)

    return make


@pytest.mark.parametrize("runs", [1, 2])
def test_of_points_that_take_the_same_time_only_the_cheapest_is_best(swept, runs):
    result = swept(runs, **{f"p{n}": (100 + 20 * n, 1 - 0.001 * n) for n in range(5)})
    assert [point.name for point in result.best] == ["p0"]
    assert result.choose(max_slowdown=0).name == "p0"


def test_a_lead_in_energy_that_is_noise_does_not_make_a_slow_point_best(swept):
    result = swept(slow=(100, 2), quick=(100.5, 1), quickest=(150, 0.5))
    assert [point.name for point in result.best] == ["quick", "quickest"]


def test_points_that_tie_are_shown_as_tied(swept):
    shown = repr(swept(a=(100, 1), b=(100.3, 1.002), c=(120, 1)))
    assert (shown.count("tied, within the noise"), "best" in shown) == (2, False)


def test_the_choice_is_the_least_energy_that_is_fast_enough(swept):
    result = swept(fast=(700, 1), capped=(560, 1.03), slow=(400, 1.5))
    choice = result.choose(max_slowdown=0.05)
    assert (choice.name, choice.clear, choice.result) == ("capped", True, result.points[1].result)
    assert (choice.saving, choice.slowdown) == pytest.approx((0.2, 0.03))
    assert "saves 20% (140.0 J per execution) and takes 3.0% longer" in repr(choice)
    assert result.choose("1%").name == "fast"
    assert result.choose().name == "slow"
    with_host = result.choose(host_w=400)  # 1100 J, 972 J and 1000 J
    assert (with_host.name, with_host.saving) == ("capped", pytest.approx(128 / 1100))
    assert with_host.result.energy_j == 560


@pytest.mark.parametrize(
    ("other", "said"),
    [
        ((603, 1.02), "Within the noise of its energy: other"),
        ((500, 1.049), "it may be too slow"),
        ((500, 1.053), "fast enough within the noise: other"),
    ],
)
def test_a_choice_says_when_noise_leaves_it_open(swept, other, said):
    choice = swept(fast=(700, 1), capped=(600, 1.02), other=other).choose("5%")
    assert not choice.clear
    assert said in repr(choice)


@pytest.mark.parametrize("options", [{"max_slowdown": 5}, {"host_w": -1}, {"host_w": "400"}])
def test_an_unclear_choice_is_refused(swept, options):
    with pytest.raises(ge.GpuEnergyError, match=r"5%|watts"):
        swept(a=(1, 1)).choose(**options)


def test_the_winner_is_named(swept):
    kinds = itertools.product(["eager", "sdpa", "flash_attention_2"], [8, 32])
    names = [f"attn_implementation={kind}, batch_size={batch}" for kind, batch in kinds]
    lines = repr(swept(**{name: (100 - 9 * n, 1) for n, name in enumerate(names)})).splitlines()
    assert f"Least energy: {names[-1]} ·" in lines[0]
    assert "flash_attention_2" in lines[7]


def test_an_error_comes_with_its_line(fake_time, world):
    def body(n):
        if n > 1:
            raise AssertionError

    error = ge.sweep(body, {"n": [1, 2]}, **ONCE).points[1].error
    assert (
        error == f"AssertionError (line {body.__code__.co_firstlineno + 2}: raise AssertionError)"
    )


def test_names_that_are_not_utf8_can_be_saved(fake_time, world, tmp_path):
    name = "caf\udce9"
    result = ge.sweep(lambda **_: None, {name: [name, "b"]}, label=name, **ONCE)
    first, second = (point.result for point in result.points)
    for study in (result, ge.compare(**{name: first, "b": second})):
        for suffix in ("json", "csv", "html"):
            study.save(tmp_path / f"study.{suffix}")
        assert r"caf\udce9" in repr(ge.load(tmp_path / "study.json"))


def test_a_choice_is_open_if_the_sweep_was_cut_short_or_counted_unlike_work(repeated):
    points = [Point(name=f"{j} J", values={}, result=repeated(j, j)) for j in (100, 200)]
    assert sweep_of(points).choose().clear
    choice = sweep_of(points, planned=5).choose()
    assert (choice.clear, "Interrupted after 2 of 5" in choice.reason) == (False, True)
    counted = Point(name="counted", values={}, result=repeated(300, 300, counts={"images": 9}))
    assert not sweep_of([*points, counted]).choose().clear
    with pytest.raises(ge.GpuEnergyError, match="It takes root"):
        sweep_of([Point(name="a", values={}, error="It takes root.")]).choose()


@pytest.mark.parametrize(("other_j", "clear"), [(103, False), (120, True)])
def test_a_small_lead_in_single_runs_is_not_called_clear(repeated, other_j, clear):
    result = sweep_of([Point(name=f"{j} J", values={}, result=repeated(j)) for j in (100, other_j)])
    assert (result.choose().clear, "not clearly" not in repr(result)) == (clear, clear)
