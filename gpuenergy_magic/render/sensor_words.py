"""A sensor profile in words. It stands apart from `phrases` since that needs the analysis."""

from ..estimate.sensor_profile import SensorProfile

_MODELS = {
    "lag": "a first-order lag of {}",
    "average": "a moving mean over {}",
    "part_time": "a mean over {} of each period",
}


def sensor_model(kind: str, response: str) -> str:
    """Describe a profile's `kind`, given its response time in words."""
    return _MODELS[kind].format(response)


def sensor_timing(profile: SensorProfile) -> str:
    """Say how well a profile's timing is known, to two standard deviations."""
    return f"timing known to ±{float(f'{2e3 * profile.timing_error_s:.2g}'):g} ms"
