"""Readings of a known load, made by the simulated card's sensors and not by the estimator's."""

from dataclasses import replace

import numpy as np

from gpuenergy_magic.devices.simulated.cards import MODELS, Waveform
from gpuenergy_magic.estimate.correction import Channel
from gpuenergy_magic.estimate.counter import CounterComparison
from gpuenergy_magic.estimate.counter_rule import weigh_counter
from gpuenergy_magic.estimate.sample_estimate import estimate_from_samples
from gpuenergy_magic.estimate.status_log import StatusLog
from gpuenergy_magic.estimate.step_fit import FitOptions, ranges_to_keep_s
from gpuenergy_magic.results.trace import Trace
from gpuenergy_magic.sensors.evidence import CounterEvidence
from gpuenergy_magic.sensors.power_log import PowerReducer
from gpuenergy_magic.sensors.profile_store import choose_profile

SENSORS = [
    ("h100", "buffer"),
    ("h100", "average"),
    ("rtx4090", "instant"),
    ("a100", "average"),
    ("v100", "average"),
    ("k20", "average"),
]


class Rig:
    def __init__(self, model, source, loads=(), seed=0, until_s=16.0):
        """`loads` holds (start_s, end_s, share of full load)."""
        self.model, self.source = MODELS[model], source
        self.profile = choose_profile(self.model.name, source, "580")
        self.waveform = Waveform(self.model)
        for start_s, end_s, share in loads:
            demand_w = share * (self.model.full_load_w - self.model.idle_w)
            self.waveform.add_change(start_s, demand_w)
            self.waveform.add_change(end_s, -demand_w)
        sensor, chance = getattr(self.model, source), np.random.default_rng(seed)
        updates_s = np.arange(chance.uniform(0, sensor.period_s), until_s, sensor.period_s)
        power_w = np.array([self.waveform.reading_w(sensor, time_s) for time_s in updates_s])
        power_w += chance.normal(0, 0.3, len(power_w))
        self.time_s = updates_s if source == "buffer" else np.arange(0.2, until_s, 0.01)
        self.power_w = power_w[np.searchsorted(updates_s, self.time_s, "right") - 1]

    def drop(self, start_s, end_s):
        keep = (self.time_s < start_s) | (self.time_s > end_s)
        self.time_s, self.power_w = self.time_s[keep], self.power_w[keep]

    def true_j(self, start_s, end_s):
        return self.waveform.energy_j(end_s) - self.waveform.energy_j(start_s)

    def log(self, windows=None, pieces=1, **options):
        period_s = self.profile.period_s
        reducer = PowerReducer(
            interval_s=float(np.median(np.diff(self.time_s))),
            update_s=None if self.source == "buffer" else period_s,
            keep_s=windows and ranges_to_keep_s(self.profile, np.array(windows)),
            **options,
        )
        for part in np.array_split(np.arange(len(self.time_s)), pieces):
            reducer.add(self.time_s[part], self.power_w[part])
        return reducer.log()

    def estimate(self, *windows, counter=None, **options):
        log = self.log(windows, **options)
        bounds_s = np.array(windows, float)
        whole_s = [[bounds_s.min(), bounds_s.max()]]
        estimate = estimate_from_samples(
            log, self.profile, np.vstack([whole_s, bounds_s]), FitOptions()
        )
        if counter is not None:
            misses_power = self.profile.misses_power
            comparison = CounterComparison(
                log, self.profile, misses_power, counter, StatusLog.empty()
            )
            estimate = weigh_counter(estimate, comparison, CounterEvidence())[0]
        return _without_whole(estimate)

    def trace(self, profile=None, **more):
        channel = Channel(self.source, profile or self.profile, self.log())
        return Trace(uuid="", name="", channels=[channel], **more)


def _without_whole(estimate):
    names = ("windows_s", "uncorrected_j", "variance_j2", "systematic_j")
    return replace(estimate, **{name: getattr(estimate, name)[1:] for name in names})


def random_loads(seed, start_s=4.0, count=5):
    chance = np.random.default_rng(seed)
    edges_s = start_s + np.append(0, np.cumsum(chance.uniform(0.05, 1.5, count)))
    shares = chance.choice([0, 0.3, 0.7, 1], count)
    return list(zip(edges_s[:-1], edges_s[1:], shares, strict=True))
