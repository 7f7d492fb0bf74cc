"""Reading the factors that a user has configured, from files and from the environment."""

import os
import sys
from pathlib import Path
from typing import Any

import msgspec
import platformdirs

from .errors import GpuEnergyError
from .factors import Factors
from .input_limits import settings_toml

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FILE_NAME, VERSION = "factors.toml", 1
_NAMES = Factors.__struct_fields__


def configured_factors() -> Factors:
    """Take each factor from the environment, or else the user's file, or else the site's."""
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
        settings = tomllib.loads(settings_toml(path))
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
