"""The price, grid intensity and PUE that a site or a user has configured. There are no defaults."""

import os
import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import msgspec
import platformdirs

from .errors import GpuEnergyError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FILE_NAME, VERSION = "factors.toml", 1


@dataclass(frozen=True, kw_only=True)
class Factors:
    price_per_kwh: float | None = None
    currency: str = ""
    co2_g_per_kwh: float | None = None
    pue: float | None = None
    """The facility's energy for each joule that its computers use."""

    def __post_init__(self) -> None:
        for name, least in (("price_per_kwh", 0), ("co2_g_per_kwh", 0), ("pue", 1)):
            value = getattr(self, name)
            if value is not None and not least <= value <= 1e9:
                raise ValueError(f"{name} is {value:g}, and must be from {least} to 1e9")

    def facility_kwh(self, energy_j: float) -> float:
        return energy_j / 3.6e6 * (self.pue or 1.0)

    def cost(self, energy_j: float) -> float | None:
        price = self.price_per_kwh
        return None if price is None else self.facility_kwh(energy_j) * price

    def co2_g(self, energy_j: float) -> float | None:
        intensity = self.co2_g_per_kwh
        return None if intensity is None else self.facility_kwh(energy_j) * intensity


_NAMES = [field.name for field in fields(Factors)]


def configured_factors() -> Factors:
    """Factor by factor, the environment overrides the user's file, and that the site's."""
    directories = platformdirs.PlatformDirs("gpuenergy")
    settings: dict[str, Any] = {}
    for directory in (directories.site_config_path, directories.user_config_path):
        settings |= _read_file(directory / FILE_NAME)
    for name in _NAMES:
        variable = f"GPUENERGY_{name.upper()}"
        if text := os.environ.get(variable, "").strip():
            settings |= _checked({name: text}, f"{variable}={text}")
    return Factors(**settings)


def _read_file(path: Path) -> dict[str, Any]:
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError) as error:
        raise GpuEnergyError(f"{path} cannot be read as TOML in UTF-8: {error}.") from None
    if (version := str(settings.pop("version", VERSION))) != str(VERSION):
        raise GpuEnergyError(
            f"{path} has version {version!r}, and this gpuenergy reads version {VERSION}."
        )
    if unknown := [name for name in settings if name not in _NAMES]:
        raise GpuEnergyError(f"{path} sets {unknown[0]}. The factors are {', '.join(_NAMES)}.")
    return _checked(settings, str(path))


def _checked(settings: dict[str, Any], origin: str) -> dict[str, Any]:
    try:
        factors = msgspec.convert(settings, Factors, strict=False)
    except msgspec.ValidationError as error:
        hint = " Write a number as in 0.25, with no unit." if "`float" in str(error) else ""
        raise GpuEnergyError(f"{origin} cannot be used: {error}.{hint}") from None
    return {name: getattr(factors, name) for name in settings}
