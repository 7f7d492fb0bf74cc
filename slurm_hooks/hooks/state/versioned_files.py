"""Reading and writing the files of a node's state, each of which has a version.

A file that names no version is version 1, as release 0.1.0 wrote it. A sampler may outlive an
upgrade by weeks, so a file that it shares with the hooks may gain fields, but must not change.
"""

import os
from pathlib import Path
from typing import TypeVar

import msgspec

from gpuenergy_magic.errors import GpuEnergyError

T = TypeVar("T")
V = TypeVar("V", bound="Versioned")
_UNDECODABLE = (msgspec.DecodeError, ValueError, RecursionError)


class UnreadableState(GpuEnergyError):
    """A state file cannot be decoded."""


class NewerState(UnreadableState):
    """A state file has a version that this release does not know."""


class Versioned(msgspec.Struct, tag_field="version", tag=1):
    """The content of a state file. It is written with `"version": tag`."""

    @classmethod
    def decode(cls: type[V], content: bytes) -> V:
        return decode_state(content, cls, known=int(cls.__struct_config__.tag or 1))


def decode_state(content: bytes, kind: type[T], known: int = 1) -> T:
    """Decode JSON as `kind`, or raise `UnreadableState`. `known` is the version of `kind`."""
    try:
        return msgspec.json.decode(content, type=kind)
    except _UNDECODABLE as error:
        refuse_newer(version_of(content), known)
        raise UnreadableState(f"It is damaged: {error}.") from None


class _VersionField(msgspec.Struct):
    version: int = 1


def version_of(content: bytes) -> int:
    """The version that some JSON names, or else 1."""
    try:
        return msgspec.json.decode(content, type=_VersionField).version
    except _UNDECODABLE:
        return 1


def refuse_newer(version: int, known: int) -> None:
    if version > known:
        raise NewerState(f"It is from a newer release of gpuenergy (version {version}).")


def write_state(path: Path, content: object, *, durable: bool = False) -> None:
    write_whole(path, msgspec.json.encode(content), durable=durable)


def write_whole(path: Path, content: bytes, *, durable: bool = False, mode: int = 0o600) -> None:
    """Replace a file in one step, since any writer may be killed. `durable` survives a crash."""
    temporary = path.with_name(f".{path.name}")
    try:
        with temporary.open("wb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
