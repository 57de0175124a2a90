"""Publishes the derivations' vocabularies, with the tag mapping applied, for the views and the exports."""

import json

from sqlalchemy import Connection, text

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.ledger.tag_configuration import load_tag_configuration
from scenetag.pipeline.ledger.versions import require_current_versions
from scenetag.pipeline.tags.catalog import ModelCatalog
from scenetag.pipeline.tags.tag_mapping import map_vocabulary

# Returns a row if the fingerprint changed. The row lock makes concurrent producers publish one at a time.
_UPDATE_FINGERPRINT = text("""
    INSERT INTO ledger.vocabularies AS v VALUES (:kind, :fingerprint)
    ON CONFLICT (kind) DO UPDATE SET fingerprint = excluded.fingerprint WHERE v.fingerprint <> excluded.fingerprint
    RETURNING kind""")

_REPLACE_TAGS = text("""
    DELETE FROM ledger.vocabulary_tags WHERE kind = :kind;
    INSERT INTO ledger.vocabulary_tags
    SELECT :kind, * FROM json_to_recordset(:rows) AS entries (tag text, parents text[], synonyms text[])""")


def publish_vocabularies(database: Database, catalog: ModelCatalog) -> None:
    """Loads and writes a vocabulary only if its derivation's version or the tag mapping has changed."""
    with database.open_transaction() as connection:
        require_current_versions(connection, catalog.versions)
        configuration = load_tag_configuration(connection)
        for derivation in sorted(catalog.derivations, key=lambda derivation: derivation.kind):
            values = {"kind": derivation.kind, "fingerprint": derivation.compute_fingerprint(configuration)}
            if derivation.load_vocabulary and connection.scalar(_UPDATE_FINGERPRINT, values):
                entries = map_vocabulary(derivation.load_vocabulary(), configuration.tag_mapping)
                connection.execute(_REPLACE_TAGS, values | {"rows": json.dumps([entry._asdict() for entry in entries])})


def load_primary_parents(connection: Connection) -> dict[tuple[str, str], str]:
    """Returns the primary parent by (kind, tag), for the tags that have one."""
    rows = connection.execute(text("SELECT kind, tag, parents[1] FROM ledger.vocabulary_tags WHERE parents <> '{}'"))
    return {(kind, tag): parent for kind, tag, parent in rows}
