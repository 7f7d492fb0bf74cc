"""Made-up measurements with gaps, labels, nested work and copies add up in any order or nesting."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.measurement import result_of
from gpuenergy_magic.results.counts import with_totals
from gpuenergy_magic.results.phase_figures import by_label_of_phases
from gpuenergy_magic.results.result import Phase, PhaseGpu
from tests.studies.test_total import STEP_S, rank

BOARDS, STEPS = 3, 40
KNOWN = {"uncertainty_j": 0.1, "complete": True}


def measurement(number, periods, powers_w, labels):
    """One of the `periods` of steps, with these boards' powers. Each step is one unit of work."""
    first, stop = periods[number]
    ranks = [result_of(rank(first * STEP_S, w[first:stop], board)) for board, w in powers_w.items()]

    def phase(a, b):
        gpus = [
            PhaseGpu(uuid=one.gpus[0].uuid, energy_j=float(np.nansum(w[a:b])) * STEP_S, **KNOWN)
            for one, w in zip(ranks, powers_w.values(), strict=True)
        ]
        times_s = {"start_s": (a - first) * STEP_S, "end_s": (b - first) * STEP_S}
        energy_j = sum(gpu.energy_j for gpu in gpus)
        return Phase(label=labels[a], energy_j=energy_j, gpus=gpus, **times_s, **KNOWN)

    changes = [step for step in range(first + 1, stop) if labels[step] != labels[step - 1]]
    result = replace(
        ranks[0],
        id=f"m{number}",
        started_unix_s=1.7e9 + first * STEP_S,
        gpus=[one.gpus[0] for one in ranks],
        energy_j=sum(one.energy_j for one in ranks),
        complete=all(one.complete for one in ranks),
        phases=[phase(a, b) for a, b in pairwise([first, *changes, stop])],
    )
    work = []
    for step in range(first, stop):
        also_in = [f"m{n}" for n, (a, b) in enumerate(periods[:number]) if a <= step < b]
        work.append((labels[step], "steps", 1.0, also_in))
    return ge.Measurement(with_totals(replace(result, by_label=by_label_of_phases(result)), work))


@pytest.mark.parametrize("seed", range(15))
def test_each_moment_and_each_unit_counts_once(seed):
    random = np.random.default_rng(seed)
    true_w, labels = random.uniform(70, 700, (BOARDS, STEPS)), random.choice([*"abc"], 10).repeat(4)
    periods = sorted(sorted(random.choice(STEPS + 1, 2, replace=False).tolist()) for _ in range(5))
    seen, worked, inputs = np.zeros((BOARDS, STEPS), bool), np.zeros(STEPS, bool), []
    for number, (first, stop) in enumerate(periods):
        powers_w = {}
        for board in sorted(random.choice(BOARDS, random.integers(1, 4), replace=False).tolist()):
            powers_w[board] = power_w = true_w[board].copy()
            power_w[first + 1 :][random.random(STEPS - first - 1) < 0.05] = np.nan
            seen[board, first:stop] |= ~np.isnan(power_w[first:stop])
        worked[first:stop] = True
        for chosen in (slice(2), slice(-2, None)):  # two copies, which may have different boards
            own_w = dict(list(powers_w.items())[chosen])
            inputs.append(measurement(number, periods, own_w, labels.tolist()))
    inputs = [inputs[place] for place in random.permutation(len(inputs))]
    true_j, flat, half = true_w * seen * STEP_S, ge.total(inputs), ge.total(inputs[:5])
    in_halves = ge.total(half, ge.total(inputs[5:]))
    for total in (flat, ge.total(flat), ge.total(half, *inputs), in_halves):
        parts = [(total, np.ones(STEPS, bool))]
        parts += [(usage, labels == label) for label, usage in total.by_label.items()]
        for usage, steps in parts:
            error_j = usage.uncertainty_j if total is in_halves else 1e-3
            assert usage.energy_j == pytest.approx(true_j[:, steps].sum(), abs=error_j)
            assert usage.work.count == worked[steps].sum()
        assert set(total.by_label) == set(labels[worked])
        assert "labels_hidden" not in total.warning_codes
