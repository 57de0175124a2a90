import contextlib
import http.server
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from scenetag.pipeline.errors import ArchivedPhotoError, ScenetagError, ServiceUnavailableError, UnreadablePhotoError
from scenetag.pipeline.ledger.source_registry import connect_source, register_source
from scenetag.pipeline.sources import open_source, parse_source_uri
from scenetag.pipeline.sources.base import MAX_PHOTO_BYTES, SkippedEntries
from scenetag.pipeline.sources.s3 import S3Source
from scenetag.workers.models.builtin import BUILTIN_MODEL_NAMES
from tests.support.samples import upload_files, write_files

SPECIAL_NAMES = [
    "a b.jpg",
    "a+b.jpg",
    "100%.JPG",
    "a%20b.jpg",
    "写真/é.Heic",
    "e\u0301.png",
    "new\nline.jpg",
    "it's #?&.jpg",
]


@pytest.fixture(params=["directory", "s3"])
def make_source(request, tmp_path):
    """A factory that builds a directory or S3 source from a mapping of names to contents."""

    def create_source(files):
        if request.param == "directory":
            return open_source(parse_source_uri(str(write_files(tmp_path / "in here", files))))
        s3, bucket = request.getfixturevalue("s3"), request.getfixturevalue("bucket")
        upload_files(
            s3, bucket, {f"in here/{name}": content for name, content in files.items()} | {"in here2/x.jpg": b""}
        )
        return open_source(parse_source_uri(f"s3://{bucket}/in here"), s3.url)

    return create_source


def list_source(source):
    skipped_entries = SkippedEntries()
    return {
        entry.uri.removeprefix(source.uri): entry for entry in source.list_entries(skipped_entries)
    }, skipped_entries


def test_names_with_special_characters_are_listed_and_read_unchanged(make_source):
    source = make_source({name: name.encode() for name in SPECIAL_NAMES})
    entries, _ = list_source(source)
    assert entries.keys() == set(SPECIAL_NAMES)
    for name, entry in entries.items():
        assert source.read(entry.uri) == (name.encode(), entry.marker)
        assert source.read(entry.uri, first_bytes=2)[0] == name.encode()[:2]


def test_listing_counts_non_photos_and_yields_possible_photos(make_source):
    non_photos = ["a.MP4", "a.jpg.xmp", ".DS_Store", "._a.jpg", "Thumbs.db", "@eaDir/a.jpg/thumb.jpg"]
    entries, skipped_entries = list_source(
        make_source(dict.fromkeys([*non_photos, "a.jpg", "plain", "Mr. Smith"], b"x"))
    )
    assert entries.keys() == {"a.jpg", "plain", "Mr. Smith"}
    assert skipped_entries.skipped_counts.total() == len(non_photos)


def test_missing_file_raises_unreadable_photo_error(make_source):
    source = make_source({"a.jpg": b"a"})
    with pytest.raises(UnreadablePhotoError):
        source.read(f"{source.uri}gone.jpg")


def test_paginated_listing_yields_every_key(s3, bucket):
    client, keys = s3.client(), {f"{index} +%.jpg" for index in range(1050)}
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(lambda key: client.put_object(Bucket=bucket, Key=key), [*keys, "folder/"]))
    entries, skipped_entries = list_source(open_source(f"s3://{bucket}/", s3.url))
    assert (entries.keys(), skipped_entries.skipped_counts) == (keys, {"folder marker": 1})


def test_bucket_keeps_registered_endpoint_until_explicitly_changed(database, s3, bucket, monkeypatch):
    uri = f"s3://{bucket}/"
    register_source(
        database, connect_source(database, uri, s3.url), None, default_models=BUILTIN_MODEL_NAMES, queued=False
    )
    with pytest.raises(ScenetagError, match=f"known at {s3.url}"):
        connect_source(database, f"{uri}other/", None)
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert connect_source(database, uri, None).endpoint == s3.url
    new_endpoint = s3.url.replace("127.0.0.1", "localhost")
    assert (
        register_source(
            database,
            connect_source(database, uri, new_endpoint),
            None,
            default_models=BUILTIN_MODEL_NAMES,
            queued=False,
        ).endpoint
        == new_endpoint
    )


def test_symlinks_are_followed_once_and_skipped_ones_are_reported(tmp_path):
    root = write_files(tmp_path, {"root/a/1.jpg": b"1", "outside/2.jpg": b"2"}) / "root"
    links = {
        "a/up": root,
        "above": tmp_path,
        "out": "../outside",
        "out/back": root,
        "self": "self",
        "lost.jpg": "nowhere",
    }
    for name, target in links.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe.jpg")
    entries, skipped_entries = list_source(open_source(f"{root}/"))
    assert entries.keys() == {"a/1.jpg", "out/2.jpg"}
    assert skipped_entries.skipped_counts == {"looping or repeated link": 3, "system file": 1}
    assert skipped_entries.unreadable.keys() == {f"{root}/self", f"{root}/lost.jpg"}


def test_unreadable_subdirectory_is_reported_and_listing_continues(tmp_path, monkeypatch):
    write_files(tmp_path, {"closed/1.jpg": b"1", "open/2.jpg": b"2"})
    (tmp_path / "closed").chmod(0)
    tmp_path.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    source = open_source("/proc/self/cwd/" if os.geteuid() == 0 else f"{tmp_path}/")
    with contextlib.ExitStack() as stack:
        if os.geteuid() == 0:  # Root bypasses permission checks.
            os.seteuid(65534)
            stack.callback(os.seteuid, 0)
        entries, skipped_entries = list_source(source)
    assert entries.keys() == {"open/2.jpg"}
    assert skipped_entries.unreadable == {f"{source.uri}closed": "Permission denied"}


def test_non_utf8_name_is_escaped_and_readable(tmp_path):
    write_files(tmp_path, {os.fsdecode(b"caf\xe9.jpg"): b"latin", r"a\xe9.jpg": b"literal"})
    source = open_source(f"{tmp_path}/")
    contents = {name: source.read(entry.uri)[0] for name, entry in list_source(source)[0].items()}
    assert contents == {r"caf\xe9.jpg": b"latin", r"a\xe9.jpg": b"literal"}


def test_unmounted_directory_raises_service_unavailable_error(tmp_path):
    with pytest.raises(ServiceUnavailableError, match="mounted"):
        open_source(f"{tmp_path}/").read(f"{tmp_path}/a.jpg")


def test_file_over_size_limit_is_rejected(tmp_path):
    with (tmp_path / "huge.jpg").open("wb") as file:
        file.truncate(MAX_PHOTO_BYTES + 1)
    with pytest.raises(UnreadablePhotoError, match="limit of 500 MB"):
        open_source(f"{tmp_path}/").read(f"{tmp_path}/huge.jpg")


@contextlib.contextmanager
def serve_responses(*responses):
    """Yields a source backed by a stub S3 server. Each response is (status, body, declared Content-Length)."""
    pending_responses = list(responses)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, length = pending_responses.pop(0)
            self.send_response(status)
            self.send_header("Content-Length", length or len(body))
            self.send_header("ETag", '"tag"')
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield open_source("s3://stub/", f"http://127.0.0.1:{server.server_port}")
        server.shutdown()


def build_error_response(status, code):
    return status, f"<Error><Code>{code}</Code><Message>no</Message></Error>".encode(), None


COMPLETE_RESPONSE = (200, b"whole", None)
ONE_KEY_LISTING = (
    200,
    b"<ListBucketResult><Contents><Key>b.jpg</Key><Size>5</Size></Contents></ListBucketResult>",
    None,
)
ACCESS_DENIED = build_error_response(403, "AccessDenied")


def test_truncated_body_and_503_are_retried():
    with serve_responses((200, b"who", 5), build_error_response(503, "SlowDown"), COMPLETE_RESPONSE) as source:
        assert source.read("s3://stub/a.jpg") == (b"whole", "tag")


def test_body_truncated_on_every_attempt_raises_service_unavailable_error(monkeypatch):
    delays = []
    monkeypatch.setattr(S3Source._get_object_with_retries.retry, "sleep", delays.append)
    with (
        serve_responses(*[(200, b"who", 5)] * 4) as source,
        pytest.raises(ServiceUnavailableError, match="Cannot reach"),
    ):
        source.read("s3://stub/a.jpg")
    assert delays == [0, 1, 2]


@pytest.mark.parametrize(
    ("responses", "error"),
    [
        ([build_error_response(403, "InvalidObjectState")], ArchivedPhotoError),
        ([ACCESS_DENIED, ONE_KEY_LISTING, COMPLETE_RESPONSE], UnreadablePhotoError),
        ([ACCESS_DENIED, ONE_KEY_LISTING, ACCESS_DENIED], ServiceUnavailableError),
        ([build_error_response(403, "ExpiredToken")], ServiceUnavailableError),
        ([build_error_response(503, "SlowDown")] * 3, ServiceUnavailableError),
    ],
)
def test_error_response_fails_photo_only_if_specific_to_the_object(responses, error):
    with serve_responses(*responses) as source, pytest.raises(error):
        source.read("s3://stub/a.jpg")
