"""An object that the store refuses, or a photo on which a model raises, fails alone. An outage fails none."""

import pytest

from scenetag import ServiceUnavailableError, Tagger
from tests.support.samples import upload_files, write_files
from tests.support.tiny_fleet import create_photo, create_photos
from tests.support.tiny_library import DeterministicEngine, fetch_rows, get_statuses, open_tiny_library
from tests.support.tiny_model import RAISING_WIDTH, TINY_COMPONENTS

PHOTO = create_photo(100, 20)[1]


@pytest.mark.parametrize(
    ("status", "code"), [(400, "KMS.DisabledException"), (400, "InvalidRequest"), (403, "AccessDenied"), (451, "Other")]
)
def test_refused_objects_fail_alone_even_if_no_probed_key_is_readable(tiny_library, s3, bucket, proxy, status, code):
    # The probe samples a few keys, from the last one, and misses the readable one.
    refused = {f"{index:02}-refused.jpg": PHOTO for index in range(19)} | {"z-refused.jpg": PHOTO}
    upload_files(s3, bucket, refused | {"readable.jpg": PHOTO})
    proxy.refusals["-refused"] = (status, code)
    summary = tiny_library.tag_source(f"s3://{bucket}", endpoint_url=proxy.url)
    assert (summary.tagged, summary.failed, summary.pending) == (1, 20, 0)


def test_denied_object_fails_in_a_later_run_that_reads_no_other_new_photo(tiny_library, s3, bucket, proxy):
    upload_files(s3, bucket, {"readable.jpg": PHOTO})
    tiny_library.tag_source(f"s3://{bucket}", endpoint_url=proxy.url)
    upload_files(s3, bucket, {f"{index:02}-refused.jpg": PHOTO for index in range(19)} | {"z-refused.jpg": PHOTO})
    proxy.refusals["-refused"] = (403, "AccessDenied")
    assert tiny_library.tag_source(f"s3://{bucket}", endpoint_url=proxy.url).failed == 20


@pytest.mark.parametrize(
    "code", ["AccessDenied", "ExpiredToken", "KMS.AccessDeniedException", "KMS.ThrottlingException", "Other"]
)
def test_credentials_that_can_read_no_object_fail_no_photo(tiny_library, s3, bucket, proxy, code):
    upload_files(s3, bucket, create_photos(6))
    proxy.refusals[".jpg"] = (403, code)
    with pytest.raises(ServiceUnavailableError, match=code):
        tiny_library.tag_source(f"s3://{bucket}", endpoint_url=proxy.url)
    assert set(get_statuses(tiny_library, "").values()) == {"pending"}
    proxy.refusals.clear()
    assert tiny_library.tag_source(f"s3://{bucket}", endpoint_url=proxy.url).tagged == 6


def test_bucket_on_aws_is_not_listed_or_read_at_another_endpoint(fleet, tiny_library, s3, bucket, proxy, monkeypatch):
    upload_files(s3, bucket, create_photos(2))
    fleet.enqueue_source(f"s3://{bucket}/", s3.url)
    fetch_rows(tiny_library, "UPDATE ledger.sources SET endpoint = NULL, scan_wanted = true")
    s3.client().delete_object(Bucket=bucket, Key="100x20.jpg")
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
    fleet.start("worker")
    for result in (tiny_library.run_backfill(), tiny_library.preview_backfill()):
        assert "is known at AWS" in result.errors[0]
    fleet.wait_for_problem("is known at AWS")
    assert (fleet.count_files("status = 'pending'"), proxy.reads) == (2, {})
    assert fleet.fetch_rows("SELECT endpoint FROM ledger.sources") == [(None,)]


def test_photo_on_which_a_model_raises_fails_alone(tiny_library, tmp_path):
    name, content = create_photo(RAISING_WIDTH, 20)
    root = write_files(tmp_path / "photos", create_photos(3) | {name: content})
    assert tiny_library.tag_source(root).tagged == 3
    assert tiny_library.get_photo(root / name).error.startswith("a model raised ValueError on this photo")
    with Tagger(components=TINY_COMPONENTS) as tagger:
        failed, tagged = tagger.tag_photos([content, PHOTO])
    assert "ValueError" in str(failed.error) and tagged.tags


def test_model_that_raises_on_every_input_fails_no_photo(database_url, tmp_path):
    class BrokenEngine(DeterministicEngine):
        def run_models(self, photos):
            raise RuntimeError("CUDA error")

    with open_tiny_library(database_url, BrokenEngine) as library:
        with pytest.raises(RuntimeError, match="CUDA"):
            library.tag_source(write_files(tmp_path / "photos", create_photos(2)))
        assert fetch_rows(library, "SELECT status, attempts FROM ledger.files") == [("pending", 0)] * 2
