"""Derivations run when a batch is stored and when a refresh finds them stale, with equal results."""

from dataclasses import replace

import pytest
from sqlalchemy import text

from scenetag import Library, Tagger
from scenetag.pipeline.ledger import derived_tags
from scenetag.pipeline.tags.derivations import Derivation, DerivedTags
from tests.support.samples import write_files
from tests.support.tiny_fleet import create_photos
from tests.support.tiny_model import TINY_COMPONENTS, InProcessDecoders, create_tiny_registry

PHOTO_COUNT = 5


class RecordingDerivation:
    """Tags each content with `version` and a description of its inputs, and counts the contents."""

    def __init__(self, kind, version="1", **models):
        self.content_count = 0
        self.derivation = Derivation(name=kind, version=version, kind=kind, derive=self.derive_tags, **models)

    def derive_tags(self, batch, configuration):
        self.content_count += len(batch)
        return [DerivedTags({self.describe_inputs(outputs): 1.0}) for outputs in batch]

    def describe_inputs(self, outputs):
        sizes = [len(outputs.embeddings[model]) for model in sorted(outputs.embeddings)]
        return f"v{self.derivation.version} {sizes} {[box.label for box in outputs.detections[1:3]]}"


class RaisingDerivation(RecordingDerivation):
    """Raises on the photo 100x20, and gives a NaN score to 100x21."""

    def derive_tags(self, batch, configuration):
        labels = [outputs.detections[0].label for outputs in batch]
        if "100x20" in labels:
            raise ValueError("unexpected label")
        return [DerivedTags({"derived": float("nan") if label == "100x21" else 1.0}) for label in labels]


class FailingDecoders(InProcessDecoders):
    def decode(self, content, sides):
        pytest.fail("A photo was decoded.")


@pytest.fixture
def photos(tmp_path):
    return write_files(tmp_path / "photos", create_photos(PHOTO_COUNT))


@pytest.fixture
def build_components():
    def build_components(*recorders, **components):
        def create_registry(settings):
            registry = create_tiny_registry(settings)
            derivations = tuple(recorder.derivation for recorder in recorders)
            registry.versions.update({derivation.name: derivation.version for derivation in derivations})
            registry.catalog = replace(registry.catalog, derivations=registry.catalog.derivations + derivations)
            return registry

        return replace(TINY_COMPONENTS, create_registry=create_registry, **components)

    return build_components


@pytest.fixture
def open_library(database_url, build_components):
    def open_library(*recorders, **components):
        return Library(database_url=database_url, components=build_components(*recorders, **components))

    return open_library


def count_tags(library, kind):
    with library.get_database().open_transaction() as connection:
        query = text("SELECT tag, count(*) FROM tags WHERE kind = :kind GROUP BY tag")
        return dict(connection.execute(query, {"kind": kind}).all())


def test_backfill_applies_only_new_and_changed_derivations_without_decoding(open_library, photos, monkeypatch):
    monkeypatch.setattr(derived_tags, "REFRESH_CHUNK_SIZE", 2)
    unchanged = RecordingDerivation("other", required_models=("objects",))
    with open_library(unchanged) as library:
        library.tag_source(photos)
    for version in ("1", "2"):
        added = RecordingDerivation("keyword", version, required_models=("search",))
        with open_library(unchanged, added, create_decoders=FailingDecoders) as library:
            library.run_backfill()
            library.run_backfill()
            assert count_tags(library, "keyword") == {f"v{version} [768] []": PHOTO_COUNT}
        assert added.content_count == unchanged.content_count == PHOTO_COUNT


@pytest.mark.parametrize("order", [("objects", "search"), ("search", "objects")], ids="-".join)
def test_tags_do_not_depend_on_the_order_of_models(open_library, photos, order):
    verified = RecordingDerivation("verified", required_models=("objects",), optional_models=("search",))
    with open_library(verified) as library:
        library.tag_source(photos, models=order[:1])
        expected = {"v1 [] ['dog', 'person']": PHOTO_COUNT} if order[0] == "objects" else {}
        assert count_tags(library, "verified") == expected
        library.tag_source(photos, models=order)
        assert count_tags(library, "verified") == {"v1 [768] ['dog', 'person']": PHOTO_COUNT}
        derived_count = verified.content_count
        library.tag_source(photos, models=[*order, "scenes"])
    assert verified.content_count == derived_count


def test_outputs_stored_without_a_derivation_installed_make_it_stale(open_library, photos):
    verified = RecordingDerivation("verified", required_models=("objects",), optional_models=("search",))
    with open_library(verified) as library, open_library() as library_without_derivation:
        library.tag_source(photos, models=["objects"])
        library_without_derivation.tag_source(photos, models=["objects", "search"])
        library.run_backfill()
        assert count_tags(library, "verified") == {"v1 [768] ['dog', 'person']": PHOTO_COUNT}


def test_refreshed_tags_equal_the_stored_tags_and_those_of_tagger(open_library, photos):
    query = text("""
        SELECT uri, kind, tag, round(score::numeric, 3) FROM tags
        UNION ALL SELECT uri, kind, tag, round(score::numeric, 3) FROM tag_groups
        UNION ALL SELECT uri, rank::text, category, 0 FROM scenes ORDER BY 1, 2, 3""")
    with open_library() as library, Tagger(components=TINY_COMPONENTS) as tagger:
        library.tag_source(photos)
        with library.get_database().open_transaction() as connection:
            stored = connection.execute(query).all()
            for table in ("tags", "tag_groups", "scenes"):
                connection.execute(text(f"DELETE FROM ledger.{table}"))
            connection.execute(text("UPDATE ledger.contents SET derivations = '{}'"))
        library.run_backfill()
        with library.get_database().open_transaction() as connection:
            assert connection.execute(query).all() == stored
        (result,) = tagger.tag_photos([photos / "100x20.jpg"])
    object_tags = {tag.name for tag in result.tags if tag.kind == "object"}
    assert object_tags == {"dog", "100x20"}
    assert {row.tag for row in stored if row[:2] == (f"{photos}/100x20.jpg", "object")} == object_tags | {"animal"}


@pytest.mark.parametrize("is_refresh", [False, True], ids=["new batch", "refresh"])
def test_photo_on_which_a_derivation_raises_fails_alone(open_library, build_components, photos, is_refresh):
    if is_refresh:
        with open_library() as library:
            library.tag_source(photos)
    raising = RaisingDerivation("other", required_models=("objects",))
    with open_library(raising) as library:
        summary = library.tag_source(photos)
        assert (summary.tagged, summary.newly_failed, summary.pending) == (PHOTO_COUNT - 2, 2, 0)
        assert count_tags(library, "other") == {"derived": PHOTO_COUNT - 2}
        photo = library.get_photo(photos / "100x20.jpg")
        assert "'other' raised ValueError" in photo.error and "dog" in {tag.name for tag in photo.tags}
        assert library.run_backfill().sources[0].newly_failed == 0
    with Tagger(components=build_components(raising)) as tagger:
        results = tagger.tag_photos(sorted(photos.iterdir())[:3])
    assert [bool(result.error) for result in results] == [True, True, False]


def test_derivation_that_raises_on_every_input_fails_no_photo(open_library, photos):
    broken = RecordingDerivation("other", required_models=("objects",))
    broken.derivation = replace(broken.derivation, derive=lambda batch, _: 1 / 0)
    with open_library(broken) as library:
        with pytest.raises(ZeroDivisionError):
            library.tag_source(photos)
        assert library.get_status().photos["pending"] == PHOTO_COUNT
