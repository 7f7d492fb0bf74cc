"""Opening a folder that root will write in, without following a link that a user made."""

import errno
import os
import stat
from contextlib import ExitStack
from pathlib import Path

from gpuenergy_magic.errors import GpuEnergyError

_MOST_LINKS = 40
"""As Linux allows in one path."""


def open_folder(path: Path) -> int:
    """Return a descriptor, for use as `dir_fd`. Each link on the way must be root's or ours."""
    names, links, folder = list(path.absolute().parts), 0, None
    # It goes from descriptor to descriptor, so nothing can be swapped once it has been looked at.
    with ExitStack() as stack:
        while True:
            name, flags = names.pop(0), os.O_PATH | os.O_NOFOLLOW
            try:
                folder = os.open(name, flags | os.O_DIRECTORY, dir_fd=folder)  # this automounts
                stack.callback(os.close, folder)
            except NotADirectoryError:
                stack.callback(os.close, link := os.open(name, flags, dir_fd=folder))
                if not stat.S_ISLNK((status := os.fstat(link)).st_mode):
                    raise
                if status.st_uid not in (0, os.geteuid()):
                    owner = f"belongs to user {status.st_uid}, so it is not followed"
                    raise GpuEnergyError(f"The link {name} in {path} {owner}.") from None
                if (links := links + 1) > _MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP)) from None
                names[:0] = Path(os.readlink("", dir_fd=link)).parts
            if not names:
                return os.open(".", os.O_PATH | os.O_DIRECTORY, dir_fd=folder)
