"""The values of `ledger.files.status`. `file_states` defines the transitions."""

import enum


class FileStatus(enum.StrEnum):
    TAGGED = "tagged"
    PENDING = "pending"
    FAILED = "failed"
    ARCHIVED = "archived"
    DELETED = "deleted"
    NOT_A_PHOTO = "not a photo"


# The statuses that appear in the view `photos`.
PHOTO_STATUSES = tuple(status.value for status in FileStatus if status != FileStatus.NOT_A_PHOTO)
