"""Writing to the accounting directory. No link inside it is followed."""

import errno
import grp
import os
import pwd
import stat
import struct
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.system.files import replace_file

from ..site.config import Config, MeasuringConfig, Site, site_name
from ..site.safe_paths import open_folder, require_mounted
from . import job_record
from .job_record import USERS, NodeHealth, Record, health_path, own_dir, record_path, running_path
from .job_warnings import CutShort, JobWarning, coded_notices, with_notices

_ACL = "system.posix_acl_access"
# The tags of an ACL's entries, and its version, from linux/posix_acl.h and posix_acl_xattr.h.
_OWNER, _USER, _GROUP, _MASK, _OTHERS, _ACL_VERSION = 0x01, 0x02, 0x04, 0x10, 0x20, 2
_NO_ID = 0xFFFFFFFF
_BILLING_FOLDERS = (job_record.CLOSED, job_record.INVOICES, job_record.ACKNOWLEDGED)
_RECORD_FOLDERS = ("jobs", "running", *_BILLING_FOLDERS)
"""All that names a job is in one of these, except for the users' own copies."""


class Access:
    """Gives files and folders the permissions that the site chose."""

    def __init__(self, config: Config) -> None:
        self._own_jobs, self._readers = config.own_jobs, config.readers
        self._mode = {"everyone": 0o644, "owner": 0o600}.get(config.readers, 0o640)
        self.gid = grp.getgrnam(config.readers).gr_gid if self._mode == 0o640 else -1

    def file_mode(self, path: Path) -> int:
        """Return the mode of a file. With `own_jobs`, only the site's records are restricted."""
        return 0o644 if self._own_jobs and path.parts[0] not in _RECORD_FOLDERS else self._mode

    def apply(self, descriptor: int, path: Path, *, is_new: bool = False) -> None:
        """Set the permissions of an open file or folder, at `path` in the accounting directory."""
        status = os.fstat(descriptor)
        if path.parent == Path(USERS):
            admit_user(descriptor, int(path.name))
            return
        # A node with an old configuration must not reopen what the site has closed.
        if str(path) in _RECORD_FOLDERS and not is_new and not self.admits_readers(status):
            return
        mode = self.file_mode(path)
        if path == Path(USERS):
            mode = 0o711 if self._own_jobs else 0o700  # nobody needs a list of the users
        elif stat.S_ISDIR(status.st_mode):
            mode |= (mode & 0o444) >> 2
        if self.gid not in (-1, status.st_gid):
            os.fchown(descriptor, -1, self.gid)
        if status.st_mode & 0o777 != mode:
            os.fchmod(descriptor, mode)

    def admits_readers(self, folder: os.stat_result) -> bool:
        if self.gid != -1 and folder.st_gid == self.gid and folder.st_mode & stat.S_IRGRP:
            return True
        return self._mode == 0o600 or bool(folder.st_mode & stat.S_IROTH)

    def opening_command(self, names: str) -> str:
        """Return the shell command that opens some folders, and all in them, to the readers."""
        if self.gid == -1:
            return f"chmod -R a+rX {names}"
        return f"chgrp -R {self._readers} {names}; chmod -R g+rX {names}"


def admit_user(folder: int, uid: int) -> bool:
    """Open a folder to one user, for reading. False if the file system has no POSIX ACLs.

    Unlike a change of owner, an ACL needs no root, and does not let the user alter a record.
    """
    entries = [(_OWNER, 7, _NO_ID), (_USER, 5, uid), (_GROUP, 0, _NO_ID)]
    entries += [(_MASK, 5, _NO_ID), (_OTHERS, 0, _NO_ID)]
    acl = struct.pack("<I", _ACL_VERSION) + b"".join(struct.pack("<HHI", *one) for one in entries)
    try:
        os.setxattr(folder, _ACL, acl)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        return False  # it stays closed, or as the site has opened it by its own means
    return True


_SEARCHED_BYTES = 4 << 20
"""How far back a file is searched for a record that may be there already."""
_MONTH_S = 28 * 86400
_REQUEUE_DELAY_S = 120
"""Slurm holds a requeued job back for this long."""
_HERE = Path()
_CUT_SHORT_CODES = {reason.code for reason in CutShort}


class AccountingDir:
    """Writes records. Make one only in a process of its own, which becomes the `write_as` user."""

    def __init__(self, config: Config) -> None:
        self._config = config
        try:
            self._access = Access(config)
            user = pwd.getpwnam(config.write_as) if config.write_as else None
        except KeyError as error:
            raise GpuEnergyError(f"readers or write_as is unknown here: {error}.") from None
        require_mounted(Path(config.accounting_dir), Path(config.state_dir))
        if user and user.pw_uid != os.geteuid():
            if os.geteuid():
                raise GpuEnergyError(f"Only root can write as {user.pw_name}. Run this as root.")
            os.setgroups(list({user.pw_gid, self._access.gid} - {-1}))
            os.setgid(user.pw_gid)
            os.setuid(user.pw_uid)
        # It is never created: if it is missing, its file system may not be mounted.
        self._root = open_folder(Path(config.accounting_dir))

    def prepare(self, config_path: str, clusters: Iterable[str] = ()) -> None:
        """Bring the site's factors and its choice of readers up to date."""
        copies = self._config.own_jobs or self._has(USERS)
        for name in ("jobs", "running", USERS) if copies else ("jobs", "running"):
            with self._folder(Path(name)):
                pass
        for name in filter(self._has, _BILLING_FOLDERS):
            # An administrator made these, and no trouble with them may hold records up.
            with suppress(OSError), self._folder(Path(name)):
                pass
        if isinstance(config := self._config, MeasuringConfig):
            return
        site = _line(Site(1, config_path, config.factors, config.rates, config.time_zone))
        for path in {Path(site_name(cluster)) for cluster in ("", *clusters)}:
            if self._tail(path) != site:
                self._replace(path, site)
            with self._open(path, os.O_RDONLY) as descriptor:
                self._access.apply(descriptor, path)

    def probe(self) -> None:
        """Write a file and remove it, to learn whether records could be written."""
        name = f".probe.{os.uname().nodename}"
        with self._open(Path("jobs", name), os.O_WRONLY | os.O_CREAT) as descriptor:
            _write(descriptor, b"\n")
        with self._folder(Path("jobs")) as folder:
            os.unlink(name, dir_fd=folder)

    def probe_readers(self) -> None:
        """Raise if a folder of records is closed to the site's readers. No hook opens one."""
        with self._folder(Path("jobs")) as jobs:
            numbered = [f"jobs/{name}" for name in os.listdir(jobs) if name.isdecimal()]
        names = list(filter(self._has, _RECORD_FOLDERS))
        top, command = self._config.accounting_dir, self._access.opening_command(" ".join(names))
        for name in (*names, *numbered):
            if not self._access.admits_readers(os.stat(name, dir_fd=self._root)):
                raise GpuEnergyError(f"{name} is closed to the readers. In {top}, run `{command}`.")

    def probe_own_jobs(self) -> None:
        """Raise if the hooks could not open a user's folder to that user."""
        with self._folder(own_dir(_HERE, 0)) as folder:
            if not admit_user(folder, 0):
                raise GpuEnergyError("Its file system has no POSIX ACLs.")

    def add(self, record: Record, *, unless_known: bool = False) -> None:
        """Append a final record unless it is there already, and remove its provisional one.

        unless_known: it was made without the job's state, so any other record of the attempt wins.
        """
        if unless_known and (provisional := self._closed_provisional(record)):
            record, unless_known = provisional, False
        # Release 0.1.0 stored no warning codes, and its records may still be waiting.
        line = _line(replace(with_notices(record), gpus=list(map(with_notices, record.gpus))))
        wanted = not (unless_known and self._knows_attempt(record))
        for top in self._places(record):
            tail = self._tail(path := record_path(top, record))
            if wanted and all(old.id != record.id for old in _records_of(record.job_id, tail)):
                with self._open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT) as descriptor:
                    _write(descriptor, line if tail[-1:] in (b"", b"\n") else b"\n" + line)
                    os.fsync(descriptor)
            path = running_path(top, record)
            if all(old.id == record.id for old in _records_of(record.job_id, self._tail(path))):
                with self._folder(path.parent) as folder:
                    for name in (path.name, f".{path.name}"):
                        with suppress(FileNotFoundError):
                            os.unlink(name, dir_fd=folder)

    def publish_running(self, record: Record) -> None:
        """Replace a job's provisional record."""
        for top in self._places(record):
            path = running_path(top, record)
            self._replace(path, _line(record), f".{path.name}")

    def publish_health(self, health: NodeHealth) -> None:
        path = health_path(_HERE, health)
        self._replace(path, _line(health), f".{path.name}")

    def _has(self, name: str) -> bool:
        return os.access(name, os.F_OK, dir_fd=self._root)

    def _places(self, record: Record) -> list[Path]:
        """Return the folders for a record. The site's comes last, since a retry looks there."""
        if self._config.own_jobs and record.uid is not None:
            return [own_dir(_HERE, record.uid), _HERE]
        return [_HERE]

    def _closed_provisional(self, record: Record) -> Record | None:
        """For a job whose state was lost, return its provisional record as a final one."""
        own = coded_notices(record.warnings, record.warning_codes)
        unreadable = [one for one in own if one.code == JobWarning.STATE_UNREADABLE.code]
        for old in _records_of(record.job_id, self._tail(running_path(_HERE, record))):
            if old.id == record.id or (old.uid == record.uid and old.start < record.start):
                final = replace(old, running=False)
                return with_notices(final, CutShort.STATE_LOST(), *unreadable)
        return None

    def _knows_attempt(self, record: Record) -> bool:
        """Return whether the record's attempt has a record already, this month or last."""
        months = {record_path(_HERE, replace(record, end=record.end - s)) for s in (0, _MONTH_S)}
        return any(
            old.uid == record.uid and _is_same_attempt(old, record)
            for path in months
            for old in _records_of(record.job_id, self._tail(path))
        )

    def _tail(self, path: Path) -> bytes:
        with suppress(FileNotFoundError), self._open(path, os.O_RDONLY) as descriptor:
            first = max(os.fstat(descriptor).st_size - _SEARCHED_BYTES, 0)
            return os.pread(descriptor, _SEARCHED_BYTES, first)
        return b""

    def _replace(self, path: Path, content: bytes, draft: str | None = None) -> None:
        mode, gid = self._access.file_mode(path), self._access.gid
        with self._folder(path.parent) as folder:
            name = Path(path.name)
            replace_file(name, [content], mode=mode, gid=gid, dir_fd=folder, draft_name=draft)

    @contextmanager
    def _open(self, path: Path, flags: int) -> Iterator[int]:
        with self._folder(path.parent) as folder:
            flags |= os.O_NOFOLLOW | os.O_NONBLOCK
            descriptor = os.open(path.name, flags, 0o600, dir_fd=folder)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
                raise GpuEnergyError(f"{path} in the accounting directory is not a plain file.")
            if flags & os.O_CREAT:
                self._access.apply(descriptor, path)
            yield descriptor
        finally:
            os.close(descriptor)

    @contextmanager
    def _folder(self, path: Path) -> Iterator[int]:
        with ExitStack() as stack:
            folder = self._root
            for depth, name in enumerate(path.parts, 1):
                is_new = False
                with suppress(FileExistsError):
                    os.mkdir(name, 0o700, dir_fd=folder)
                    is_new = True
                folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
                stack.callback(os.close, folder)
                self._access.apply(folder, Path(*path.parts[:depth]), is_new=is_new)
            yield folder


def _is_same_attempt(old: Record, new: Record) -> bool:
    """Return whether the epilog that made `new` belongs to the attempt of `old`.

    After a requeue, Slurm gives the old epilog the new attempt's number.
    """
    if new.attempt != old.attempt + 1:
        return new.attempt == old.attempt
    # It is a requeue's if no other attempt has had time to run, or if the old one had no epilog.
    was_cut_short = not _CUT_SHORT_CODES.isdisjoint(with_notices(old).warning_codes)
    return new.end - old.end < _REQUEUE_DELAY_S or was_cut_short


def _line(value: object) -> bytes:
    return msgspec.json.encode(value) + b"\n"


def _write(descriptor: int, content: bytes) -> None:
    while content:
        content = content[os.write(descriptor, content) :]


def _records_of(job_id: int, content: bytes) -> Iterator[Record]:
    mark = b'"job_id":%d,' % job_id
    for line in content.splitlines():
        if mark in line:
            with suppress(msgspec.DecodeError):
                yield msgspec.json.decode(line, type=Record)
