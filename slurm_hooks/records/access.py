"""Who may read each part of the accounting directory."""

import errno
import grp
import os
import stat
import struct
from pathlib import Path

from ..config import Config
from .job_record import USERS

_ACL = "system.posix_acl_access"
# The tags of an ACL's entries, and its version, from linux/posix_acl.h and posix_acl_xattr.h.
_OWNER, _USER, _GROUP, _MASK, _OTHERS, _ACL_VERSION = 0x01, 0x02, 0x04, 0x10, 0x20, 2
_NO_ID = 0xFFFFFFFF
_GATES = ("jobs", "running")
"""Every record but the users' own copies lies behind one of these."""


class Access:
    """Gives files and folders the permissions that the site chose."""

    def __init__(self, config: Config) -> None:
        self._own_jobs, self._readers = config.own_jobs, config.readers
        self._mode = {"everyone": 0o644, "owner": 0o600}.get(config.readers, 0o640)
        self.gid = grp.getgrnam(config.readers).gr_gid if self._mode == 0o640 else -1

    def apply(self, descriptor: int, path: Path, *, is_new: bool = False) -> None:
        """`path` is the open file's or folder's, within the accounting directory."""
        status = os.fstat(descriptor)
        if path.parent == Path(USERS):
            admit_user(descriptor, int(path.name))
            return
        # A node with an old configuration must not reopen what the site has closed.
        if str(path) in _GATES and not is_new and not self.admits_readers(status):
            return
        public = self._own_jobs and path.parts[0] not in _GATES
        mode = 0o644 if public else self._mode
        if path == Path(USERS):
            mode = 0o711 if public else 0o700  # nobody needs a list of the users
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

    def opening_command(self) -> str:
        """What opens all the records so far to the readers."""
        names = " ".join(_GATES)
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
