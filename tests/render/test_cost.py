import os
import shutil
from pathlib import Path

import pytest

from gpuenergy_magic.analysis.result import Result
from gpuenergy_magic.render import cost

SAMPLE = Path(__file__).parents[1] / "samples" / "factors-1.toml"
TEN_KWH = Result(energy_j=3.6e7, duration_s=1.0, complete=True)


@pytest.fixture(autouse=True)
def site_file(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path))
    (tmp_path / "gpuenergy").mkdir()
    return tmp_path / "gpuenergy" / "factors.toml"


def test_no_factor_is_ever_assumed():
    assert cost.line(TEN_KWH) == ""


def test_figures_come_with_their_factors(site_file):
    shutil.copy(SAMPLE, site_file)
    assert cost.line(TEN_KWH) == (
        "GPU only: cost 3.00 EUR at 0.25 EUR/kWh · 3.6 kg CO₂e at 300 g/kWh · PUE 1.2"
    )
    assert cost.line(Result(energy_j=3.6e7, duration_s=1.0)).count("at least") == 2
    assert cost.line(Result(duration_s=1.0)) == ""


def test_the_user_overrides_the_site_and_the_environment_both(site_file, monkeypatch):
    shutil.copy(SAMPLE, site_file)
    own = Path(os.environ["XDG_CONFIG_HOME"], "gpuenergy", "factors.toml")
    own.parent.mkdir(parents=True)
    own.write_text("pue = 2\nco2_g_per_kwh = 1\n", encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setenv("GPUENERGY_CO2_G_PER_KWH", "0.5")
    assert cost.line(TEN_KWH) == (
        "GPU only: cost 5.00 EUR at 0.25 EUR/kWh · 10 g CO₂e at 0.5 g/kWh · PUE 2"
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"price_per_kwh = 0,25", "line 1"),
        (b"price_per_kwh = '25 cents'", "no unit"),
        (b"price = 1", "The factors are price_per_kwh"),
        (b"pue = 0.5", "pue is 0.5"),
        (b"pue = nan", "pue is nan"),
        (b"version = 2", "version '2'"),
        (b"currency = '\xa3'", "UTF-8"),
    ],
)
def test_a_bad_file_gives_a_message_and_no_figure(site_file, content, cause):
    site_file.write_bytes(content)
    line = cost.line(TEN_KWH)
    assert line.startswith(f"Cost and carbon are left out. {site_file}")
    assert cause in line


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("GPUENERGY_PUE", "high")
    assert "GPUENERGY_PUE=high" in cost.line(TEN_KWH)
