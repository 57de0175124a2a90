"""The project's exceptions. Each message names the cause and, where one exists, the remediation."""


class ScenetagError(Exception):
    """The base exception. The CLI prints the message as one line."""


class ServiceUnavailableError(ScenetagError):
    """The store, database, broker or model hub is unavailable. Never counts as an attempt at a photo."""


class SourceNotFoundError(ServiceUnavailableError):
    """The source's directory or bucket does not exist."""


class PhotoUnavailableError(ServiceUnavailableError):
    """One photo cannot be read now, while others may be. It stays pending, behind them."""


class AccessDeniedError(PhotoUnavailableError):
    """The store denied a read, and no successful read has shown that the credentials are valid."""


class FileReadError(PhotoUnavailableError):
    """An I/O error, which is either an outage of the file system or damage to this file."""


class InvalidArgumentError(ScenetagError):
    """An argument is invalid, whatever the library holds. The CLI reports it as a usage error."""


class InvalidQueryError(InvalidArgumentError):
    """A search's text or filters are invalid."""


class PhotoNotFoundError(ScenetagError):
    """The library has no such photo, or has no results for it."""


class PhotoError(ScenetagError):
    """An error that affects one photo. The rest of its batch continues."""

    # The hash of the file's bytes, if they were read.
    sha256: str | None = None


class UnreadablePhotoError(PhotoError):
    """This photo cannot be read or decoded, and a retry would fail too."""


class MissingPhotoError(UnreadablePhotoError):
    """The file or object was listed, but no longer exists."""


class RefusedPhotoError(UnreadablePhotoError):
    """The store refused to serve this object, for a reason that does not apply to every object."""


class ArchivedPhotoError(PhotoError):
    """The object is in cold storage and must be restored before it can be read."""


class NotAPhotoError(PhotoError):
    """The file has neither the suffix nor the signature of a photo format."""


def get_first_line(error: BaseException) -> str:
    """Returns the first line of the message of `error`, for embedding in another message."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
