"""Where sensor profiles come from: built-in and installed rules, and files of what was learnt.

Starting a measurement imports this module, so it must not import numpy.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from ..devices.protocol import Source
from ..errors import GpuEnergyError
from ..notices import Notice, WarningCode
from ..system.files import user_directory, write_atomically
from ..system.input_limits import read_json_text
from ..system.stored import UNDECODABLE, NewerFile, check_version, version_of
from .evidence import CounterEvidence, SeenStep
from .profile import SensorProfile

_MAX_BYTES = 1 << 20


class Learnt(msgspec.Struct, frozen=True, kw_only=True):
    """What was learnt of one source, on one model of card and one major version of the driver."""

    format: Literal["gpuenergy-learnt-sensor"] = "gpuenergy-learnt-sensor"
    version: Literal[1] = 1
    gpu: str
    driver: str
    source: Source
    period_s: Annotated[float, msgspec.Meta(ge=1e-4, le=60)] | None = None
    """The time between updates, as readings last showed it."""
    profile: SensorProfile | None = None
    candidates: list[SensorProfile] = msgspec.field(default_factory=list, name="rivals")
    """The other models that the steps have not ruled out."""
    trusted: bool = msgspec.field(default=False, name="settled")
    """The profile rests on enough steps to take the place of a published one."""
    counter_tested: bool = False
    """The energy counter's scale is known well enough that more reads would add nothing."""
    counter_judged: bool = False
    """The counter has shown that it sees what the samples miss, or has had many chances to."""
    counter: CounterEvidence = CounterEvidence()
    verdicts: list[bool] = []  # Whether each of the latest steps contradicted the profile.
    steps: list[SeenStep] = []  # Oldest first.

    @property
    def trusted_profile(self) -> SensorProfile | None:
        return self.profile if self.trusted else None


_known: dict[Path, tuple[int | None, Learnt]] = {}
"""For each file, its modification time when we last read or wrote it, and its content."""
_of_later_releases: set[Path] = set()  # We must not replace these files.


def learnt_directory() -> Path:
    return user_directory("state", "sensors")


def recall(gpu: str, driver_version: str, source: Source) -> Learnt:
    """Return what was learnt so far. A damaged file counts as empty, and is learnt again."""
    blank = Learnt(gpu=gpu, driver=driver_version.partition(".")[0], source=source)
    path = _path(blank)
    changed_ns = _changed_ns(path)
    if path not in _known or _known[path][0] != changed_ns:
        _known[path] = changed_ns, _read(path, blank)
    return _known[path][1]


def keep(learnt: Learnt) -> None:
    """Remember what was learnt: in this process and, if its file is writable, in later ones."""
    path = _path(learnt)
    if path not in _of_later_releases:
        with suppress(OSError, GpuEnergyError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, [msgspec.json.encode(learnt)])
    _known[path] = _changed_ns(path), learnt


def _path(learnt: Learnt) -> Path:
    return learnt_directory() / file_name(f"{learnt.gpu} driver {learnt.driver} {learnt.source}")


def file_name(title: str) -> str:
    """Return a JSON file's name, such as "nvidia-l4.json" for "NVIDIA L4"."""
    return re.sub(r"[^a-z0-9]+", "-", title.lower()).strip("-") + ".json"


def _changed_ns(path: Path) -> int | None:
    with suppress(OSError):
        return path.stat().st_mtime_ns
    return None


def _read(path: Path, blank: Learnt) -> Learnt:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES)
        check_version(path, version_of(content), blank.version)
        learnt = msgspec.json.decode(content, type=Learnt)
        if (learnt.gpu, learnt.driver, learnt.source) == (blank.gpu, blank.driver, blank.source):
            return learnt
    except NewerFile:
        _of_later_releases.add(path)
    except (OSError, GpuEnergyError, *UNDECODABLE):
        pass
    return blank


SITE_PROFILE_DIRECTORY = Path("/etc/gpuenergy/profiles")


class ProfileWarning(WarningCode):
    PROFILE_UNUSABLE = "{reason}"


class Rule(msgspec.Struct, frozen=True, kw_only=True):
    gpu: str  # A regular expression, searched for in the GPU's name whatever its case.
    sources: tuple[Source, ...]
    driver: str | None = None  # The major version that the rule is for, or None for any.
    profile: SensorProfile

    def __post_init__(self) -> None:
        try:
            re.compile(self.gpu)
        except re.error as error:
            raise ValueError(f"gpu is not a regular expression: {error}") from None


class ProfileFile(msgspec.Struct, frozen=True, kw_only=True):
    version: Literal[1]
    rules: tuple[Rule, ...]


def user_profile_directory() -> Path:
    return user_directory("config", "profiles")


def read_rules(path: Path) -> tuple[Rule, ...]:
    try:
        text = read_json_text(path)
        check_version(f"The sensor profile {path}", version_of(text))
        return msgspec.json.decode(text, type=ProfileFile).rules
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise GpuEnergyError(f"The sensor profile {path} cannot be used: {error}") from None


@cache
def built_in_rules() -> tuple[Rule, ...]:
    return read_rules(Path(__file__).with_name("profiles.json"))


def installed_rules(*directories: Path) -> tuple[list[Rule], list[Notice]]:
    """Return the rules in some directories' files, and a warning for each unusable file."""
    rules: list[Rule] = []
    warnings = []
    # Every measurement's start comes here, and `access` is far quicker than an empty `glob`.
    present = (directory for directory in directories if os.access(directory, os.R_OK))
    for path in (path for directory in present for path in sorted(directory.glob("*.json"))):
        try:
            rules += read_rules(path)
        except GpuEnergyError as error:
            warnings.append(ProfileWarning.PROFILE_UNUSABLE(reason=str(error)))
    return rules, warnings


def choose_profile(
    gpu_name: str, source: Source, driver_version: str | None, installed: Sequence[Rule] = ()
) -> SensorProfile:
    """Return the first matching rule's profile. The last built-in rules match any card."""
    return _first_match(gpu_name, source, (driver_version or "").partition(".")[0], *installed)


@lru_cache(maxsize=64)  # Every measurement's start comes here.
def _first_match(gpu_name: str, source: Source, major: str, *installed: Rule) -> SensorProfile:
    return next(
        rule.profile
        for rule in (*installed, *built_in_rules())
        if source in rule.sources
        and rule.driver in (None, major)
        and re.search(rule.gpu, gpu_name, re.IGNORECASE)
    )


def best_profiles(
    gpu_name: str, sources: Sequence[Source], driver_version: str, installed: Sequence[Rule]
) -> dict[Source, SensorProfile]:
    """Return each source's profile for a live measurement, in order of preference.

    Sources with an installed or measured profile come first. The others get a learnt profile if
    it is trusted, and otherwise the built-in one.
    """
    given: dict[Source, SensorProfile] = {}
    others: dict[Source, SensorProfile] = {}
    for source in sources:
        profile = choose_profile(gpu_name, source, driver_version, installed)
        if profile.established or profile != choose_profile(gpu_name, source, driver_version):
            given[source] = profile
        else:
            learnt = recall(gpu_name, driver_version, source)
            others[source] = learnt.trusted_profile or profile
    return given | others
