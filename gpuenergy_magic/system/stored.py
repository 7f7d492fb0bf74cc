"""What all stored formats share: the check of a file's version, and copying into stored structs.

A stored struct has the same attribute names as the working type that it saves. To rename a field,
rename it in both, and keep the file's key with `msgspec.field(name="old_key")` in the struct.
"""

from typing import TypeVar

import msgspec

from ..errors import GpuEnergyError

UNDECODABLE = (msgspec.DecodeError, ValueError, RecursionError)
_Stored = TypeVar("_Stored", bound=msgspec.Struct)


class UnreadableFile(GpuEnergyError):
    """A stored file cannot be decoded."""


class NewerFile(UnreadableFile):
    """A stored file is from a later release, so it must not be replaced."""


class _Header(msgspec.Struct):
    version: int = 1


def version_of(content: bytes | str) -> int:
    """Return the version that some JSON names, or else 1."""
    try:
        return msgspec.json.decode(content, type=_Header).version
    except UNDECODABLE:
        return 1


def check_version(name: object, version: object, known: int = 1) -> None:
    """Raise `UnreadableFile` unless the file `name` has the version that this release reads."""
    if str(version) == str(known):
        return
    problem = f"has format version {version!r}, and this gpuenergy reads version {known}"
    if isinstance(version, int) and version > known:
        raise NewerFile(f"{name} is from a newer release: it {problem}. Update gpuenergy.")
    raise UnreadableFile(f"{name} {problem}.")


def as_stored(value: object, kind: type[_Stored], **given: object) -> _Stored:
    """Copy an object's attributes into a stored struct, except for those that are `given`."""
    copied = {name: getattr(value, name) for name in kind.__struct_fields__ if name not in given}
    return kind(**copied, **given)
