"""The errno by which each failure reaches a program, and its words in the log."""

import errno
import os

from syncd.errors import (
    LimitExceeded,
    NotAuthorized,
    NotSupported,
    PasswordRequired,
    ProtocolError,
    Reserved,
    SyncdError,
)
from syncd.handheld.local import LocalError
from syncd.handheld.names import BadName
from syncd.handheld.reading import FileChanged
from syncd.wince.win32 import EXISTS, FULL, MISSING, CallFailed, Error

_BY_WIN32_CODE: dict[int, int] = {
    **dict.fromkeys(MISSING, errno.ENOENT),
    **dict.fromkeys(EXISTS, errno.EEXIST),
    **dict.fromkeys(FULL, errno.ENOSPC),
    Error.TOO_MANY_OPEN_FILES: errno.ENFILE,
    Error.ACCESS_DENIED: errno.EACCES,
    Error.NOT_ENOUGH_MEMORY: errno.ENOMEM,
    Error.OUT_OF_MEMORY: errno.ENOMEM,
    Error.NOT_SAME_DEVICE: errno.EXDEV,
    Error.WRITE_PROTECT: errno.EROFS,
    Error.NOT_READY: errno.ENOMEDIUM,
    Error.SHARING_VIOLATION: errno.EBUSY,
    Error.BAD_NETWORK_PATH: errno.EHOSTUNREACH,
    Error.INVALID_NAME: errno.EINVAL,
    Error.DIR_NOT_EMPTY: errno.ENOTEMPTY,
    Error.FILENAME_TOO_LONG: errno.ENAMETOOLONG,
}
_BY_CLASS: dict[type[Exception], int] = {
    BadName: errno.EINVAL,
    FileChanged: errno.ESTALE,
    LimitExceeded: errno.EFBIG,
    NotAuthorized: errno.EACCES,
    NotSupported: errno.ENOTSUP,
    PasswordRequired: errno.EACCES,
    Reserved: errno.EBUSY,
}


def os_error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def for_log(error: object, addition: str = "") -> str:
    """Of all advice, only that for a protocol error suits a mount as well as a command."""
    if isinstance(error, SyncdError) and error.advice == ProtocolError.default_advice != "":
        return f"{error}{addition}. {error.advice}"
    return f"{error}{addition}"


def errno_of(error: BaseException) -> int:
    if isinstance(error, LocalError) and error.__cause__:
        return errno_of(error.__cause__)
    if isinstance(error, OSError):
        return error.errno or errno.EIO
    if isinstance(error, CallFailed):
        return _BY_WIN32_CODE.get(error.code, errno.EIO)
    return next((_BY_CLASS[kind] for kind in _BY_CLASS if isinstance(error, kind)), errno.EIO)
