"""`Library`, in this process with the tiny model, which tags a photo with its size."""

import io
import json
import os
from datetime import date

import pytest

import scenetag
from scenetag import InvalidArgumentError, Library, ScenetagError, ServiceUnavailableError, Settings
from scenetag.pipeline.ingest.broker import Broker
from tests.support.samples import write_files
from tests.support.servers import find_free_port
from tests.support.tiny_fleet import create_photo


@pytest.fixture
def photos(tmp_path):
    files = dict([create_photo(20, 30), create_photo(40, 50)])
    return write_files(tmp_path / "photos", files | {"copy.jpg": files["20x30.jpg"], "broken.jpg": b""})


@pytest.fixture
def api(database_url, tiny_components):
    with Library(database_url=database_url, components=tiny_components, threads=1) as library:
        yield library


def get_names(matches):
    return sorted(os.path.basename(match.uri) for match in matches)


def test_tagging_returns_a_summary_and_reports_progress_without_printing(api, photos, capfd):
    events, policy = [], os.sched_getscheduler(0)
    api.on_progress = events.append
    summary = api.tag_source(photos)
    assert (summary.source, summary.newly_tagged, summary.newly_failed) == (f"{photos}/", 3, 1)
    assert {(event.description, event.completed, event.total) for event in events if event.finished} >= {
        ("Scanning files", 4, None),
        ("Tagging on cpu", 4, 4),
    }
    assert capfd.readouterr() == ("", "")
    assert os.sched_getscheduler(0) == policy

    status = api.get_status()
    assert status.sources[0].by_model["objects"] == {"done": 3, "pending": 0, "failed": 1}
    assert status.failures[0].example == str(photos / "broken.jpg")
    assert api.get_photo(photos / "broken.jpg").width is None
    assert api.retry_failed_photos(photos) == api.get_status().photos["pending"] == 1
    assert api.forget_photos(photos, dry_run=True) == 4
    assert api.forget_photos(only_deleted=True) == 0
    assert api.forget_photos(photos) == 4
    assert api.get_status().sources == api.count_tags() == []


def test_search_facets_duplicates_export_and_teach_take_the_same_filters(api, photos):
    api.tag_source(photos)
    matches = api.search_photos(tags="20x30", source=photos)
    assert get_names(matches) == get_names(api.find_duplicates()) == ["20x30.jpg", "copy.jpg"]
    assert api.get_photo(matches[0].photo_id) == api.get_photo(matches[0].uri)
    assert get_names(api.search_photos(like=photos / "copy.jpg", limit=1)) == ["20x30.jpg"]
    assert api.search_photos(since=date(2023, 6, 21)) == api.search_photos(near=(60.17, 24.94), within_km=5) == []
    assert "Did you mean '20x30'" in api.search_photos(tags=["20x31"]).notes[0]
    assert api.count_facets(not_tags=["20x30"]).photos == 1

    examples = [photos / "40x50.jpg"]
    assert not api.teach_tag("large", examples=examples, dry_run=True).applied
    assert not api.teach_tag("large", examples=examples, confirm=lambda preview: False).applied
    assert api.list_custom_tags() == []
    assert api.teach_tag("large", examples=examples, threshold=0.9).photos == 1
    stream = io.StringIO()
    assert api.export_photos(stream, format="jsonl", tags=["large"]).written == 1
    assert json.loads(stream.getvalue())["uri"] == str(examples[0])
    api.remove_custom_tag("large")
    assert api.search_photos(tags=["large"]) == []
    for photo in (999, photos / "absent.jpg"):
        with pytest.raises(scenetag.PhotoNotFoundError):
            api.get_photo(photo)


def test_backfill_returns_an_unavailable_source_as_an_error_and_tags_the_others(api, photos, tmp_path):
    (tmp_path / "disk").mkdir()
    for source in (tmp_path / "disk", photos):
        api.tag_source(source)
    (tmp_path / "disk").rmdir()
    write_files(photos, dict([create_photo(60, 70)]))
    assert [preview.new for preview in api.preview_backfill().sources] == [1]
    result = api.run_backfill()
    assert [summary.newly_tagged for summary in result.sources] == [1]
    assert ["disk/: No such file" in error for error in result.errors] == [True]
    assert api.run_backfill(only_problems=True).sources == []


def test_enqueue_leaves_the_photos_to_workers(database_url, broker, photos):
    with Library(database_url=database_url, broker_url=broker.url) as library:
        summary = library.enqueue_source(photos, models=["objects"])
    assert (summary.queued, summary.pending, summary.models) == (True, 4, ["objects"])
    assert Broker(library.settings).count_queued_messages() == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda library: library.tag_source(".", models=["faces"]),
        lambda library: library.run_backfill(limit=0),
        lambda library: library.schedule_backfills("nightly", print),
        lambda library: library.search_photos("a dog", like=1),
        lambda library: library.search_photos(since="June"),
        lambda library: library.export_photos("photos.csv", format="xlsx"),
        lambda library: library.export_photos(io.StringIO(), format="parquet"),
        lambda library: library.export_photos("photos.csv", embeddings=True),
        lambda library: library.teach_tag("boat"),
        lambda library: library.teach_tag("boat", text="a boat", examples=["boat.jpg"]),
        lambda library: library.forget_photos(),
    ],
)
def test_invalid_arguments_are_refused_before_connecting(call):
    library = Library(database_url=f"postgresql://127.0.0.1:{find_free_port()}/photos")
    with pytest.raises(InvalidArgumentError):
        call(library)
    with pytest.raises(ServiceUnavailableError):
        library.get_status()


def test_misspelt_filter_is_refused(api):
    with pytest.raises(TypeError, match="'tag'"):
        api.search_photos(tag=["dog"])


def test_keyword_settings_override_a_settings_object_which_overrides_the_environment(monkeypatch):
    monkeypatch.setenv("SCENETAG_THREADS", "3")
    monkeypatch.setenv("SCENETAG_DEVICE", "cuda")
    settings = Library(Settings(device="cpu", lease_seconds=5, broker_url="redis://a"), lease_seconds=7).settings
    assert (settings.threads, settings.device, settings.lease_seconds) == (3, "cpu", 7)
    assert settings.broker_url.get_secret_value() == "redis://a"
    with pytest.raises(ScenetagError, match="DATABSE_URL"):
        Library(databse_url="postgresql://localhost/photos")
