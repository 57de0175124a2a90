"""The advisory locks that scenetag takes in Postgres."""

import enum

from sqlalchemy import Connection, text

_NAMESPACE = 0x5CE7A600


class Lock(enum.IntEnum):
    # Held shared while claiming or storing, so that no migration changes the schema meanwhile.
    MIGRATION = _NAMESPACE
    # Guards the current versions, the mapping and each source's models. Held shared while storing results.
    PLAN = _NAMESPACE + 1
    SCAN = _NAMESPACE + 2
    # Held while storing tag counts. Workers that store results never take it.
    TAG_COUNTS = _NAMESPACE + 3


def acquire_locks(connection: Connection, *locks: Lock, shared: bool = False) -> None:
    """Blocks until `locks` are acquired. They are released when the transaction ends."""
    function = "pg_advisory_xact_lock_shared" if shared else "pg_advisory_xact_lock"
    connection.execute(text("SELECT " + ", ".join(f"{function}({lock:d}, 0)" for lock in locks)))
