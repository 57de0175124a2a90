"""The parts of benchmarks/search.py that time tag queries, tag counts and the derivation of keywords."""

import functools
import os
import time
from pathlib import Path

import numpy as np
from search_library import is_filled, populate_library, repeat_embeddings, run_outside_transaction
from sqlalchemy import text

from scenetag.cli.output import print_message, print_table
from scenetag.pipeline.db.connections import open_database
from scenetag.pipeline.ledger.derived_tags import refresh_derived_tags
from scenetag.pipeline.ledger.vocabularies import publish_vocabularies
from scenetag.pipeline.search.facets import count_facets
from scenetag.pipeline.search.query import Query, parse_filters
from scenetag.pipeline.search.ranking import find_photos
from scenetag.pipeline.search.tag_counts import list_tag_counts, list_tag_kinds, refresh_tag_counts
from scenetag.pipeline.settings import Settings
from scenetag.workers.models.registry import ModelRegistry

RESULT_LIMIT = 20
TAG_QUERIES = {
    "a common tag": {"tags": ["person"]},
    "a tag of 1%": {"tags": ["hundredth"]},
    "a rare tag": {"tags": ["ten-thousandth"]},
    "a synonym": {"tags": ["doggy"]},
    "a group and keyword": {"tags": ["animal"]},
    "two tags": {"tags": ["dog", "beach"]},
    "a common and a rare tag": {"tags": ["person", "ten-thousandth"]},
    "a tag without another": {"tags": ["beach"], "not_tags": ["person"]},
    "a tag in one month": {"tags": ["dog"], "since": "2023-06", "until": "2023-06"},
    "a tag under a prefix": {"tags": ["dog"], "source": "s3://made-up/0001"},
    "a tag near a position": {"tags": ["dog"], "near": "48.85,2.35", "within_km": 50},
}
FACET_QUERIES = {
    "the whole library": {},
    "the only source": {"source": "s3://made-up/"},
    "one year": {"since": "2023", "until": "2023"},
    "without a tag": {"not_tags": ["person"]},
    **TAG_QUERIES,
}
TOP_PHOTOS_SQL = f"SELECT uri, score FROM distinct_tags WHERE tag = 'person' ORDER BY score DESC LIMIT {RESULT_LIMIT}"
# Run one at a time, since VACUUM must be.
REMOVE_KEYWORDS = (
    "DELETE FROM ledger.tags WHERE kind = 'keyword'",
    "UPDATE ledger.contents SET derivations = '{}' WHERE derivations <> '{}'",
    "VACUUM (FULL, ANALYZE) ledger.tags, ledger.contents",
)


def time_call(function, *arguments, **options):
    started_at = time.perf_counter()
    result = function(*arguments, **options)
    return 1000 * (time.perf_counter() - started_at), result


def build_report_row(name, milliseconds, **extra_columns):
    return {"query": name, "median_ms": float(np.median(milliseconds)), "max_ms": max(milliseconds), **extra_columns}


def time_repeatedly(name, function, describe_result, run_count):
    """Returns a report row. One more run comes first, to warm the caches."""
    milliseconds, results = zip(*[time_call(function) for _ in range(run_count + 1)][1:], strict=True)
    return build_report_row(name, milliseconds, result=describe_result(results[0]))


def describe_facets(facets):
    return f"{'about ' * facets.estimated}{facets.photos:,} photos, {len(facets.tags):,} tags"


def call_with_connection(database, function):
    with database.open_transaction() as connection:
        return function(connection)


def report_tag_queries(home, photo_count):
    settings = Settings(home=home, database_url=None)
    with open_database(settings) as database:
        if not is_filled(database):
            print_message("Filling the library of tags, once.")
            populate_library(database, photo_count, keywords=True)
            print(f"Counting every block: {time_call(refresh_tag_counts, database)[0] / 1000:.1f} s")
        refresh_tag_counts(database)
        publish_vocabularies(database, ModelRegistry(settings).catalog)

        print(f"Top {RESULT_LIMIT} by tag among {photo_count:,} photos")
        rows = []
        for name, filters in TAG_QUERIES.items():
            search = functools.partial(find_photos, database, Query(parse_filters(**filters)), limit=RESULT_LIMIT)
            rows.append(time_repeatedly(name, search, lambda page: len(page.photos), 10))
        select = functools.partial(call_with_connection, database, lambda c: c.execute(text(TOP_PHOTOS_SQL)).all())
        print_table([*rows, time_repeatedly("SQL on distinct_tags", select, len, 10)], decimals=1)

        print(f"\nFacets and counts among {photo_count:,} photos")
        rows = []
        for name, filters in FACET_QUERIES.items():
            count = functools.partial(count_facets, database, Query(parse_filters(**filters)))
            rows.append(time_repeatedly(name, count, describe_facets, 3))
        rows.append(time_repeatedly("scenetag tags", lambda: list_tag_counts(database), len, 3))
        rows.append(time_repeatedly("CSV columns", lambda: call_with_connection(database, list_tag_kinds), len, 3))
        print_table(rows, decimals=1)


def get_resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def report_keyword_derivation(home, photo_count, real_embeddings):
    """Does what the first `backfill` after an upgrade does, on photos that have only a `search` embedding."""
    settings = Settings(home=home, database_url=None)
    catalog = ModelRegistry(settings).catalog
    with open_database(settings) as database:

        def select_value(query):
            return call_with_connection(database, lambda connection: connection.scalar(text(query)))

        if not is_filled(database):
            print_message("Filling the library of stored embeddings, once.")
            generate_embeddings = functools.partial(repeat_embeddings, real_embeddings)
            populate_library(database, photo_count, keywords=False, generate_embeddings=generate_embeddings)
        for statement in REMOVE_KEYWORDS:
            run_outside_transaction(database, statement)
        publish_vocabularies(database, catalog)
        size_query = "SELECT pg_database_size(current_database())"
        initial_size, megabytes = select_value(size_query), []
        derive_ms, _ = time_call(
            refresh_derived_tags, database, catalog, lambda _: megabytes.append(get_resident_megabytes())
        )
        count_ms, _ = time_call(refresh_tag_counts, database)
        added_size = select_value(size_query) - initial_size
        keyword_count = select_value("SELECT count(*) FROM ledger.tags WHERE kind = 'keyword'")
    print(f"\nKeywords for {photo_count:,} photos: {derive_ms / 1000:.1f} s, and {count_ms / 1000:.1f} s to count")
    print(f"A photo: {keyword_count / photo_count:.1f} keywords, {added_size / photo_count:,.0f} bytes added")
    print(f"Resident memory: {megabytes[len(megabytes) // 10]:.0f} MB after a tenth, {max(megabytes):.0f} MB at most")
