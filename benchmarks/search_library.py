"""Inserts a synthetic library for benchmarks/search.py directly into the ledger."""

import contextlib
import io
import json
import random
from pathlib import Path

import numpy as np
from sqlalchemy import text

from scenetag.pipeline.db.connections import disable_idle_timeout
from scenetag.pipeline.search.tag_counts import BLOCK_SIZE
from scenetag.pipeline.search.vectors import DIMENSIONS
from scenetag.pipeline.tags.vocabulary import read_vocabulary
from scenetag.workers.models.backbones import SIGLIP

# The fraction of photos with each tag. The first three are the filters of the vector search.
TAGS = {"tenth": 0.1, "hundredth": 0.01, "ten-thousandth": 0.0001, "person": 0.4, "dog": 0.04, "beach": 0.03}
GROUPS = {"outdoor": 0.5, "animal": 0.1}
OTHER_TAGS = 200
# A photo that has one of these names as an object or group also has it as a keyword.
NAMED_KEYWORDS = {"outdoors": 0.55, "person": 0.45, "animal": 0.15, "dog": 0.05, "beach": 0.04}
# The further keywords of each photo.
ZIPF_KEYWORDS = 16
VOCABULARY_PATH = Path(__file__).parents[1] / "workers/models/heads/keywords/vocabulary.txt"
CHUNK_SIZE = 10_000

_PHOTOS = f"""
    SET LOCAL session_replication_role = replica;  -- Skips the triggers and foreign keys.
    SELECT setseed(0);
    INSERT INTO ledger.versions VALUES ('search', :version, true);
    INSERT INTO ledger.sources (uri, models, scan_wanted) VALUES ('s3://made-up/', '{{search}}', false);
    INSERT INTO ledger.contents (id, sha256, width, height, taken_local, latitude, longitude, versions)
    SELECT n, lpad(to_hex(n), 64, '0'), 4000, 3000, timestamp '2015-01-01' + random() * interval '10 years',
        30 + 30 * random(), 30 * random(), jsonb_build_object('search', CAST(:version AS text))
    FROM generate_series(1, :photos) n;
    INSERT INTO ledger.files (id, uri, marker, size, status, content_id)
    SELECT n, format('s3://made-up/%s/IMG_%s.jpg', lpad((n / 1000)::text, 4, '0'), n), '', 3e6, 'tagged', n
    FROM generate_series(1, :photos) n;
    INSERT INTO ledger.stale_tag_counts SELECT generate_series(0, :photos / {BLOCK_SIZE})"""
_TAGS = """
    INSERT INTO ledger.{table}
    SELECT n, :kind, tag, 0.5 + random() / 2
    FROM generate_series(1, :photos) n, unnest(:tags, :shares) AS named (tag, share)
    WHERE hashtextextended(tag, n) & 1048575 < share * 1048576 ORDER BY n"""
_OTHER_TAGS = f"""
    INSERT INTO ledger.tags
    SELECT n, kind, kind || ' ' || floor({OTHER_TAGS // 2} * random() ^ 3), 0.5 + random() / 2
    FROM generate_series(1, :photos) n, unnest(ARRAY['scene', 'object']) kind ORDER BY n"""
# Each slot draws a log-uniform rank among names of its own, which gives a Zipf distribution with no repeat in a photo.
_ZIPF_KEYWORDS = f"""
    INSERT INTO ledger.tags
    SELECT n, 'keyword',
        CAST(:names AS jsonb) ->> (slot + {ZIPF_KEYWORDS} * (floor(exp(random() * ln(:ranks)))::integer - 1)),
        0.6 + 0.4 * random()
    FROM (SELECT n, generate_series(0, {ZIPF_KEYWORDS - 1}) AS slot FROM generate_series(1, :photos) n) slots"""
_INDEX_STATEMENTS = """
    SELECT format('DROP INDEX %s', indexrelid::regclass), pg_get_indexdef(indexrelid)
    FROM pg_index WHERE indrelid = to_regclass(:table)"""


def is_filled(database):
    with database.open_transaction() as connection:
        return connection.scalar(text("SELECT EXISTS (SELECT FROM ledger.files)"))


def populate_library(database, photos, *, keywords, generate_embeddings=None):
    """`generate_embeddings(count, rng)` returns vectors. Without it, the photos have none."""
    with database.open_transaction() as connection:
        disable_idle_timeout(connection)
        connection.execute(text(_PHOTOS), {"photos": photos, "version": SIGLIP.version})
        with defer_indexes(connection, "ledger.tags"):
            insert_named_tags(connection, "tags", "object", TAGS, photos)
            insert_named_tags(connection, "tag_groups", "object", GROUPS, photos)
            connection.execute(text(_OTHER_TAGS), {"photos": photos})
            if keywords:
                insert_named_tags(connection, "tags", "keyword", NAMED_KEYWORDS, photos)
                names = [tag for tag in read_vocabulary(VOCABULARY_PATH).tags if tag not in NAMED_KEYWORDS | TAGS]
                random.Random(0).shuffle(names)
                values = {"photos": photos, "names": json.dumps(names), "ranks": len(names) // ZIPF_KEYWORDS + 1}
                connection.execute(text(_ZIPF_KEYWORDS), values)
        if generate_embeddings:
            rng = np.random.default_rng(0)
            for start in range(0, photos, CHUNK_SIZE):
                copy_embeddings(connection, start + 1, generate_embeddings(min(CHUNK_SIZE, photos - start), rng))
    run_outside_transaction(database, "VACUUM ANALYZE")


def run_outside_transaction(database, statement):
    with database.open_connection() as connection:
        connection.execution_options(isolation_level="AUTOCOMMIT").execute(text(statement))


def insert_named_tags(connection, table, kind, frequencies, photos):
    values = {"photos": photos, "kind": kind, "tags": list(frequencies), "shares": list(frequencies.values())}
    connection.execute(text(_TAGS.format(table=table)), values)


@contextlib.contextmanager
def defer_indexes(connection, table):
    """Drops the table's indexes, and builds them again on exit, which is several times quicker than updating them."""
    statements = connection.execute(text(_INDEX_STATEMENTS), {"table": table}).all()
    for drop, _ in statements:
        connection.execute(text(drop))
    yield
    connection.execute(text("SET LOCAL maintenance_work_mem = '1GB'"))
    for _, create in statements:
        connection.execute(text(create))


def repeat_embeddings(real, count, rng):
    return real[rng.integers(len(real), size=count)]


def blend_embeddings(real, count, rng):
    """Returns vectors with the mean and variance of `real`. Each mixes two photos and noise, so clusters overlap."""
    mean = real.mean(axis=0)
    offsets = real - mean
    first, second = offsets[rng.integers(len(real), size=(2, count))]
    correlated_noise = rng.standard_normal((count, len(real)), np.float32) @ offsets / len(real) ** 0.5
    white_noise = rng.standard_normal((count, DIMENSIONS), np.float32) * offsets.std()
    vectors = mean + 0.6 * first + 0.5 * second + 0.5 * correlated_noise + 0.37 * white_noise
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def copy_embeddings(connection, first_id, vectors):
    """Binary COPY: each field is its length and then its bytes."""

    def encode_field(content):
        return len(content).to_bytes(4, "big") + content

    labels = encode_field(b"search") + encode_field(SIGLIP.version.encode())
    header = DIMENSIONS.to_bytes(2, "big") + bytes(2)
    rows = (
        b"\0\4" + encode_field(content_id.to_bytes(8, "big")) + labels + encode_field(header + vector.tobytes())
        for content_id, vector in enumerate(vectors.astype(">f4"), first_id)
    )
    stream = io.BytesIO(b"PGCOPY\n\xff\r\n\0" + bytes(8) + b"".join(rows) + b"\xff\xff")
    with connection.connection.cursor() as cursor:
        cursor.copy_expert("COPY ledger.embeddings FROM STDIN (FORMAT binary)", stream)
