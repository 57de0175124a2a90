"""Stored and estimated counts against a plain count of the views."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import text

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.search import facets, sampling
from scenetag.pipeline.search.facets import count_facets
from scenetag.pipeline.search.query import Query, parse_filters
from scenetag.pipeline.search.tag_counts import list_stale_blocks, list_tag_counts, list_tag_kinds, refresh_tag_counts
from scenetag.pipeline.settings import Settings
from tests.support.tagged_library import execute_sql

# On both sides of block boundaries.
CONTENT_IDS = [1, 1023, 1024, 2047, 2048]
_INSERT_CONTENTS = """
    INSERT INTO ledger.contents (id, sha256, width, height, versions) SELECT n, n, 4, 3, '{}' FROM unnest(:ids) n"""
_INSERT_FILES = """
    INSERT INTO ledger.files (uri, marker, size, status, content_id)
    SELECT 's3://b/' || id % 2 || '/' || id, '', 1, 'tagged', id FROM ledger.contents"""
_CHANGES = [
    "INSERT INTO ledger.tags VALUES (:id, 'object', :tag, 1), (:id, 'keyword', :tag, 1)",
    "INSERT INTO ledger.tags VALUES (:id, 'custom', upper(:tag), 1)",
    "INSERT INTO ledger.tag_groups VALUES (:id, 'object', :tag, 1) ON CONFLICT DO NOTHING",
    "UPDATE ledger.tags SET tag = tag || 's' WHERE content_id = :id AND kind = 'object' AND tag = :tag",
    "DELETE FROM ledger.tags WHERE content_id = :id AND tag = :tag",
    "DELETE FROM ledger.tag_groups WHERE content_id = :id",
    "INSERT INTO ledger.files (uri, marker, size, content_id) VALUES (gen_random_uuid(), '', 1, :id)",
    "UPDATE ledger.files SET status = CASE status WHEN 'deleted' THEN 'tagged' ELSE 'deleted' END "
    "WHERE content_id = :id",
    "UPDATE ledger.files SET content_id = :id WHERE id = (SELECT max(id) FROM ledger.files)",
    "DELETE FROM ledger.files WHERE id = (SELECT min(id) FROM ledger.files WHERE content_id = :id)",
]


def count_view_tags(database, relation):
    query = f"SELECT lower(tag) AS tag, count(DISTINCT photo_id) AS photos FROM {relation} r GROUP BY 1"
    return index_counts(execute_sql(database, query))


def index_counts(rows):
    counts = {row["tag"].lower(): row["photos"] for row in rows}
    assert len(counts) == len(rows)
    return counts


@pytest.fixture
def tagged_database(database):
    execute_sql(database, f"{_INSERT_CONTENTS}; {_INSERT_FILES}", ids=CONTENT_IDS)
    execute_sql(database, "INSERT INTO ledger.tags SELECT id, 'object', 'dog', 1 FROM ledger.contents")
    refresh_tag_counts(database)
    return database


def test_stored_counts_equal_the_views_after_any_change(tagged_database):
    database = tagged_database
    change = st.tuples(st.sampled_from(_CHANGES), st.sampled_from(CONTENT_IDS), st.sampled_from(["dog", "cat"]))

    @settings(max_examples=40)
    @given(st.lists(change, min_size=1, max_size=3))
    def check_changes(changes):
        for statement, content_id, tag in changes:
            execute_sql(database, statement, id=content_id, tag=tag)
        counted = count_facets(database, Query())
        assert index_counts(counted.tags) == count_view_tags(database, "(TABLE tags UNION ALL TABLE tag_groups)")
        assert counted.photos == len(execute_sql(database, "SELECT id FROM photos WHERE status <> 'deleted'"))
        with database.open_transaction() as connection:
            assert set(list_tag_kinds(connection)) >= set(connection.scalars(text("SELECT kind FROM tags")))
        assert index_counts(list_tag_counts(database)) == count_view_tags(database, "tags")
        with database.open_transaction() as connection:
            assert list_stale_blocks(connection) == []

    check_changes()


def test_writers_and_a_refresh_do_not_block_each_other_and_lose_no_change(tagged_database):
    database = tagged_database
    execute_sql(database, "INSERT INTO ledger.tags VALUES (1, 'keyword', 'kite', 1)")
    with database.open_transaction() as tag_writer, database.open_transaction() as file_writer:
        tag_writer.execute(text("INSERT INTO ledger.tags VALUES (1, 'keyword', 'cat', 1)"))
        file_writer.execute(text(f"SET LOCAL lock_timeout = '5s'; {_CHANGES[6]}"), {"id": 1})
        assert index_counts(list_tag_counts(database)) == {"dog": 5, "kite": 1}
    assert index_counts(list_tag_counts(database)) == {"dog": 6, "kite": 2, "cat": 2}


def test_read_only_connection_gets_exact_counts(tagged_database):
    execute_sql(tagged_database, "DELETE FROM ledger.tags WHERE content_id = 1")
    url = tagged_database.url.update_query_dict({"options": "-c default_transaction_read_only=on"})
    reader = Database(url, Settings())
    assert index_counts(list_tag_counts(reader)) == {"dog": 4}
    reader.engine.dispose()


@pytest.mark.parametrize("max_listed_matches", [1_000, 10_000], ids=["probed", "listed"])
def test_large_match_set_is_estimated_and_labelled(database, monkeypatch, max_listed_matches):
    execute_sql(database, f"{_INSERT_CONTENTS}; {_INSERT_FILES}", ids=[*range(1, 4_001)])
    execute_sql(
        database,
        """INSERT INTO ledger.tags SELECT id, 'keyword', tag, 1 FROM ledger.contents,
            LATERAL (VALUES ('all', true), ('early', id <= 1000), ('odd', id % 2 = 1)) t (tag, is_given)
        WHERE is_given""",
    )
    for name, value in (("MAX_EXACT_MATCHES", 1_000), ("SAMPLE_SIZE", 800), ("MAX_LISTED_MATCHES", max_listed_matches)):
        monkeypatch.setattr(sampling, name, value)
    monkeypatch.setattr(facets, "MAX_STALE_BLOCKS", 0)

    for filters in (parse_filters(tags=["odd"]), parse_filters(source="s3://b/1")):
        counted = count_facets(database, Query(filters))
        assert counted.estimated
        assert counted.photos == pytest.approx(2_000, rel=0.1)
        assert index_counts(counted.tags) == {
            "all": counted.photos,
            "odd": counted.photos,
            "early": pytest.approx(500, rel=0.2),
        }
    few = count_facets(database, Query(parse_filters(tags=["odd", "early"])))
    assert (few.photos, few.estimated) == (500, False)

    assert count_facets(database, Query()).estimated
    refresh_tag_counts(database)
    whole = count_facets(database, Query(parse_filters(source="s3://b/")))
    assert (index_counts(whole.tags), whole.estimated) == ({"all": 4_000, "odd": 2_000, "early": 1_000}, False)
