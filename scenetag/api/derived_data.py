"""Updating all that is derived from stored outputs, after a version or a mapping has changed."""

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.ledger.derived_tags import refresh_derived_tags
from scenetag.pipeline.ledger.vocabularies import publish_vocabularies
from scenetag.pipeline.progress import ProgressTask
from scenetag.pipeline.search.tag_counts import refresh_tag_counts
from scenetag.pipeline.tags.catalog import ModelCatalog


def refresh_derived_data(database: Database, catalog: ModelCatalog) -> int:
    """Updates the vocabulary, the tags and their counts. Returns the number of contents that were derived again."""
    with ProgressTask("Checking derived tags") as task:
        publish_vocabularies(database, catalog)
        refreshed_count = refresh_derived_tags(database, catalog, task.set_completed)
        refresh_tag_counts(database)
    return refreshed_count
