"""Times `scenetag backfill` on an unchanged bucket, against a plain boto3 listing.

    python -m benchmarks.rescan --keys 1000000

Both are timed as whole processes. The store is a loopback server that generates ListObjectsV2 pages at negligible
cost, so store latency does not mask the ledger's. The database is the embedded one, with every photo tagged.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import psutil
from sqlalchemy import text

from scenetag.pipeline.db.connections import open_database
from scenetag.pipeline.ledger.source_registry import register_source
from scenetag.pipeline.ledger.versions import adopt_versions
from scenetag.pipeline.settings import Settings
from scenetag.pipeline.sources import open_source
from scenetag.workers.models.builtin import BUILTIN_MODEL_NAMES
from scenetag.workers.models.registry import ModelRegistry

SCENETAG = Path(sys.executable).with_name("scenetag")
PAGE_KEYS = 1000
SAMPLE_SECONDS = 0.1

BARE_LISTING = """
import sys, boto3
pages = boto3.client("s3").get_paginator("list_objects_v2").paginate(Bucket="photos")
assert sum(len(page["Contents"]) for page in pages) == int(sys.argv[1])
"""

# The rows that tagging these keys would create, except the results, which a rescan does not read.
POPULATE_SQL = """
    INSERT INTO ledger.contents (id, sha256, width, height, versions)
    SELECT n, encode(sha256(n::text::bytea), 'hex'), 4032, 3024, :versions FROM generate_series(0, :keys - 1) n;
    INSERT INTO ledger.files (uri, marker, size, status, content_id, finished_at)
    SELECT 's3://photos/library/album-' || lpad((n / 500)::text, 6, '0') || '/IMG_' || lpad(n::text, 9, '0') || '.jpg',
        md5(n::text), 3000000, 'tagged', n, now() - interval '1 day'
    FROM generate_series(0, :keys - 1) n"""


def populate_ledger(database, keys, endpoint=None):
    versions = ModelRegistry(Settings()).versions
    adopt_versions(database, versions)
    register_source(
        database, open_source("s3://photos/", endpoint), None, default_models=BUILTIN_MODEL_NAMES, queued=False
    )
    with database.open_connection() as connection:
        connection.execution_options(isolation_level="AUTOCOMMIT")
        connection.execute(text(POPULATE_SQL), {"keys": keys, "versions": json.dumps(versions)})
        connection.execute(text("VACUUM ANALYZE"))
        connection.execute(text("CHECKPOINT"))


class ListingHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        query = parse_qs(urlsplit(self.path).query)
        first = int(query.get("continuation-token", [0])[0])
        end = min(first + int(query.get("max-keys", [PAGE_KEYS])[0]), self.server.keys)
        objects = "".join(
            f"<Contents><Key>library/album-{n // 500:06}/IMG_{n:09}.jpg</Key>"
            "<LastModified>2026-01-02T03:04:05.000Z</LastModified>"
            f"<ETag>&quot;{hashlib.md5(b'%d' % n).hexdigest()}&quot;</ETag>"
            "<Size>3000000</Size><StorageClass>STANDARD</StorageClass></Contents>"
            for n in range(first, end)
        )
        continuation = f"<IsTruncated>true</IsTruncated><NextContinuationToken>{end}</NextContinuationToken>"
        ending = continuation if end < self.server.keys else "<IsTruncated>false</IsTruncated>"
        body = f"<ListBucketResult><EncodingType>url</EncodingType>{ending}{objects}</ListBucketResult>".encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def get_cpu_seconds(process):
    """Includes reaped children, such as Postgres's finished backends."""
    return sum(process.cpu_times()[:4])


def measure_command(command, directory, postgres):
    started_at, cpu_before = time.monotonic(), get_cpu_seconds(postgres)
    process = psutil.Popen(command, cwd=directory, stderr=subprocess.PIPE)  # Not a terminal, as under cron.
    megabytes = []
    while not (wait_result := os.wait4(process.pid, os.WNOHANG))[0]:
        megabytes.append(process.memory_info().rss / 1e6)
        time.sleep(SAMPLE_SECONDS)
    seconds = time.monotonic() - started_at
    _, status, usage = wait_result
    if status:
        sys.exit(process.stderr.read().decode())
    time.sleep(SAMPLE_SECONDS)
    return {
        "seconds": seconds,
        "own_cpu_seconds": usage.ru_utime + usage.ru_stime,
        "postgres_cpu_seconds": get_cpu_seconds(postgres) - cpu_before,
        "peak_mb_in_first_third": max(megabytes[: len(megabytes) // 3 + 1]),
        "peak_mb": max(megabytes),
    }


def isolate_environment(directory, endpoint):
    """Isolates this process and its children from the user's database, broker and cloud account."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "SCENETAG_", "PG"))]:
        del os.environ[name]
    # An installed package has cached bytecode. Without it, every start would recompile the libraries.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(
        SCENETAG_HOME=str(directory),
        AWS_ENDPOINT_URL=endpoint,
        AWS_ACCESS_KEY_ID="none",
        AWS_SECRET_ACCESS_KEY="none",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
    )


def compare_commands(keys, repeats, directory, endpoint):
    isolate_environment(directory, endpoint)
    sides = {"bare listing": [sys.executable, "-c", BARE_LISTING, str(keys)], "backfill": [SCENETAG, "backfill"]}
    runs = {side: [] for side in sides}
    with open_database(Settings()) as database:
        populate_ledger(database, keys, endpoint)
        postgres = psutil.Process(int((directory / "database/cluster/data/postmaster.pid").read_text().split()[0]))
        subprocess.run([sys.executable, "-c", "import boto3, scenetag.cli, scenetag.api.library"], check=True)
        for _ in range(repeats):
            for side, command in sides.items():
                runs[side].append(measure_command(command, directory, postgres))
        with database.open_transaction() as connection:
            unchanged_count_sql = """SELECT count(*) FROM ledger.files f, ledger.sources s
                WHERE status = 'tagged' AND s.scanned_at > f.listed_at"""
            assert connection.scalar(text(unchanged_count_sql)) == keys, "the rescan did not end, or found changes"
    return {
        side: {name: round(statistics.median(run[name] for run in side_runs), 1) for name in side_runs[0]}
        for side, side_runs in runs.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--keys", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=1, help="Medians are reported.")
    options = parser.parse_args()
    with ThreadingHTTPServer(("127.0.0.1", 0), ListingHandler) as server, tempfile.TemporaryDirectory() as directory:
        server.keys = options.keys
        store_process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        store_process.start()
        sides = compare_commands(
            options.keys, options.repeats, Path(directory), f"http://127.0.0.1:{server.server_port}"
        )
    ratio = sides["backfill"]["seconds"] / sides["bare listing"]["seconds"]
    print(json.dumps({"keys": options.keys, **sides, "ratio": round(ratio, 2)}, indent=1))


if __name__ == "__main__":
    main()
