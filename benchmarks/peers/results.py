"""A peer's result tables. They have the names of scenetag's views, so the same checks apply to every side."""

import json
import threading
import time

import psycopg2
from psycopg2.extras import execute_values

SCHEMA = """
    CREATE EXTENSION vector;
    CREATE TABLE photos (uri text PRIMARY KEY, status text DEFAULT 'tagged', finished_at timestamptz);
    CREATE TABLE embeddings (uri text, model text, embedding vector, PRIMARY KEY (uri, model));
    CREATE TABLE scenes (uri text, rank int, category text, score real, PRIMARY KEY (uri, rank));
    CREATE TABLE tags (uri text, kind text, tag text, score real, PRIMARY KEY (uri, kind, tag));
    CREATE TABLE detections (uri text, label text, score real, votes int, x0 real, y0 real, x1 real, y1 real);
    CREATE TABLE ready (since timestamptz DEFAULT now())"""


class ResultStore:
    def __init__(self, job):
        self._root = f"s3://{job.bucket}/"
        self._connection = psycopg2.connect(job.database_url)
        self._lock = threading.Lock()

    def store_results(self, photos, *, finished_at=None):
        """`photos` maps each key to {table: rows}, where the rows omit the `uri` column."""
        with self._lock, self._connection, self._connection.cursor() as cursor:
            for table in ("embeddings", "scenes", "tags", "detections"):
                rows = [(self._root + key, *row) for key, tables in photos.items() for row in tables.get(table, ())]
                execute_values(cursor, f"INSERT INTO {table} VALUES %s", rows)
            finished = [(self._root + key, finished_at or time.time()) for key in photos]
            execute_values(
                cursor, "INSERT INTO photos (uri, finished_at) VALUES %s", finished, "(%s, to_timestamp(%s))"
            )

    def mark_ready(self):
        """Records a timestamp. The steady-state timing starts at the last one."""
        with self._connection, self._connection.cursor() as cursor:
            cursor.execute("INSERT INTO ready DEFAULT VALUES")

    def wait_for_rows(self, table, row_count):
        while True:
            with self._connection, self._connection.cursor() as cursor:
                cursor.execute(f"SELECT count(*) FROM {table}")
                if cursor.fetchone()[0] >= row_count:
                    return
            time.sleep(0.2)


def build_embedding_row(model, embedding):
    return model, json.dumps(embedding.tolist())
