"""The one error that callers need to catch."""


class GpuEnergyError(Exception):
    """Something could not be done. The message names the cause and what to do about it."""
