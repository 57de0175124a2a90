"""A bucket, or a prefix of one, in S3-compatible storage."""

import contextlib
import re
import threading
import time
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

import boto3
import tenacity
from botocore import exceptions
from botocore.config import Config

from scenetag.pipeline.errors import (
    AccessDeniedError,
    ArchivedPhotoError,
    MissingPhotoError,
    PhotoUnavailableError,
    RefusedPhotoError,
    ScenetagError,
    ServiceUnavailableError,
    SourceNotFoundError,
    get_first_line,
)
from scenetag.pipeline.sources.base import MAX_PARALLEL_READS, Entry, SkippedEntries, check_size
from scenetag.pipeline.sources.file_names import SYSTEM_DIRECTORY, get_skip_reason, is_system_directory

SCHEME = "s3://"
MAX_BODY_READ_ATTEMPTS = 4
PROBE_KEY_COUNT = 5
# After a probe that could read no object, the listing is not probed again for this long.
PROBE_INTERVAL_SECONDS = 10

# boto3 retries a failed request, but not a response body that breaks or stalls after the headers.
_BODY_READ_ERRORS = (exceptions.ResponseStreamingError, exceptions.ReadTimeoutError, exceptions.IncompleteReadError)
_CREDENTIALS_HINT = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
_REMEDIATIONS = {
    "NoSuchBucket": "Check the bucket's name and AWS_ENDPOINT_URL.",
    "InvalidAccessKeyId": _CREDENTIALS_HINT,
    "SignatureDoesNotMatch": _CREDENTIALS_HINT,
    "InvalidToken": _CREDENTIALS_HINT,
    "ExpiredToken": "Renew the credentials.",
    "RequestTimeTooSkewed": "Set this machine's clock.",
    "AccessDenied": f"The credentials need s3:ListBucket and s3:GetObject. {_CREDENTIALS_HINT}",
}
# The codes that concern the credentials, the bucket or the request rate, and never one object.
_STORE_ERROR_CODES = _REMEDIATIONS.keys() - {"AccessDenied"} | {"SlowDown", "TooManyRequests", "429"}
_TRANSIENT_OBJECT_CODE = re.compile(r".*(Throttl|Timeout|LimitExceeded|KMSInternal|KeyUnavailable).*|408")
# The object's KMS key is disabled or missing, or it needs a customer-provided key (SSE-C).
_ENCRYPTION_CODE = re.compile(r"KMS\..*|InvalidRequest")


class S3Source:
    def __init__(self, uri: str, endpoint: str | None) -> None:
        """If `endpoint` is None, the endpoint comes from the AWS configuration."""
        self.uri = uri
        self._bucket, _, self._prefix = uri.removeprefix(SCHEME).partition("/")
        self._root = f"{SCHEME}{self._bucket}/"
        self._readable_key: str | None = None
        self._probe_lock = threading.Lock()
        self._next_probe_time = 0.0
        _reject_endpoint_credentials(endpoint or "")
        config = Config(
            connect_timeout=3,
            read_timeout=30,
            retries={"mode": "standard", "total_max_attempts": 3},
            max_pool_connections=MAX_PARALLEL_READS,
            # Many S3-compatible stores do not support the newer checksum headers.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        try:
            self._client = boto3.Session().client("s3", endpoint_url=endpoint, config=config)
        except (ValueError, exceptions.BotoCoreError) as error:
            _reject_endpoint_credentials(str(error))  # The error quotes an endpoint that cannot be parsed.
            raise ScenetagError(f"Cannot set up S3: {get_first_line(error)}. Check the AWS_* settings.") from error
        self._endpoint_url: str = self._client.meta.endpoint_url
        _reject_endpoint_credentials(self._endpoint_url)
        host = urlsplit(self._endpoint_url).hostname or ""
        self.endpoint = None if host.endswith(".amazonaws.com") and not endpoint else self._endpoint_url.rstrip("/")

    def check(self) -> None:
        with self._translate_errors(self.uri):
            self._client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)

    def list_entries(self, skipped_entries: SkippedEntries) -> Iterator[Entry]:
        # The paginator follows continuation tokens. StartAfter would lose keys on stores that list unsorted.
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=self._prefix)
        with self._translate_errors(self.uri):
            for page in pages:
                for listed_object in page.get("Contents", []):
                    *directories, name = listed_object["Key"].removeprefix(self._prefix).split("/")
                    uri = self._root + listed_object["Key"]
                    if any(map(is_system_directory, directories)):
                        skipped_entries.skipped_counts[f"file in a {SYSTEM_DIRECTORY}"] += 1
                    elif reason := get_skip_reason(name):
                        skipped_entries.skipped_counts[reason] += 1
                    elif "\0" in uri:
                        skipped_entries.unreadable[uri.replace("\0", r"\x00")] = (
                            "the key contains NUL, which Postgres cannot store"
                        )
                    else:
                        yield Entry(uri, _build_marker(listed_object), listed_object["Size"])
                if page.get("IsTruncated") and not page.get("NextContinuationToken"):
                    raise ServiceUnavailableError(
                        f"{self._endpoint_url} truncated the listing of {self.uri}. It must support ListObjectsV2."
                    )

    def read(self, uri: str, *, first_bytes: int | None = None) -> tuple[bytes, str]:
        key = uri.removeprefix(self._root)
        with self._translate_errors(uri):
            try:
                result = self._get_object_with_retries(key, first_bytes)
            except exceptions.ClientError as error:
                raise self._classify_read_error(uri, error) from error
        if result[0]:
            self._readable_key = key
        return result

    def _classify_read_error(self, uri: str, error: exceptions.ClientError) -> ScenetagError:
        """Only an error that is specific to the object fails its photo, so an unknown code needs a successful read."""
        code, message = _get_code_and_message(error)
        if code == "InvalidObjectState":
            return ArchivedPhotoError("the object is archived; restore it and scan again")
        if code == "NoSuchKey":
            return MissingPhotoError("the object no longer exists")
        outage = self._describe_refusal(uri, error)
        if code in _STORE_ERROR_CODES:
            return ServiceUnavailableError(outage)
        if _TRANSIENT_OBJECT_CODE.fullmatch(code):
            return PhotoUnavailableError(outage)
        refusal = RefusedPhotoError(f"the store refuses this object: {code} ({message})")
        is_denied = "AccessDenied" in code or code == "403"
        if _ENCRYPTION_CODE.fullmatch(code) and not is_denied:
            self.check()  # Raises if the store refuses every request with this code.
            return refusal
        if not self._can_read_other_objects():
            return AccessDeniedError(outage) if is_denied else PhotoUnavailableError(outage)
        if error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return PhotoUnavailableError(outage)
        return RefusedPhotoError("access to this object is denied") if is_denied else refusal

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(_BODY_READ_ERRORS),
        stop=tenacity.stop_after_attempt(MAX_BODY_READ_ATTEMPTS),
        wait=tenacity.wait_incrementing(start=0, increment=1),
        reraise=True,
    )
    def _get_object_with_retries(self, key: str, first_bytes: int | None) -> tuple[bytes, str]:
        return self._get_object(key, first_bytes)

    def _get_object(self, key: str, first_bytes: int | None) -> tuple[bytes, str]:
        range_arguments = {"Range": f"bytes=0-{first_bytes - 1}"} if first_bytes else {}
        response = self._client.get_object(Bucket=self._bucket, Key=key, **range_arguments)
        with contextlib.closing(response["Body"]) as body:
            check_size(response.get("ContentLength", 0))
            return body.read(), _build_marker(response)

    def _can_read_other_objects(self) -> bool:
        """Distinguishes a refusal of one object from credentials that cannot read any object."""
        if self._readable_key and self._can_read_object(self._readable_key):
            return True
        with self._probe_lock:
            if time.monotonic() < self._next_probe_time:
                return False
            page = self._client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix)
            keys = [listed_object["Key"] for listed_object in page.get("Contents", []) if listed_object["Size"]]
            sample = keys[:: -max(1, len(keys) // PROBE_KEY_COUNT)]
            self._readable_key = next(filter(self._can_read_object, sample), None)
            if not self._readable_key:
                self._next_probe_time = time.monotonic() + PROBE_INTERVAL_SECONDS
            return self._readable_key is not None

    def _can_read_object(self, key: str) -> bool:
        try:
            self._get_object(key, 1)
        except exceptions.ClientError:
            return False
        return True

    def _describe_refusal(self, uri: str, error: exceptions.ClientError) -> str:
        code, message = _get_code_and_message(error)
        remediation = _REMEDIATIONS.get(code, "Check the store and AWS_ENDPOINT_URL, then try again.")
        return f"{self._endpoint_url} refused {uri}: {code} ({message}). {remediation}"

    @contextlib.contextmanager
    def _translate_errors(self, uri: str) -> Iterator[None]:
        try:
            yield
        except exceptions.ClientError as error:
            is_missing = _get_code_and_message(error)[0] == "NoSuchBucket"
            error_type = SourceNotFoundError if is_missing else ServiceUnavailableError
            raise error_type(self._describe_refusal(uri, error)) from error
        except exceptions.ParamValidationError as error:
            raise ScenetagError(f"{self._bucket!r} is not a valid bucket name. Write s3://bucket/prefix.") from error
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError) as error:
            raise ServiceUnavailableError(f"There are no credentials for {self.uri}. {_CREDENTIALS_HINT}") from error
        except exceptions.BotoCoreError as error:
            raise ServiceUnavailableError(
                f"Cannot reach {uri} at {self._endpoint_url} ({type(error).__name__}). "
                "Check the store and AWS_ENDPOINT_URL."
            ) from error


def _get_code_and_message(error: exceptions.ClientError) -> tuple[str, str]:
    details = error.response["Error"]
    return details.get("Code") or "", (details.get("Message") or "").rstrip(".")


def _reject_endpoint_credentials(endpoint: str) -> None:
    if "@" in endpoint:
        raise ScenetagError(
            f"The endpoint URL is stored, so it must not hold credentials. {_CREDENTIALS_HINT}"
        ) from None


def _build_marker(object_metadata: dict[str, Any]) -> str:
    return str(object_metadata.get("ETag") or object_metadata["LastModified"].replace(microsecond=0)).strip('"')
