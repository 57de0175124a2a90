"""A peer's job parameters, passed in an environment variable that Celery's and Ray's workers inherit."""

import functools
import json
import os
from dataclasses import dataclass

import boto3

JOB_VARIABLE = "BENCHMARK_JOB"
WARM_UP_PREFIX = "warm-up/"


@dataclass(frozen=True)
class Job:
    database_url: str
    bucket: str
    prefix: str
    models: list[str]
    workers: int = 1
    threads: int = 1
    batch: int = 1
    reduced_decode: bool = False

    @classmethod
    def read_environment(cls):
        return cls(**json.loads(os.environ[JOB_VARIABLE]))

    def list_keys(self, prefix):
        pages = _get_client().get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=prefix)
        return [listed_object["Key"] for page in pages for listed_object in page["Contents"]]

    def fetch_object(self, key):
        return _get_client().get_object(Bucket=self.bucket, Key=key)["Body"].read()


def _get_client():
    return _create_process_client(os.getpid())


@functools.cache
def _create_process_client(pid):
    """A forked worker must not share its parent's connections."""
    return boto3.client("s3")
