"""Photo sources: directories and S3-compatible storage."""

import os
import re
from pathlib import Path

from scenetag.pipeline.errors import ScenetagError, ServiceUnavailableError
from scenetag.pipeline.sources.base import MAX_URI_BYTES, Source
from scenetag.pipeline.sources.directory import DirectorySource, convert_path_to_uri


def parse_source_uri(location: str) -> str:
    """Returns the URI prefix of the photos at `location`. It ends with a slash, so `2023` excludes `2023-old`."""
    # An unset variable in `"$NAME"` or `s3://$NAME` must not select the working directory or every bucket.
    if re.fullmatch(r"\s*(s3:///*)?", location, re.IGNORECASE):
        raise ScenetagError(f"{location!r} is not a source. The source is empty: name a directory or a bucket.")
    scheme, separator, rest = location.partition("://")
    if separator and scheme.lower() == "s3":
        uri = f"s3://{rest}"
    elif separator and scheme.isalpha():
        raise ScenetagError(f"{location!r} is not a source. Specify a directory or s3://bucket/prefix.")
    else:
        uri = convert_path_to_uri(Path(os.path.expanduser(location)).resolve())
    if len(os.fsencode(uri)) >= MAX_URI_BYTES:
        raise ScenetagError(f"The source's path is over the limit of {MAX_URI_BYTES:,} bytes.")
    return uri if uri.endswith("/") else f"{uri}/"


def list_candidate_uris(location: str) -> list[str]:
    """Returns the URIs under which `location` may be stored.

    Symlinks in a source's root path are resolved when it is registered, but those below the root are not.
    """
    if location.startswith("s3://"):
        return [location]
    path = Path(os.path.abspath(os.path.expanduser(location)))
    return [
        convert_path_to_uri(path),
        *(convert_path_to_uri(ancestor.resolve() / path.relative_to(ancestor)) for ancestor in (path, *path.parents)),
    ]


def list_candidate_prefixes(location: str) -> list[str]:
    """Returns the prefixes under which a directory may be stored, ending with the result of `parse_source_uri`."""
    resolved_uri = parse_source_uri(location)
    if not resolved_uri.startswith("/"):
        return [resolved_uri]
    prefixes = {f"{uri.rstrip('/')}/": None for uri in list_candidate_uris(location)}
    return [*(uri for uri in prefixes if uri != resolved_uri), resolved_uri]


def open_source(uri: str, endpoint: str | None = None) -> Source:
    if uri.startswith("/"):
        return DirectorySource(uri)
    from scenetag.pipeline.sources.s3 import S3Source  # boto3 is slow to import.

    return S3Source(uri, endpoint)


def get_bucket_uri(uri: str) -> str:
    """Returns a directory's URI unchanged."""
    return "/".join(uri.split("/")[:3]) + "/" if uri.startswith("s3://") else uri


def require_recorded_endpoint(source: Source, recorded_endpoint: str | None) -> None:
    """Another store's bucket of the same name has other objects, so listing it would mark this one's photos deleted."""
    if source.endpoint != recorded_endpoint:
        raise ServiceUnavailableError(
            f"{get_bucket_uri(source.uri)} is known at {recorded_endpoint or 'AWS'}, not at {source.endpoint}. "
            f"Unset AWS_ENDPOINT_URL. If the store has moved, pass --endpoint-url {source.endpoint} to `scenetag run` "
            "or `scenetag enqueue`; another store needs its own database."
        )


def open_registered_source(uri: str, recorded_endpoint: str | None) -> Source:
    """A `recorded_endpoint` of None is AWS itself, which the AWS configuration must not redirect."""
    source = open_source(uri, recorded_endpoint)
    require_recorded_endpoint(source, recorded_endpoint)
    return source
