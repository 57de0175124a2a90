"""Search maintenance after a library grows or its embedding version changes. Cheap when nothing is due."""

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.ledger.versions import get_current_versions
from scenetag.pipeline.search.custom_tags import list_definitions_without_rule, store_rule_version
from scenetag.pipeline.search.index import can_modify_ledger, ensure_vector_index
from scenetag.pipeline.settings import Settings
from scenetag.workers.models.backbones import SIGLIP
from scenetag.workers.search.custom_tags import fit_rule
from scenetag.workers.search.query_embeddings import TextEmbedder


def run_search_maintenance(database: Database, settings: Settings) -> None:
    """Refits custom tags to new embeddings and builds the vector index. Does nothing for a read-only role."""
    with database.open_transaction() as connection:
        if not can_modify_ledger(connection):
            return
        is_current = get_current_versions(connection).get("search") == SIGLIP.version
        definitions = list_definitions_without_rule(connection, SIGLIP.version) if is_current else []
    text_embedder = TextEmbedder(settings)
    for definition in definitions:
        if rule := fit_rule(database, text_embedder, definition):
            store_rule_version(database, definition, rule)
    ensure_vector_index(database)
