"""The query code against plain Python, on synthetic rows and vectors."""

import math
from collections import Counter
from datetime import date

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scenetag.pipeline.errors import InvalidQueryError
from scenetag.pipeline.search import index, ranking
from scenetag.pipeline.search.duplicates import find_near_duplicates
from scenetag.pipeline.search.facets import count_facets
from scenetag.pipeline.search.query import Query, QueryEmbedding, parse_filters
from scenetag.pipeline.search.ranking import find_photos
from scenetag.pipeline.search.vectors import DIMENSIONS, format_vector
from tests.support.tagged_library import execute_sql

TAGS = ["dog", "Dog", "beach", "it's 100% :x", "animal"]

_PHOTOS = """
    SELECT setseed(0);
    INSERT INTO ledger.versions VALUES ('search', 'one', true);
    INSERT INTO ledger.contents (id, sha256, width, height, versions, taken_local, latitude, longitude)
    SELECT n, n, 4, 3, '{}', CASE WHEN n % 5 > 0 THEN timestamp '2022-01-01' + random() * interval '3 years' END,
        180 * random() - 90, 360 * random() - 180
    FROM generate_series(1, :count) n;
    INSERT INTO ledger.files (id, uri, marker, size, status, content_id)
    SELECT n, 's3://b/' || (ARRAY['a/', 'a-old/', 'a/b/'])[1 + n % 3] || n, '', 1,
        CASE WHEN n % 11 = 0 THEN 'deleted' ELSE 'tagged' END, 1 + (n - 1) % :count
    FROM generate_series(1, :count + 10) n;
    INSERT INTO ledger.tags SELECT n, kind, tag, round(random()::numeric, 1)
    FROM generate_series(1, :count) n, unnest(ARRAY['scene', 'custom']) kind, unnest(:tags) tag WHERE random() < 0.15;
    INSERT INTO ledger.tag_groups SELECT n, 'scene', 'animal', 0.5 FROM generate_series(1, :count, 4) n"""


def compute_distance_km(first, second):
    def convert_to_cartesian(latitude, longitude):
        latitude, longitude = math.radians(latitude), math.radians(longitude)
        return math.cos(latitude) * math.cos(longitude), math.cos(latitude) * math.sin(longitude), math.sin(latitude)

    return 2 * 6371 * math.asin(min(1, math.dist(convert_to_cartesian(*first), convert_to_cartesian(*second)) / 2))


def test_filters_facets_and_pages_agree_with_plain_python(database):
    execute_sql(database, _PHOTOS, count=200, tags=TAGS)
    photos = execute_sql(database, "SELECT * FROM photos WHERE status <> 'deleted'")
    tags = execute_sql(database, "SELECT * FROM tags")
    best = {photo["id"]: {} for photo in photos}
    for row in sorted(tags + execute_sql(database, "SELECT * FROM tag_groups"), key=lambda row: row["score"]):
        best[row["photo_id"]][row["tag"].lower()] = row["score"]
    tag_names = st.sampled_from([*TAGS, "BEACH", "unknown"])

    @given(
        required_tags=st.lists(tag_names, max_size=2),
        excluded_tags=st.lists(tag_names, max_size=1),
        min_score=st.sampled_from([None, 0.3, 0.7]),
        period=st.sampled_from([None, None, "2023", "2024-02"]),
        source=st.sampled_from([None, "s3://b/a"]),
        circle=st.none() | st.tuples(st.integers(-90, 90), st.integers(-180, 180), st.integers(2_000, 21_000)),
    )
    def check_query(required_tags, excluded_tags, min_score, period, source, circle):
        position = {"near": "{},{}".format(*circle), "within_km": circle[2]} if circle else {}
        filters = parse_filters(
            tags=required_tags, not_tags=excluded_tags, since=period, until=period, source=source, **position
        )
        query = Query(filters, min_score=min_score if required_tags else None)
        expected = {
            photo["id"]: best[photo["id"]][required_tags[0].lower()] if required_tags else None
            for photo in photos
            if all(best[photo["id"]].get(tag.lower(), -1) >= (min_score or 0) for tag in required_tags)
            and not any(tag.lower() in best[photo["id"]] for tag in excluded_tags)
            and str(photo["taken_local"]).startswith(period or "")
            and photo["uri"].startswith(f"{source}/" if source else "")
            and (not circle or compute_distance_km(circle[:2], (photo["latitude"], photo["longitude"])) <= circle[2])
        }
        results = (
            find_photos(database, query, limit=7).photos + find_photos(database, query, limit=500, offset=7).photos
        )
        assert sorted((row["photo_id"], row["score"]) for row in results) == sorted(expected.items())
        order = [row["score"] if required_tags else str(row["taken_local"] or "") for row in results]
        assert order == sorted(order, reverse=True)
        facets = count_facets(database, query)
        assert facets.photos == len(expected)
        expected_counts = Counter(tag for photo_id in expected for tag in best[photo_id])
        assert sorted((row["tag"].lower(), row["photos"]) for row in facets.tags) == sorted(expected_counts.items())
        kinds = {(row["kind"], row["tag"].lower()) for row in tags if row["photo_id"] in expected}
        assert {(row["kind"], row["tag"].lower()) for row in facets.tags} <= kinds | {("group", "animal")}

    check_query()


def test_a_period_runs_to_its_last_day():
    filters = parse_filters(since="2023", until="2024-2")
    assert (filters.first_day, filters.last_day) == (date(2023, 1, 1), date(2024, 2, 29))


@pytest.mark.parametrize(
    "filters",
    [
        {"since": "2023-13"},
        {"until": "0000"},
        {"since": "2024", "until": "2023"},
        {"near": "91,0"},
        {"near": "nan,0"},
        {"near": "1,2", "within_km": math.nan},
        {"within_km": 5},
        {"tags": ["dog"] * 21},
        {"source": "s3://b/\0"},
    ],
)
def test_impossible_filters_are_refused(filters):
    with pytest.raises(InvalidQueryError):
        parse_filters(**filters)


def create_clustered_vectors(count, clusters, spread, seed=0):
    random = np.random.default_rng(seed)
    vectors = random.normal(size=(clusters, DIMENSIONS))[random.integers(clusters, size=count)]
    vectors += random.uniform(*spread, (count, 1)) * random.normal(size=vectors.shape)
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def test_the_index_is_built_when_due_for_one_version_and_loses_no_results(database, monkeypatch):
    vectors = create_clustered_vectors(1_500, 30, (0.5, 1))
    execute_sql(database, _PHOTOS, count=len(vectors), tags=TAGS)
    execute_sql(
        database,
        """INSERT INTO ledger.embeddings SELECT n, 'search', CASE WHEN n > 1400 THEN 'two' ELSE 'one' END, given::vector
        FROM unnest(:vectors) WITH ORDINALITY AS numbered (given, n)""",
        vectors=[format_vector(vector.round(4).tolist()) for vector in vectors],
    )

    def list_index_sizes():
        listed = "SELECT indexname FROM pg_indexes WHERE starts_with(indexname, :prefix)"
        return [row["indexname"].rpartition("_")[2] for row in execute_sql(database, listed, prefix=index.NAME_PREFIX)]

    def search_photo_ids(limit, exact=False, **filters):
        query = Query(parse_filters(**filters), QueryEmbedding(format_vector(vectors[0]), "one"))
        return [row["photo_id"] for row in find_photos(database, query, limit=limit, exact=exact).photos]

    def count_index_scans():
        counts = "SELECT idx_scan FROM pg_stat_user_indexes WHERE starts_with(indexrelname, :prefix)"
        execute_sql(database, "SELECT pg_stat_force_next_flush()")
        return execute_sql(database, counts, prefix=index.NAME_PREFIX)[0]["idx_scan"]

    index.ensure_vector_index(database)
    assert list_index_sizes() == []
    monkeypatch.setattr(index, "MIN_EMBEDDINGS", 100)
    monkeypatch.setattr(ranking, "MAX_EXACT_PHOTOS", 0)
    index.ensure_vector_index(database)
    assert list_index_sizes() == ["1400"]

    assert search_photo_ids(20) == search_photo_ids(20, exact=True)
    assert count_index_scans() == 1
    similar = execute_sql(database, "SELECT photo_id FROM similar_photos('s3://b/a-old/1', 19)")
    assert {row["photo_id"] for row in similar} == set(search_photo_ids(20)) - {1}
    assert count_index_scans() == 3
    # A restore builds it too, and with Postgres's default memory.
    execute_sql(database, "REINDEX TABLE ledger.embeddings")
    assert search_photo_ids(5, tags=["beach"]) == search_photo_ids(5, exact=True, tags=["beach"])
    # The index has too few photos this near the query, so the search goes on without it.
    assert len(search_photo_ids(1_000)) == 1_000
    assert search_photo_ids(20, since="2023-06", until="2023-06") == search_photo_ids(
        20, exact=True, since="2023-06", until="2023-06"
    )
    assert not set(search_photo_ids(2_000)) & set(range(1401, 1501))

    execute_sql(database, "INSERT INTO ledger.versions VALUES ('search', 'two', false)")
    execute_sql(database, "UPDATE ledger.versions SET is_current = NOT is_current")
    index.ensure_vector_index(database)
    assert list_index_sizes() == ["100"]


@pytest.mark.parametrize("seed", range(3))
def test_the_upper_bound_prefilter_loses_no_near_copy(seed):
    vectors = create_clustered_vectors(400, 150, (0.1, 0.6), seed)
    cosines, assigned, expected = vectors @ vectors.T, set(), []
    for first in range(len(vectors)):
        if first not in assigned:
            others = [
                other for other in range(first + 1, 400) if other not in assigned and cosines[first, other] >= 0.9
            ]
            assigned.update(others)
            expected += [(first, other) for other in others]
    assert len(expected) > 50
    assert [pair[:2] for pair in find_near_duplicates(vectors, 0.9, lambda *scored: scored[2])] == expected
