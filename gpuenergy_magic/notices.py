"""Warnings as codes with details. They become sentences only when they are shown or stored.

Each part of the product lists its warnings in a subclass of `WarningCode`. Code decides by a
notice's `code`, never by its wording.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import chain, repeat
from typing import TypedDict

UNCODED = "uncoded"
"""The code of a warning from a file that release 0.1.0 wrote, which has only its sentence."""


def short_id(uuid: str) -> str:
    """The start of a GPU's UUID, which is what `--gpus` takes and `nvidia-smi -L` shows."""
    return uuid[:12]


@dataclass(frozen=True)
class Notice:
    """One warning. `str()` gives its sentence."""

    code: str
    wording: str
    details: tuple[tuple[str, object], ...] = ()
    """The names and values that fill in the wording."""
    gpus: tuple[str, ...] = ()
    """The GPUs that it concerns, as people know them, unless it concerns all."""

    def __str__(self) -> str:
        sentence = self.wording.format_map(dict(self.details))
        return f"{', '.join(self.gpus)}: {sentence}" if self.gpus else sentence


class WarningCode(Enum):
    """A member's name is a code and its value is the wording. Call it to make a `Notice`."""

    @property
    def code(self) -> str:
        return self.name.lower()

    def __call__(self, **details: object) -> Notice:
        return Notice(self.code, self.value, tuple(details.items()))


class StoredWarnings(TypedDict):
    """How every file holds warnings: two lists of one length."""

    warnings: list[str]
    warning_codes: list[str]


def to_stored(notices: Sequence[Notice]) -> StoredWarnings:
    """The sentences and the codes of some notices."""
    return {"warnings": list(map(str, notices)), "warning_codes": [one.code for one in notices]}


def from_stored(warnings: Sequence[str], warning_codes: Sequence[str] = ()) -> list[Notice]:
    """Notices that keep the sentences with which they were stored."""
    codes = chain(warning_codes, repeat(UNCODED))
    return [
        Notice(code, "{sentence}", (("sentence", sentence),))
        for sentence, code in zip(warnings, codes, strict=False)
    ]


def prefixed(subject: str, notice: Notice) -> Notice:
    """The same warning, said of one of several things, such as a node or a point of a sweep."""
    return Notice(notice.code, "{subject}: {notice}", (("subject", subject), ("notice", notice)))


def one_of_each_kind(notices: Iterable[Notice]) -> list[Notice]:
    """The first of the notices that differ only in their details."""
    kinds: dict[object, Notice] = {}
    for notice in notices:
        kinds.setdefault(notice if notice.code == UNCODED else (notice.code, notice.gpus), notice)
    return list(kinds.values())
