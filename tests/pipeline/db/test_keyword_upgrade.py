"""The first backfill of a 0.2.0 database adds keywords and verifies object tags, with no photo to read."""

from dataclasses import replace

import pytest

from scenetag import Library, Tagger
from scenetag.pipeline.search.vectors import format_vector
from scenetag.pipeline.settings import Settings
from scenetag.workers.models.backbones import SIGLIP
from scenetag.workers.models.registry import ModelRegistry
from tests.support.released_rows import populate_database
from tests.support.samples import read_sample
from tests.support.tagged_library import execute_sql
from tests.support.tiny_model import TINY_COMPONENTS

# The shipped derivations. No backbone is loaded for the files that cannot be read.
COMPONENTS = replace(TINY_COMPONENTS, create_registry=ModelRegistry)


@pytest.fixture(scope="module")
def embedding():
    with Tagger(models=["search"]) as tagger:
        (result,) = tagger.tag_photos([read_sample("cat.png")], embeddings=True)
    return format_vector(result.embeddings["search"])


@pytest.mark.parametrize("is_reachable", [False, True], ids=["unreachable", "empty"])
def test_backfill_adds_keywords_and_verifies_objects(database_url, tmp_path, embedding, is_reachable):
    """The shipped heads, on the stored embedding of a cat, with a wrong detection from an earlier detector."""
    source = tmp_path / "source"
    if is_reachable:
        source.mkdir()
    populate_database(
        Settings(database_url=database_url),
        "0002",
        "DELETE FROM ledger.taught_tags",
        f"UPDATE ledger.sources SET uri = '{source}/', endpoint = NULL",
        f"UPDATE ledger.files SET uri = replace(uri, 's3://b', '{source}')",
        f"UPDATE ledger.versions SET version = '{SIGLIP.version}' WHERE model = 'search' AND is_current",
        f"UPDATE ledger.embeddings SET version = '{SIGLIP.version}', embedding = '{embedding}' WHERE model = 'search'",
        f"""UPDATE ledger.contents SET versions = versions || '{{"search": "{SIGLIP.version}"}}'""",
        "INSERT INTO ledger.detections SELECT id, 2, 'cat', 7, 0.8, 0.4, 0, 1, 1 FROM ledger.contents",
        "UPDATE ledger.detections SET x0 = 0, y0 = 0, x1 = 0.6, y1 = 1 WHERE label = 'dog'",
        "UPDATE ledger.detections SET label = 'orange', score = 0.8 WHERE label = 'dog'",
        "UPDATE ledger.tags SET tag = 'orange'",
    )
    with Library(database_url=database_url, components=COMPONENTS) as library:
        library.migrate_database()
        assert [dict(row) for row in library.count_tags()] == [{"tag": "orange", "kind": "object", "photos": 3}]
        database = library.get_database()
        errors = library.run_backfill().errors
        assert errors or is_reachable
        assert execute_sql(database, "SELECT tag FROM tags WHERE kind = 'object'") == [{"tag": "cat"}] * 3
        counts = {row.tag: row.photos for row in library.count_tags()}
        assert [counts.get(tag) for tag in ("cat", "mammal", "animal", "orange")] == [3, 3, 3, None]
        assert {"tag": "dog", "parent": "mammal"} in execute_sql(database, "SELECT * FROM vocabulary")
