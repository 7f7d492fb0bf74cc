from dataclasses import replace

import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.cost import UsedFactors
from gpuenergy_magic.devices.simulated.cards import Card
from gpuenergy_magic.notices import from_stored
from gpuenergy_magic.report import units
from gpuenergy_magic.results.result import Active, LabelUsage, Request, Result, Work
from tests.report.made_up import HOSTILE, gpu, phase, result
from tests.report.views import as_html, as_page, as_svg, as_text, headline

SUMMARIES = [as_text, as_html, as_page]


def test_reads_at_a_glance():
    lines = as_text(result(power_throttled_s=0.31)).splitlines()
    assert lines[:2] == [
        "412.6 ± 0.9 J in 820 ms · mean 503 W, peak 712 W · 311.0 J above idle (124 W) · "
        "NVIDIA H100, limit 700 W",
        "Held back by the power limit for 38% of the time.",
    ]
    assert "gain error" in lines[-1]


@pytest.mark.parametrize("view", [*SUMMARIES, headline, as_svg])
@pytest.mark.parametrize(
    ("changes", "words"),
    [({"simulated": True}, "SIMULATED"), ({"complete": False}, "at least 412")],
)
def test_every_view_carries_the_marks(view, changes, words):
    assert words in view(result(**changes))
    assert words not in view(result())


@pytest.mark.parametrize("view", SUMMARIES)
def test_every_summary_has_the_notes(view):
    shown = view(
        result(
            factors=UsedFactors(co2_g_per_kwh=40_000),
            work=Work(count=4096, unit="tokens"),
            active=Active(duration_s=0.5, energy_j=350.0, threshold_w=140.0),
            coverage="Counted 1 of 8 GPUs.",
            notices=from_stored(["Another process was there."]),
            thermal_throttled_s=0.41,
        )
    )
    assert "4,096 tokens: 100.74 ± 0.22 mJ each, 9.93 tokens per joule." in shown
    assert "Active (above 140 W) for 500 ms, using 350.0 J." in shown
    for words in ("Counted 1 of 8", "Another process", "heat for 50%", "GPU only"):
        assert words in shown


def test_incomplete_work_figures_are_bounds():
    shown = as_text(result(complete=False, work=Work(count=10, unit="images")))
    assert "at least 41.26 ± 0.09 J each, at most 0.0242 images per joule" in shown


@pytest.mark.parametrize(("energy_j", "said"), [(1.0, "11.0 J"), (None, "10.0 J")])
def test_requests_that_lack_readings_make_their_sum_a_lower_bound(energy_j, said):
    whole = Request(0, None, 1, 5, 5, energy_j=10.0, complete=True)
    shown = as_text(result(requests=[whole, replace(whole, energy_j=energy_j, complete=False)]))
    assert f"2 requests used at least {said}" in shown
    assert "Readings are missing for 1 of them." in shown
    assert "1 request used 10.0 J" in as_text(result(requests=[whole]))


def test_a_label_whose_work_was_all_counted_elsewhere_has_no_energy_per_unit():
    usage = LabelUsage(count=1, duration_s=0.5, energy_j=9.0, work=Work(count=0, unit="tokens"))
    assert "per token" not in as_text(replace(result(), by_label={"inner": usage}))


def test_only_a_loose_live_measurement_is_told_to_repeat():
    assert "--precision 1%" in as_text(result(uncertainty_j=40.0))
    assert "--precision" not in as_text(result())
    assert "--precision" not in as_text(result(uncertainty_j=40.0, origin="log"))
    assert "Too short" not in as_text(result(uncertainty_j=40.0, duration_s=60.0))


def rows_of(shown):
    return {line.split()[0]: line.split()[1:] for line in shown.splitlines() if line[0] == " "}


def test_phases_that_the_sensor_blurs_get_no_share():
    phases = [phase("ab"[n % 2], n / 10, (n + 1) / 10, 3.0, uncertainty_j=20.0) for n in range(100)]
    shown = as_text(result(phases=phases, energy_j=300.0, duration_s=10.0))
    assert rows_of(shown)["a"] == ["×50", "200", "±", "1000", "J", "5.00", "s"]
    assert "too short for this sensor to tell apart" in shown


def test_a_label_on_every_step_is_known_as_well_as_the_whole():
    phases = [phase("step", n, n + 1, 3.0, uncertainty_j=1.0) for n in range(100)]
    whole = {"duration_s": 100.0, "phases": phases, "uncertainty_j": 4.0}
    tiled, with_gaps = (as_text(result(energy_j=j, **whole)) for j in (300.0, 900.0))
    assert rows_of(tiled)["step"][1:4] == ["300", "±", "4"]
    assert rows_of(with_gaps)["step"][1:4] == ["300", "±", "100"]


def test_a_blurred_total_gives_no_energy_above_idle():
    assert "above idle" not in headline(result(uncertainty_j=14000.0))


def test_a_few_polls_give_no_share_of_throttled_time():
    shown = as_text(result(duration_s=0.3, power_throttled_s=0.13))
    assert "Held back by the power limit.\n" in shown


@pytest.mark.parametrize("view", SUMMARIES)
def test_unknown_is_not_zero(view):
    shown = view(Result(duration_s=1.0, phases=[phase("a", 0, 1, None, peak_power_w=None)]))
    assert "Energy unknown" in shown
    assert "0 J" not in shown


def test_repeated_labels_share_a_row_and_rows_are_bounded():
    phases = [phase("step" if n % 2 else f"epoch {n}", n, n + 1, 1.0 + n % 2) for n in range(2000)]
    lines = as_text(result(phases=phases, energy_j=3000.0, duration_s=2000.0)).splitlines()
    assert len(lines) < 17
    (step,) = (line.split() for line in lines if "step" in line)
    assert step[:7] == ["step", "×1,000", "2000", "±", "500", "J", "67%"]
    assert any("990 other labels" in line for line in lines)


def test_several_gpus_get_a_row_each():
    shown = as_text(result(gpus=[gpu(0), gpu(1), gpu(2, energy_j=None)]))
    assert "3 × NVIDIA H100, limit 700 W each" in shown
    assert "mean at least 503 W, peak at least 712 W" in shown
    assert shown.splitlines()[-2].split()[:3] == ["GPU", "2", "unknown"]


@pytest.mark.parametrize("view", [*SUMMARIES, as_svg])
def test_users_text_stays_text(view):
    shown = view(
        result(
            label=HOSTILE,
            notices=from_stored([HOSTILE]),
            work=Work(count=1, unit=HOSTILE),
            phases=[phase(HOSTILE, 0, 0.82)],
            gpus=[gpu(name=HOSTILE, uuid=HOSTILE), gpu(1)],
        )
    )
    assert b"\x1b" not in shown.encode()
    assert view is as_text or "<script" not in shown


def test_the_report_needs_nothing_else():
    page = as_page(result()).replace('xmlns="http://www.w3.org/2000/svg"', "")
    assert "<svg" in page
    assert "<details open" in page
    assert not any(word in page for word in ("http", "<script", "<link", "src="))


@pytest.mark.parametrize(
    ("figures", "shown"),
    [
        ((412.63, 0.87), "412.6 ± 0.9 J"),
        ((0.01234, 0.00012), "12.34 ± 0.12 mJ"),
        ((20050, 60), "20.05 ± 0.06 kJ"),
        ((310.0, 18000.0), "0.3 ± 18 kJ"),
        ((0.0084, 1.2), "0.008 ± 1.2 J"),
        ((7.2e6, None), "2.00 kWh"),
        ((5.0, None, False), "at least 5.00 J"),
    ],
)
def test_digits_follow_the_uncertainty(figures, shown):
    assert units.energy(*figures) == shown


def test_several_gpus_show_their_figures_without_opening_details():
    shown, _, folded = as_html(result(gpus=[gpu(5), gpu(2)])).partition("<details")
    assert (shown.count("GPU 5<"), shown.count("GPU 2<"), "<table" in folded) == (1, 1, False)
    assert "GPU 5 (GPU-5bcdef01), GPU 2 (GPU-2bcdef01): NVIDIA H100" in folded


def test_a_measured_gpu_has_the_number_that_nvidia_smi_gives_it(fake_time, simulate, monkeypatch):
    simulate(Card(), Card(), Card("jetson"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,1")
    with ge.measure(gpus=[0, 1]) as m:
        ge.burn(1, gpu=1)
    assert [one.nvml_index for one in m.gpus] == [2, 1]
    assert any(warning.startswith("GPU 2: ") for warning in m.warnings)
