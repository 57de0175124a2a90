"""The registered sources. A photo belongs to every source whose URI is a prefix of the photo's."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, text

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.db.locks import Lock, acquire_locks
from scenetag.pipeline.sources import get_bucket_uri, open_registered_source, open_source, require_recorded_endpoint
from scenetag.pipeline.sources.base import Source


def build_source_condition(source_uri: str) -> str:
    """Returns SQL: the file `f` is in this source. A source's URI ends in `/`, and `0` is the next character."""
    return f"f.uri >= {source_uri} AND f.uri < left({source_uri}, -1) || '0'"


# SQL: the models that the sources of file `f` require.
REQUIRED_MODELS = "ARRAY(SELECT DISTINCT unnest(s.models) FROM ledger.sources s WHERE starts_with(f.uri, s.uri))"


@dataclass(frozen=True)
class RegisteredSource:
    id: int
    uri: str
    endpoint: str | None
    models: list[str]
    queued: bool
    scan_wanted: bool

    def open(self) -> Source:
        return open_registered_source(self.uri, self.endpoint)


_COLUMNS = "id, uri, endpoint, models, queued, scan_wanted"


def list_sources(connection: Connection) -> list[RegisteredSource]:
    return [
        RegisteredSource(*row)
        for row in connection.execute(text(f"SELECT {_COLUMNS} FROM ledger.sources ORDER BY uri"))
    ]


def get_outermost_uris(source_uris: Sequence[str]) -> list[str]:
    """Returns the URIs that are nested in no other. Together they contain each photo once."""
    return [uri for uri in source_uris if not any(uri != other and uri.startswith(other) for other in source_uris)]


def connect_source(database: Database, uri: str, endpoint: str | None) -> Source:
    """Opens and checks a source. A registered bucket keeps its endpoint unless `endpoint` names another."""
    source = open_source(uri, endpoint)
    with database.open_transaction() as connection:
        registered_source = next(
            (item for item in list_sources(connection) if get_bucket_uri(item.uri) == get_bucket_uri(uri)), None
        )
    if registered_source and not endpoint and source.endpoint != registered_source.endpoint:
        if source.endpoint:
            require_recorded_endpoint(source, registered_source.endpoint)
        source = open_source(uri, registered_source.endpoint)
    source.check()
    return source


def register_source(
    database: Database,
    source: Source,
    models: Sequence[str] | None,
    *,
    default_models: Sequence[str],
    queued: bool,
    whole_scan: bool = True,
) -> RegisteredSource:
    """Inserts or updates the source. If `models` is None, only a new source gets `default_models`.

    Workers resume a `whole_scan` whose producer died. They cannot resume a limited scan, whose limit is not stored.
    """
    values = {"uri": source.uri, "endpoint": source.endpoint, "models": models and list(models), "queued": queued}
    with database.open_transaction() as connection:
        acquire_locks(connection, Lock.PLAN)
        connection.execute(
            text("UPDATE ledger.sources SET endpoint = :endpoint WHERE starts_with(uri, :bucket)"),
            {**values, "bucket": get_bucket_uri(source.uri)},
        )
        row = connection.execute(
            text(f"""
                INSERT INTO ledger.sources AS s (uri, endpoint, models, queued)
                VALUES (:uri, :endpoint, coalesce(CAST(:models AS text[]), :all), :queued)
                ON CONFLICT (uri) DO UPDATE
                SET models = coalesce(CAST(:models AS text[]), s.models),
                    queued = s.queued OR :queued, scan_wanted = s.scan_wanted OR :whole_scan
                RETURNING {_COLUMNS}"""),
            {**values, "all": list(default_models), "whole_scan": whole_scan},
        ).one()
    return RegisteredSource(*row)


def request_scan(connection: Connection, source_id: int) -> None:
    """Makes a worker scan the source, as it does after a producer has died."""
    connection.execute(text("UPDATE ledger.sources SET scan_wanted = true WHERE id = :id"), {"id": source_id})
