"""Learning a sensor from the steps in users' own measurements, and checking it against new ones."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from .evidence import CounterEvidence, SeenStep
from .model_grid import contradicts, infer_sensor_model, is_informative
from .profile import OTHER_PERIOD_SHARE, SensorProfile
from .profile_store import Learnt

_LEAST_STEPS = 6  # A model that is sure is trusted after this many steps.
_ENOUGH_STEPS = 24  # Any model is trusted after this many. Later steps only check it.
_LATEST_VERDICTS = 6  # Of this many latest steps...
_MOST_CONTRADICTIONS = 4  # ...this many against a profile drop it. One odd load gives two.
_TESTED_SCALE_ERROR = 0.004  # No reads are spent on a counter's scale once it is known this well.
_MOST_CHANCES = 200.0  # Older evidence of the counter fades beyond this, so that checks go on.


def with_period(learnt: Learnt, period_s: float | None) -> Learnt:
    """Note the period that readings showed. What was learnt at another period is forgotten."""
    known_s = learnt.period_s or (learnt.profile and learnt.profile.period_s)
    if period_s is None or (known_s and abs(period_s / known_s - 1) < OTHER_PERIOD_SHARE):
        return learnt
    return structs.replace(without_sensor(learnt) if known_s else learnt, period_s=period_s)


def with_steps(learnt: Learnt, built_in: SensorProfile, new: Sequence[SeenStep]) -> Learnt:
    """Return what is known after more steps. `built_in` is the profile before any learning."""
    new = [step for step in new if is_informative(step)]
    if not new:
        return learnt
    if trusted := learnt.trusted_profile:
        verdicts = learnt.verdicts + [contradicts(trusted, step) for step in new]
        verdicts = verdicts[-_LATEST_VERDICTS:]
        if sum(verdicts) >= _MOST_CONTRADICTIONS:
            return without_sensor(learnt)
        learnt = structs.replace(learnt, verdicts=verdicts if any(verdicts) else [])
        if len(learnt.steps) >= _ENOUGH_STEPS:
            return learnt
    steps = [*learnt.steps, *new][-_ENOUGH_STEPS:]
    inferred = infer_sensor_model(built_in, steps)
    assert inferred is not None
    plural = "s" if inferred.steps > 1 else ""
    reference = f"{inferred.steps} step{plural} in power, driver {learnt.driver}"
    profile, *candidates = (
        replace(model, name=model.short_name, provenance="learnt", reference=reference)
        for model in (inferred.profile, *inferred.candidates)
    )
    return structs.replace(
        learnt,
        profile=profile,
        candidates=candidates,
        trusted=(inferred.sure and inferred.steps >= _LEAST_STEPS) or len(steps) == _ENOUGH_STEPS,
        steps=steps,
    )


def without_sensor(learnt: Learnt) -> Learnt:
    """Forget all but the period. What was learnt of the counter rested on the sensor."""
    return Learnt(
        gpu=learnt.gpu, driver=learnt.driver, source=learnt.source, period_s=learnt.period_s
    )


def candidate_models(
    learnt: Learnt, built_in: SensorProfile, new: Sequence[SeenStep]
) -> list[SensorProfile]:
    """Return the other models that the interval of a measurement with `new` steps must cover.

    If those steps contradict a trusted profile, the load was odd or the sensor has changed.
    """
    if trusted := learnt.trusted_profile:
        odd = [step for step in new if contradicts(trusted, step)]
        if odd and (other := infer_sensor_model(built_in, odd)):
            return [*learnt.candidates, other.profile, *other.candidates]
    return learnt.candidates


def with_counter(learnt: Learnt, new: CounterEvidence, agreed: bool) -> Learnt:
    """Add the evidence of one more comparison. If the counter disagreed, forget all evidence."""
    evidence = learnt.counter + new if agreed else CounterEvidence()
    fading = min(1.0, _MOST_CHANCES / max(evidence.chances, 1.0))
    return structs.replace(
        learnt,
        counter=CounterEvidence(*(value * fading for value in structs.astuple(evidence))),
        counter_tested=evidence.scale_weight > 1 / _TESTED_SCALE_ERROR**2,
        counter_judged=evidence.sees_more or evidence.chances > _MOST_CHANCES / 2,
    )
