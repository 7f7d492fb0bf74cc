import re
from pathlib import Path

import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.devices.simulated.cards import Card
from gpuenergy_magic.measurement import result_of
from gpuenergy_magic.report import methods
from gpuenergy_magic.results.usage import PowerLimit
from gpuenergy_magic.sampler.client import forget_sampler
from gpuenergy_magic.system.clock import sleep
from tests.report.made_up import gpu, result


def test_each_kind_of_card_is_described(fake_time, simulate):
    simulate(Card("h100"), Card("a100", unsupported=["Samples"]))
    with ge.measure("all") as measurement:
        ge.count(4096, "tokens")
        ge.burn(0.1)
    paragraph = measurement.methods()
    assert paragraph.startswith("These figures are SIMULATED")
    for fact in ("H100", "A100", "driver 580", "400 to 700 W", "first-order lag", "25 ms of each"):
        assert fact in paragraph
    assert "Power of the Simulated NVIDIA A100-SXM4-80GB came from NVML's inst" in paragraph
    for fact in ("A single run", "4096 tokens", "95%", "gain error"):
        assert fact in paragraph


def test_a_learnt_sensor_says_so_and_how_well_it_is_known(fake_time, simulate):
    simulate(Card("l4"))
    for _ in range(4):
        sleep(2)
        with ge.measure() as measurement:
            ge.burn(0.7)
        paragraph = measurement.methods()
    timing = f"timing known to ±{2e3 * measurement.gpus[0].profile.timing_error_s:.2g} ms"
    assert f"(learnt from steps in the power of this model of card; {timing})" in paragraph
    details = rf"\(learnt from 8 steps in power, driver 580\), a moving mean over .* ms, {timing}"
    assert re.search(details, measurement._repr_html_())


def test_runs_that_used_different_sources_say_so(fake_time, simulate):
    results = []
    for unsupported in ([], ["Samples"]):
        forget_sampler()
        simulate(Card("h100", unsupported=unsupported))
        with ge.measure() as measurement:
            ge.burn(0.1)
        results.append(result_of(measurement))
    assert methods.compose(results, "").count("in some cases") == 2
    assert "in some cases" not in methods.compose(results[:1], "")


def test_a_counter_alone_is_named(fake_time, simulate):
    simulate(Card(unsupported=["Samples", "PowerUsage", "FieldValues"]))
    session = ge.Session()
    with session.measure("cell") as measurement:
        ge.burn(2)
    for paragraph in (measurement.methods(), session.report().methods()):
        assert "Energy came from NVML's energy counter." in paragraph
        assert "corrected" not in paragraph


def test_a_card_that_may_have_no_sensor_is_not_said_to_be_within_5_percent(fake_time, simulate):
    simulate(Card("rtx4060"))
    session = ge.Session()
    with session.measure("cell") as measurement:
        ge.burn(1)
    for one in (measurement, session.report(), ge.Repeated.from_runs([measurement])):
        assert "may have no power sensor" in one.methods()
        assert "about 5%" not in one.methods() + repr(one)


@pytest.mark.parametrize("name", ["measurement", "repeat", "sweep", "session", "total"])
def test_an_older_file_is_not_said_to_be_from_this_release(name):
    paragraph = ge.load(Path(__file__).parents[1] / f"samples/0.3.0/{name}.json").methods()
    assert "measured with a release of gpuenergy before 0.4.0 on" in paragraph


def test_a_new_result_names_this_release_in_every_copy(fake_time, world, tmp_path):
    session = ge.Session()
    with session.measure("cell") as first:
        ge.burn(0.1)
    with ge.measure(log=tmp_path / "run.log") as second:
        ge.burn(0.1)
    for name, one in {
        "a.csv": first,
        "b.json": ge.total(first, second),
        "c.json": session.report(),
    }.items():
        one.save(tmp_path / name)
    for name in ("a.csv", "b.json", "c.json", "run.log"):
        assert f"with gpuenergy {ge.__version__} " in ge.load(tmp_path / name).methods(), name


def test_no_method_is_claimed_for_nothing():
    with ge.measure() as measurement:
        pass
    assert measurement.methods().startswith("No GPU energy was measured.")


def test_a_log_is_not_passed_off_as_a_measurement():
    assert "from a log" not in methods.paragraph(result())
    export = gpu(power_limit_w=PowerLimit())
    paragraph = methods.paragraph(result(origin="log", gpus=[export], uncertainty_j=None))
    assert "from a log" in paragraph
    assert "limit of 700 W" in paragraph
    assert "95%" not in paragraph
