"""A sensor's kind in words. It stands apart from `phrases` since that needs the analysis."""

_MODELS = {
    "lag": "a first-order lag of {}",
    "average": "a moving mean over {}",
    "part_time": "a mean over {} of each period",
}


def sensor_model(kind: str, response: str) -> str:
    """Describe a profile's `kind`, given its response time in words."""
    return _MODELS[kind].format(response)
