"""Writing a file so that a crash or a full disk leaves the earlier one whole."""

import errno
import glob
import os
import stat
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_NAME_KEPT = 48  # characters; a scratch file's name must fit wherever its target's does


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once all of it is on the disk.

    As with a plain write, a link is followed, and an earlier file's permissions stay.
    """
    target = Path(os.path.realpath(path))
    scratch = target.with_name(f".{target.name[:_NAME_KEPT]}.{uuid.uuid4().hex}.scratch")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        earlier = _replaceable(target)
        with scratch.open("wb") as file:
            if earlier is not None:  # before the content, which may be private
                _inherit(scratch, earlier)
            yield file
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        with suppress(OSError):
            scratch.unlink()


def leftovers(path: Path) -> list[Path]:
    """What processes left behind that were killed while they wrote `path`."""
    name = glob.escape(path.name[:_NAME_KEPT])
    return list(path.parent.glob(f".{name}.{'[0-9a-f]' * 32}.scratch"))


def _replaceable(target: Path) -> os.stat_result | None:
    try:
        status = target.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Only a regular file can be replaced. Use another path")
    if not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, "The file is read-only. Use another path")
    return status


def _inherit(scratch: Path, earlier: os.stat_result) -> None:
    # Few users may give a file away, and some file systems have no owners or modes.
    if sys.platform != "win32":
        for owners in ((-1, earlier.st_gid), (earlier.st_uid, -1)):
            with suppress(OSError):
                os.chown(scratch, *owners)
    with suppress(PermissionError):
        scratch.chmod(stat.S_IMODE(earlier.st_mode))
