import numpy as np


def test_intervals_hold_on_simulated_sensors_drawn_at_random(monkeypatch, request):
    """One card for each kind of sensor with each kind of counter."""
    monkeypatch.syspath_prepend(request.config.rootpath / "benchmarks")
    from random_sensors import score

    rows = [row for seed in range(900, 909) for row in score(seed)]
    errors, intervals = np.array(
        [
            np.array([abs(r["energy_j"] - r["reference_j"]), r["uncertainty_j"]]) / r["reference_j"]
            for r in rows
        ]
    ).T
    assert np.mean(errors <= intervals) >= 0.9
    assert np.median(intervals) < 0.15
