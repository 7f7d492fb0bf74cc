import numpy as np
import pytest

from gpuenergy_magic.estimate.counter import CounterLog
from gpuenergy_magic.estimate.sample_estimate import estimate_from_samples
from gpuenergy_magic.estimate.step_fit import FitOptions
from gpuenergy_magic.sensors.identification import choose_sensor
from gpuenergy_magic.sensors.profile_store import choose_profile
from tests.estimate.synthetic import SENSORS, Rig, random_loads

each_sensor = pytest.mark.parametrize(("model", "source"), SENSORS)


@pytest.mark.parametrize(("length_s", "tolerance"), [(0.02, 0.05), (0.1, 0.01), (1.0, 0.002)])
def test_a_burst_on_an_h100(length_s, tolerance):
    for seed in range(5):
        rig = Rig("h100", "buffer", [(4, 4 + length_s, 1)], seed, until_s=6)
        estimate = rig.estimate((4, 4 + length_s))
        assert estimate.energy_j[0] == pytest.approx(rig.true_j(4, 4 + length_s), rel=tolerance)
        assert estimate.uncorrected_j[0] < (1 - 5 * tolerance) * estimate.energy_j[0]


@each_sensor
def test_the_first_second_of_a_step(model, source):
    rig = Rig(model, source, [(4, 9, 1)])
    assert rig.estimate((4, 5)).energy_j[0] == pytest.approx(rig.true_j(4, 5), rel=0.03)


@each_sensor
def test_any_load_gives_positive_power_phases_that_add_up_and_an_honest_interval(model, source):
    held = []
    for seed in range(6):
        loads = random_loads(seed)
        windows = [(loads[0][0], loads[-1][1]), *(load[:2] for load in loads)]
        rig = Rig(model, source, loads, seed)
        estimate = rig.estimate(*windows)
        assert (estimate.corrected_w > 0).all()
        assert not estimate.impossible
        assert estimate.energy_j[1:].sum() == pytest.approx(estimate.energy_j[0])
        errors_j = estimate.energy_j - [rig.true_j(*window) for window in windows]
        held += list(np.abs(errors_j) <= estimate.uncertainty_j)
    assert np.mean(held) >= 0.9


@each_sensor
def test_unlabelled_changes_are_inside_the_interval(model, source):
    held = []
    for seed in range(10):
        rig = Rig(model, source, random_loads(seed, 3, 9), seed)
        estimate = rig.estimate((4.5, 7.5))
        held.append(abs(estimate.energy_j[0] - rig.true_j(4.5, 7.5)) <= estimate.uncertainty_j[0])
    assert sum(held) >= 9


@each_sensor
def test_noise_on_an_idle_trace_is_not_amplified(model, source):
    for seed in range(4):
        rig = Rig(model, source, seed=seed)
        estimate = rig.estimate((4, 9), (4, 6), (6, 9))
        assert estimate.corrected_w.std() <= 1.05 * rig.power_w.std()


@each_sensor
def test_a_long_steady_run_keeps_its_total(model, source):
    for seed in range(2):
        estimate = Rig(model, source, [(-50, 100, 0.8)], seed, until_s=45).estimate((5, 40))
        assert estimate.energy_j[0] == pytest.approx(estimate.uncorrected_j[0], rel=3e-4)


def test_a_window_too_short_to_see_is_not_zero():
    rig = Rig("h100", "buffer", [(3, 3.9995, 1), (4.002, 5, 1)])
    assert rig.estimate((4, 4.0005)).energy_j[0] >= 0.0005 * 70


def test_a_burst_that_falls_between_a_sensors_looks_is_inside_the_interval():
    for seed in range(10):
        rig = Rig("a100", "average", [(4, 4.03, 1)], seed, until_s=5)
        estimate = rig.estimate((4, 4.03))
        assert abs(estimate.energy_j[0] - rig.true_j(4, 4.03)) < estimate.uncertainty_j[0]


def test_one_faulty_reading_of_a_slow_mean_is_not_magnified():
    rig = Rig("h100", "average", [(4, 9, 0.3)])
    rig.power_w[(rig.time_s > 6) & (rig.time_s < 6.05)] = 956
    assert rig.estimate((4, 9)).peak_w[0] < 300


def test_late_stamps_cost_little():
    errors = []
    for seed in range(12):
        rig = Rig("h100", "buffer", [(4, 4.01, 1)], seed, until_s=5)
        rig.time_s[np.searchsorted(rig.time_s, 4.005)] += 0.011
        errors.append(rig.estimate((4, 4.01)).energy_j[0] / rig.true_j(4, 4.01) - 1)
    assert np.median(np.abs(errors)) < 0.08


def test_the_counter_rescues_a_burst_whose_samples_were_dropped():
    alone, helped = [], []
    for seed in range(8):
        rig = Rig("h100", "buffer", [(4, 4.02, 1)], seed, until_s=5)
        rig.drop(3.995, 4.065)
        ticks_j = [rig.waveform.sensed_energy_j(rig.model.buffer, t) for t in (3.96, 4.16)]
        counter = CounterLog(np.array([3.999, 4.199]), np.array(ticks_j), np.zeros(2))
        alone.append(rig.estimate((4, 4.02)).energy_j[0])
        helped.append(rig.estimate((4, 4.02), counter=counter).energy_j[0])
    true_j = rig.true_j(4, 4.02)
    assert (
        np.abs(np.subtract(helped, true_j)).mean() < np.abs(np.subtract(alone, true_j)).mean() / 2
    )


@pytest.mark.parametrize(("model", "source"), [("h100", "buffer"), ("rtx4090", "instant")])
def test_thinning_and_reading_in_pieces_change_nothing(model, source):
    rig = Rig(model, source, random_loads(1, count=60), until_s=60)
    windows = [(5, 55), (5, 30), (30, 55)]
    whole, thin = rig.estimate(*windows), rig.estimate(*windows, max_points=40, pieces=17)
    assert len(thin.nodes_s) < len(whole.nodes_s) / 2
    assert thin.energy_j == pytest.approx(whole.energy_j, rel=1e-4)
    assert thin.uncertainty_j == pytest.approx(whole.uncertainty_j, rel=0.05)
    assert thin.peak_w == pytest.approx(whole.peak_w, rel=0.02)


def test_past_the_budget_of_fits_labels_get_a_wider_interval():
    loads = [(1 + i, 1.5 + i, 1) for i in range(12)]
    rig, windows = Rig("h100", "buffer", loads), np.array([(1, 12.5), *(x[:2] for x in loads)])
    fitted, plain = (
        estimate_from_samples(rig.log(), rig.profile, windows, FitOptions(n)) for n in (100, 3)
    )
    assert (plain.uncertainty_j[2:-1] > 2 * fitted.uncertainty_j[2:-1]).all()
    assert (np.abs(plain.energy_j - fitted.energy_j) < plain.uncertainty_j).all()


@pytest.mark.parametrize(("model", "source"), [("k20", "average"), ("h100", "average")])
def test_a_slow_sensor_fitted_only_at_the_ends_stays_inside_its_interval(model, source):
    held = []
    for seed in range(20):
        rig = Rig(model, source, random_loads(seed, 1, 40), seed, until_s=30)
        estimate = estimate_from_samples(
            rig.log(), rig.profile, np.array([[5.0, 25.0]]), FitOptions(1)
        )
        held.append(abs(estimate.energy_j[0] - rig.true_j(5, 25)) <= estimate.uncertainty_j[0])
    assert sum(held) >= 18


def test_a_gap_is_left_out_and_a_window_inside_it_is_unknown():
    rig = Rig("h100", "buffer", [(2, 14, 1)])
    rig.drop(6, 9)
    estimate = rig.estimate((4, 12), (7, 8))
    assert estimate.known_s[0] == pytest.approx(5, abs=0.05)
    assert estimate.energy_j[0] == pytest.approx(680 * estimate.known_s[0], rel=0.002)
    assert np.isnan(estimate.energy_j[1])


def test_a_part_time_sensor_under_a_fast_load_gets_a_wide_interval():
    rig = Rig("a100", "average", [(2 + i / 10, 2.05 + i / 10, 1) for i in range(120)])
    windows = [(start_s, start_s + 1) for start_s in range(3, 12)]
    estimate = rig.estimate(*windows)
    errors_j = np.abs(estimate.energy_j - rig.true_j(3, 4))
    assert estimate.restless
    assert errors_j.max() > 0.3 * rig.true_j(3, 4)
    assert (errors_j <= estimate.uncertainty_j).all()


def test_a_part_time_sensor_under_a_steady_load_does_not():
    estimate = Rig("a100", "average", [(4, 10, 1)]).estimate((4, 10))
    assert not estimate.restless
    assert estimate.uncertainty_j[0] < 0.02 * estimate.energy_j[0]


def test_a_quick_step_overrules_a_one_second_mean():
    slow = choose_profile("RTX 4090", "average", "580")
    choice = choose_sensor(Rig("rtx4090", "instant", [(4, 9, 1)]).log(), slow, np.empty(0))
    assert slow.response_s == 1
    assert choice.overruled
    assert 0.08 <= choice.profile.response_s <= 0.2


@pytest.mark.parametrize("loads", [[(4, 9, 1)], [(4, 4.15, 1)], [(4, 4.15, 1), (4.6, 4.75, 1)]])
def test_a_true_one_second_mean_is_not_overruled(loads):
    rig = Rig("rtx4090", "average", loads)
    for edges_s in ([], [4, loads[-1][1]], [4, 4.8], [4, 7]):
        choice = choose_sensor(rig.log(), rig.profile, np.array(edges_s))
        assert not choice.overruled
        assert choice.profile.response_s == pytest.approx(1, abs=0.06)


def test_an_unknown_card_is_inside_its_wider_interval():
    rig, known = Rig("unknown", "average", [(4, 6, 1)]), Rig("t4", "average", [(4, 6, 1)])
    estimate, narrow = rig.estimate((4, 6)), known.estimate((4, 6))
    assert abs(estimate.energy_j[0] - rig.true_j(4, 6)) < estimate.uncertainty_j[0]
    assert estimate.uncertainty_j / estimate.energy_j > 3 * narrow.uncertainty_j / narrow.energy_j


@pytest.mark.parametrize("every", [1, 3, 5, 6, 8, 10])
def test_readings_that_repeat_exactly_keep_their_energy(every):
    """Whole watts, or a card at its limit, give the same value for several updates."""
    loads = [(start_s, start_s + 0.25, 1) for start_s in np.arange(2, 28, 0.37)]
    rig = Rig("t4", "average", loads, until_s=31)
    rig.time_s, rig.power_w = rig.time_s[::every], (rig.power_w[::every] / 4).round() * 4
    estimate = rig.estimate((1, 29))
    assert estimate.energy_j[0] == pytest.approx(rig.true_j(1, 29), rel=0.005)


@pytest.mark.parametrize(("last_read_s", "complete"), [(7.9, True), (6.8, False)])
def test_the_counter_is_not_carried_far_past_its_last_read(last_read_s, complete):
    rig, read_s = Rig("h100", "buffer", [(2, 14, 1)]), np.array([4.0, 5.0, last_read_s])
    rig.drop(6, 16)
    counter = CounterLog(read_s, 680 * read_s, np.zeros(3))
    assert (rig.estimate((4, 8), counter=counter).known_s[0] == pytest.approx(4)) == complete
