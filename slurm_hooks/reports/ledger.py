"""What an administrator adds to the accounting directory: closed months, and known losses.

Each file is written once, and never changed.
"""

import os
import stat
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from datetime import datetime
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated, NamedTuple, TypeVar

import msgspec

from gpuenergy_magic.cost import Factors
from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.system.clock import wall_s
from gpuenergy_magic.system.files import replace_file
from gpuenergy_magic.system.stored import UNDECODABLE, check_version, version_of

from ..records.job_record import ACKNOWLEDGED, CLOSED, INVOICES
from ..site.safe_paths import open_folder

_Stored = TypeVar("_Stored", bound=msgspec.Struct)


class Problem(NamedTuple):
    """Something that fails an audit, or keeps a month open."""

    text: str
    keys: Collection[str] = ()
    """They name its parts for ever. A problem with none cannot be acknowledged."""

    def reason_in(self, accepted: Mapping[str, str]) -> str | None:
        """Return why it was accepted, or None if some part of it has not been."""
        reasons = [accepted.get(key) for key in self.keys]
        return reasons[0] if reasons and all(reasons) else None


class Acknowledgement(msgspec.Struct, kw_only=True):
    version: int = 1
    reason: str
    keys: list[str]


class Closing(msgspec.Struct, kw_only=True):
    """The proof that a month was closed. It lies outside `.invoices`, which may be lost whole."""

    version: int = 1
    number: int
    month: Annotated[str, msgspec.Meta(pattern=r"^\d{4}-\d\d$")]


class Charge(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """The part of one record that was used in one month, at one rate."""

    record: str
    job: int
    cluster: str
    node: str
    account: str
    user: str
    partition: str
    qos: str
    month: str
    """When the energy was used. For a late record, that is before the invoice's month."""
    rate: int
    """A position in the invoice's `rates`."""
    energy_j: float | None
    complete: bool
    consumed_energy_raw_j: float | None = None
    left_out: bool = False
    """It is never billed, because of its attempt's state, or since its job had ended."""


class Invoice(msgspec.Struct, kw_only=True):
    """A month's bill. It holds all that is shown, so no later record or price can change it."""

    format: str = "gpuenergy-invoice"
    version: int = 1
    month: str
    time_zone: str
    start: str
    """ISO 8601 with the zone's offset, as are `end`, which is not included, and `closed`."""
    end: str
    closed: str | None = None
    scope: str
    """Which records were selected, in words."""
    simulated: bool
    complete: bool
    """Nothing is missing, whether acknowledged or not."""
    notes: list[str]
    rates: list[Factors]
    rate_changes: list[str] = []
    """The days of the month on which new rates began."""
    charges: list[Charge]

    @property
    def start_s(self) -> float:
        return datetime.fromisoformat(self.start).timestamp()

    @property
    def end_s(self) -> float:
        return datetime.fromisoformat(self.end).timestamp()


def acknowledgements(directory: Path) -> dict[str, str]:
    """Return the reason for each accepted key. Only those who read all records can see them."""
    if not os.access(folder := directory / ACKNOWLEDGED, os.R_OK, effective_ids=True):
        return {}
    found = (_read(path, Acknowledgement) for path in _files(folder))
    return {key: one.reason for one in found for key in one.keys}


def acknowledge(directory: Path, problems: Sequence[Problem], reason: str) -> None:
    accepted = acknowledgements(directory)
    if keys := [key for problem in problems for key in problem.keys if key not in accepted]:
        content = Acknowledgement(reason=reason, keys=keys)
        add_file(directory / ACKNOWLEDGED / f"{wall_s():.6f}.json", [content])


def closed_months(directory: Path) -> list[str]:
    """Return the months that have an invoice, in order."""
    return [path.stem for path in _files(directory / INVOICES, "[0-9]???-??.json")]


def closed_invoice(directory: Path, month: str) -> Invoice:
    return _read(directory / INVOICES / f"{month}.json", Invoice)


def closings(directory: Path) -> dict[str, int]:
    """Return each month that was ever closed, with the number of its latest closing."""
    found = [_read(path, Closing) for path in _files(directory / CLOSED, ".invoice-*.json")]
    return {one.month: one.number for one in sorted(found, key=lambda one: one.number)}


def store_invoice(directory: Path, invoice: Invoice, closed: Collection[str]) -> None:
    """Close a month, unless another has been closed since `closed` were listed.

    The list is checked after writing, so this needs no lock, which a share may not offer.
    """
    add_file(path := directory / INVOICES / f"{invoice.month}.json", [invoice])
    if set(closed_months(directory)) != {*closed, invoice.month}:
        remove_file(path)
        raise GpuEnergyError("Someone else has just closed a month. Run this again.")
    add_closing(directory, invoice.month)


def add_closing(directory: Path, month: str) -> None:
    number = max(closings(directory).values(), default=0) + 1
    add_file(directory / CLOSED / f".invoice-{number}.json", [Closing(number=number, month=month)])


def _files(folder: Path, pattern: str = "[!.]*.json") -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if fnmatch(path.name, pattern))
    except FileNotFoundError:
        return []
    except OSError as error:
        raise GpuEnergyError(f"{folder} cannot be read: {error.strerror}.") from None


def _read(path: Path, kind: type[_Stored]) -> _Stored:
    try:
        check_version(path, version_of(content := path.read_bytes()))
        return msgspec.json.decode(content, type=kind)
    except (OSError, *UNDECODABLE) as error:
        raise GpuEnergyError(f"{path} cannot be read: {error}. Restore it from a backup.") from None


def add_file(path: Path, lines: Iterable[object]) -> None:
    """Write a new file of JSON lines, whole, in a folder with the owner and readers of `jobs`.

    No link is followed.
    """
    directory, folder_name = path.parents[1], path.parent.name
    try:
        with ExitStack() as stack:
            stack.callback(os.close, top := open_folder(directory))
            model = os.stat("jobs" if os.path.isdir(directory / "jobs") else "running", dir_fd=top)
            with suppress(FileExistsError):
                os.mkdir(folder_name, 0o700, dir_fd=top)
            flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
            stack.callback(os.close, folder := os.open(folder_name, flags, dir_fd=top))
            os.fchown(folder, -1 if os.geteuid() else model.st_uid, model.st_gid)
            os.fchmod(folder, stat.S_IMODE(model.st_mode))
            # The folder decides who may read. Unlike a rename, a link never replaces a file.
            draft = Path(f".{os.urandom(6).hex()}.tmp")
            content = msgspec.json.Encoder().encode_lines(lines)
            replace_file(draft, [content], mode=0o644, durable=True, dir_fd=folder)
            stack.callback(os.unlink, draft, dir_fd=folder)
            os.link(draft, path.name, src_dir_fd=folder, dst_dir_fd=folder, follow_symlinks=False)
    except FileExistsError:
        raise GpuEnergyError(f"Someone else has just written {path}. Run this again.") from None
    except OSError as error:
        raise GpuEnergyError(
            f"Cannot write {path}: {error.strerror}. Run this as the user who writes the records."
        ) from None


def remove_file(path: Path) -> None:
    """Remove a file, without following another user's link to its folder."""
    try:
        with ExitStack() as stack:
            stack.callback(os.close, folder := open_folder(path.parent))
            os.unlink(path.name, dir_fd=folder)
    except OSError as error:
        raise GpuEnergyError(f"Cannot remove {path}: {error.strerror}.") from None
