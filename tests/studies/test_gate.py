import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import gpuenergy_magic as ge
from gpuenergy_magic.cli.main import main
from gpuenergy_magic.results.result import Work

pytestmark = pytest.mark.filterwarnings("ignore:Cannot tell")


def fails(base, new, rise="5%"):
    try:
        ge.compare(base=base, new=new).fail_above(rise)
    except ge.GpuEnergyError as error:
        return str(error)
    return ""


def invoke(*words):
    return CliRunner().invoke(main, ["compare", *map(str, words)], catch_exceptions=False)


def test_only_a_real_rise_above_the_limit_fails(repeated):
    base = repeated(100, 100.2, 99.8)
    assert "new is +7.0%" in fails(base, repeated(107, 107.2, 106.8))
    assert not fails(base, repeated(107, 107.2, 106.8), 0.1)
    assert not fails(base, repeated(104, 104.2, 103.8))
    assert not fails(base, repeated(50, 50))
    assert not fails(base, repeated(90, 140, 100))


@pytest.mark.parametrize("scatter_j", [1, 5, 20])
def test_noise_seldom_fails_and_a_clear_rise_nearly_always_does(repeated, scatter_j):
    random = np.random.default_rng(0)

    def series(energy_j):
        return repeated(*random.normal(energy_j, scatter_j, 5))

    assert sum(bool(fails(series(100), series(100))) for _ in range(100)) <= 2
    assert sum(bool(fails(series(100), series(107 + 5 * scatter_j))) for _ in range(100)) >= 98


@pytest.mark.parametrize(
    ("energy_j", "more", "cause"),
    [
        (None, {"complete": False}, "is unknown"),
        (90, {"complete": False}, "only a lower bound"),
        (100, {"simulated": True}, "is simulated"),
    ],
)
def test_a_figure_that_cannot_be_trusted_fails_on_either_side(repeated, energy_j, more, cause):
    assert cause in fails(repeated(100), repeated(energy_j, **more))
    assert cause in fails(repeated(energy_j, **more), repeated(100))


def test_a_baseline_that_could_be_zero_lets_nothing_through(repeated):
    assert "reaches zero" in fails(repeated(10, uncertainty_j=11), repeated(1000))


def test_more_work_is_no_regression(repeated):
    def did(energy_j, tokens):
        return repeated(energy_j, work=Work(count=tokens, unit="tokens"))

    assert not fails(did(100, 10), did(200, 20))
    assert "for the same tokens" in fails(did(100, 10), did(100, 5))


@pytest.mark.parametrize("rise", [5, "5", "0.5", "-1%", "nan%", "inf%", "five", "", None, True])
def test_a_limit_that_is_unclear_is_refused(repeated, rise):
    assert "such as 5%" in fails(repeated(100), repeated(100), rise)


def test_the_command_gives_the_outcome_as_its_status(repeated, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    repeated(100, 101).save("a.json")
    repeated(130, 131).runs[0].save("b.json")
    assert invoke("a.json", "b.json").exit_code == 0
    assert "Passed" in invoke("a.json", "a.json", "--fail-above", "20%").output
    done = invoke("a.json", "a.json", "--fail-above", "0%")
    assert (done.exit_code, "Cannot tell: The energy" in done.output) == (0, True)
    assert invoke("a.json", "b.json", "--fail-above", "50 %").exit_code == 0
    done = invoke("a.json", "a.json", "b.json", "--fail-above", "5%", "--save", "c.json")
    assert (done.exit_code, "Failed: The energy of b.json is +29" in done.output) == (1, True)
    assert ge.load("c.json")["b.json"].verdict == "more"
    assert json.loads(invoke("a.json", "b.json", "--json").stdout)["different"]
    assert invoke("a.json", "b.json", "--fail-above", "5").exit_code == 2
    assert invoke("a.json").exit_code == 2
    assert invoke("a.json", "missing.json", "--fail-above", "5%").exit_code == 1
    sweep = Path(__file__).parents[1] / "samples" / "sweep-1.json"
    assert "sweep-1.json is of type Sweep" in invoke("a.json", sweep).output


def test_noise_is_an_outcome_of_its_own(repeated):
    def outcome(*energies_j):
        return ge.compare(repeated(100, 100.2, 99.8), repeated(*energies_j)).fail_above("5%")

    assert outcome(101, 101.2, 100.8) == "passed"
    for noisy_j in ((90, 180, 129), (80, 120, 100)):
        with pytest.warns(UserWarning, match="Cannot tell: The energy of #2 is"):
            assert outcome(*noisy_j) == "cannot tell"


def test_much_slower_work_fails_though_it_uses_less(repeated):
    base, capped = repeated(100, 100), repeated(80, 80, duration_s=1.2)
    assert "The time of new is +200.0%" in fails(base, repeated(40, duration_s=3))
    assert not fails(base, capped)
    with pytest.raises(ge.GpuEnergyError, match="above the limit of 10%"):
        ge.compare(base, capped).fail_above("5%", max_slowdown="10%")


def test_work_that_left_the_gpu_fails_however_fast_it_is(repeated):
    base = repeated(100, 100, utilization_pct=90)
    assert "stayed idle in new" in fails(base, repeated(20, 20, utilization_pct=0))
    assert not fails(base, repeated(20, 20, utilization_pct=30))


def test_a_command_that_crashed_is_no_saving(repeated):
    whole, crashed = repeated(100, exit_status=0), repeated(30, exit_status=1)
    assert "The command of new ended with an error" in fails(whole, crashed)
    assert "The command of base ended with an error" in fails(crashed, repeated(30))
    assert not fails(whole, whole)
    assert ge.compare(whole, crashed.runs[0]).warning_codes == ["command_failed"]
    assert "ended with an error" in crashed.runs[0].methods()
