"""The servers that all sides share, and the photos uploaded to them."""

import contextlib
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from benchmarks.peers.job import WARM_UP_PREFIX
from tests.support.servers import ACCESS_KEY, S3, SECRET_KEY, Postgres, Redis

KEPT_SETTINGS = ("SCENETAG_CACHE", "SCENETAG_TRUNKS_DIR", "SCENETAG_PRECISION", "SCENETAG_BATCH_SIZE")


@dataclass(frozen=True)
class Photos:
    bucket: str
    prefix: str
    count: int

    @property
    def uri(self):
        return f"s3://{self.bucket}/{self.prefix}"


class Testbed(contextlib.ExitStack):
    def __init__(self, warm_up_count):
        super().__init__()
        self._warm_up_count = warm_up_count
        self._photos = {}
        self._database_ids = itertools.count()

    def start_servers(self):
        _isolate_environment()
        self.s3 = self.enter_context(contextlib.closing(S3()))
        self.postgres = self.enter_context(contextlib.closing(Postgres()))
        self.redis = self.enter_context(contextlib.closing(Redis()))
        self.servers = {"S3": self.s3, "Postgres": self.postgres, "Redis": self.redis}
        os.environ.update(AWS_ENDPOINT_URL=self.s3.url, SCENETAG_BROKER_URL=self.redis.url)

    def create_database(self):
        return self.postgres.create_database(f"run_{next(self._database_ids)}")

    def upload_photos(self, kind, paths, counts):
        """Nests the prefixes, so that each contains exactly one of `counts` photos and no photo is stored twice."""
        counts = sorted(counts, reverse=True)
        keys = {path: WARM_UP_PREFIX + path.name for path in paths[: self._warm_up_count]}
        prefix = ""
        for count in counts:
            prefix += f"{count}/"
            self._photos[kind, count] = Photos(kind.name, prefix, count)
            keys |= {path: prefix + path.name for path in paths[self._warm_up_count :][:count]}
        client = self.s3.client()
        client.create_bucket(Bucket=kind.name)
        with ThreadPoolExecutor(4) as executor:
            list(
                executor.map(
                    lambda path: client.put_object(Bucket=kind.name, Key=keys[path], Body=path.read_bytes()), keys
                )
            )

    def get_photos(self, kind, count):
        return self._photos[kind, count]

    def get_warm_up_photos(self, bucket):
        return Photos(bucket, WARM_UP_PREFIX, self._warm_up_count)


def _isolate_environment():
    """Isolates all sides from the user's database, broker, cluster and cloud account."""
    for name in [*os.environ]:
        if name.startswith(("AWS_", "CELERY_", "PG", "RAY_", "SCENETAG_")) and name not in KEPT_SETTINGS:
            del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID=ACCESS_KEY,
        AWS_SECRET_ACCESS_KEY=SECRET_KEY,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
        SCENETAG_DEVICE="cpu",
    )
