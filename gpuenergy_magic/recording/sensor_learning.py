"""Learning from each live measurement's readings, and using what was learnt to summarise it."""

from dataclasses import replace

import numpy as np

from ..arrays import Floats
from ..estimate.correction import Channel
from ..estimate.step_fit import FitOptions
from ..results.gpu_summary import GpuSummary, correct_trace, summary_of
from ..results.trace import Trace
from ..sensors import learning
from ..sensors.identification import too_slow_for_any_load
from ..sensors.profile_store import Learnt, choose_profile, keep, recall
from ..sensors.steps import find_steps


def summarise_and_learn(
    trace: Trace, driver_version: str, windows_s: Floats, options: FitOptions
) -> GpuSummary:
    """Summarise a trace with all that was learnt of its sensors, and learn from the trace.

    The result keeps the profile that was used, so later learning never changes a saved result.
    This updates what is known, so call it in `run_uninterruptible`.
    """
    edges_s = np.unique(windows_s)
    channels = [_learn(trace, channel, driver_version, edges_s) for channel in trace.channels]
    trace = replace(trace, channels=channels)
    correction = correct_trace(trace, windows_s, options)
    channel, check = correction.channel, correction.check
    if channel is not None and check is not None and channel.profile.counter_tick_s is None:
        known = recall(trace.name, driver_version, channel.source)
        learnt = learning.with_counter(known, correction.counter_evidence, check.agrees)
        _keep_if_changed(known, learnt)
    return summary_of(trace, correction)


def _learn(trace: Trace, channel: Channel, driver_version: str, edges_s: Floats) -> Channel:
    """Learn from a channel's steps. Return the channel with the best profile now known."""
    built_in = choose_profile(trace.name, channel.source, driver_version)
    installed = channel.profile.provenance != "learnt" and channel.profile != built_in
    known = recall(trace.name, driver_version, channel.source)
    channel = replace(channel, counter_evidence=known.counter)
    if built_in.established or installed:
        return channel
    if trace.stand_ins:  # The readings mix two sources, so they show the period of neither.
        channel = replace(channel, period_s=None)
    known = _keep_if_changed(known, learning.with_period(known, channel.period_s))
    channel = replace(channel, period_s=known.period_s or channel.period_s)
    start, steps = built_in.with_period(channel.period_s), []
    # We know neither the edges of another process's work, nor the timing of mixed sources.
    if len(channel.power.time_s) and not trace.shared and not trace.stand_ins:
        log, expected = replace(channel, profile=known.trusted_profile or built_in).updates()
        steps = find_steps(log, expected, edges_s)
        learnt = learning.with_steps(known, start, steps)
        # A load that always ends in stages looks like a slow sensor, except that it rises quickly.
        profile = learnt.profile
        if profile and profile.slow and too_slow_for_any_load(profile, log, trace.ceiling_w):
            learnt = learning.without_sensor(learnt)
        known = _keep_if_changed(known, learnt)
    if known.profile and (known.trusted or start.provenance == "assumed"):
        candidates = learning.candidate_models(known, start, steps)
        return replace(channel, profile=known.profile, candidates=candidates)
    return replace(channel, profile=built_in)


def _keep_if_changed(old: Learnt, new: Learnt) -> Learnt:
    if new != old:
        keep(new)
    return new
