"""Keywords, their vocabulary and the tag mapping, from tagging to every output."""

import csv
import io
import json
import shutil
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from scenetag import InvalidArgumentError, Library, ScenetagError
from scenetag.cli import app
from scenetag.cli.library import selected_components
from scenetag.cli.summary import print_summary
from scenetag.web.pages import render_page
from scenetag.web.responses import PhotoDetails
from tests.support.samples import write_files
from tests.support.tagged_library import execute_sql
from tests.support.tiny_fleet import create_photos
from tests.support.tiny_keywords import KEYWORDS, build_components

PHOTO_COUNT = 3
VOCABULARY_ROWS = {
    ("animal", None),
    ("pet", None),
    ("kite", None),
    ("mammal", "animal"),
    ("dog", "mammal"),
    ("dog", "pet"),
    ("beagle", "dog"),
}


@pytest.fixture
def photos(tmp_path):
    return write_files(tmp_path / "photos", create_photos(PHOTO_COUNT))


@pytest.fixture
def library(database_url, photos):
    with Library(database_url=database_url, components=build_components()) as library:
        library.summary = library.tag_source(photos)
        yield library


@pytest.fixture
def run_command(database_url):
    def run_command(*arguments, exit_code=0):
        result = CliRunner().invoke(app, [*map(str, arguments)], env={"SCENETAG_DATABASE_URL": database_url})
        assert result.exit_code == exit_code, result.output
        return result.stdout

    token = selected_components.set(build_components())
    yield run_command
    selected_components.reset(token)


def select_rows(library, query):
    return sorted((tuple(row.values()) for row in execute_sql(library.get_database(), query)), key=repr)


def read_vocabulary_view(library):
    rows = select_rows(library, "SELECT * FROM vocabulary")
    assert len(rows) == len(set(rows))
    return set(rows)


def count_matches(library, tag):
    return len(library.search_photos(tags=[tag]))


def test_vocabulary_view_follows_the_adopted_version(library, database_url):
    assert read_vocabulary_view(library) == VOCABULARY_ROWS
    assert select_rows(library, "SELECT * FROM tag_synonyms") == [("doggy", "dog")]
    with Library(database_url=database_url, components=build_components("2", {"pet": (), "dog": ("pet",)})) as newer:
        newer.run_backfill()
    assert read_vocabulary_view(library) == {("pet", None), ("dog", "pet")}


def test_tag_of_two_kinds_is_listed_and_counted_once(library, photos, run_command, capsys):
    assert select_rows(library, "SELECT DISTINCT kind FROM tags WHERE tag = 'dog'") == [("keyword",), ("object",)]
    for counts in (library.count_tags(), library.count_facets().tags, library.summary.top_tags):
        assert [dict(row) for row in counts if row.tag == "dog"] == [{"tag": "dog", "kind": "object", "photos": 3}]
        assert [row.photos for row in counts if row.tag == "animal"] == [PHOTO_COUNT]
    assert [count_matches(library, tag) for tag in ("dog", "Doggy", "mammal", "animal")] == [PHOTO_COUNT] * 4
    assert library.search_photos(not_tags=["doggy"]) == []
    assert select_rows(library, "SELECT kind FROM distinct_tags WHERE tag = 'dog'") == [("keyword",)] * PHOTO_COUNT

    shown = run_command("show", photos / "100x20.jpg").partition("\nScenes")[0].split()
    assert (shown.count("dog"), shown.count("animal")) == (1, 1)
    page = render_page("photo", photo=PhotoDetails(**dict(library.get_photo(photos / "100x20.jpg")), similar=[]))
    assert (page.body.count(b'href="/?tag=dog"'), page.body.count(b'href="/?tag=animal"')) == (1, 1)

    dog_counts = [row for row in library.summary.top_tags if row.tag == "dog"]
    print_summary(library.summary.model_copy(update={"top_tags": dog_counts}))
    suggested_query = capsys.readouterr().out.split('"')[-2]
    assert len(select_rows(library, suggested_query)) == PHOTO_COUNT


def test_exports_hold_keywords_and_their_hierarchy(library, tmp_path):
    library.export_photos(stream := io.StringIO())
    header, row, *_ = csv.reader(io.StringIO(stream.getvalue()))
    assert header[-5:] == ["scene_tags", "object_tags", "custom_tags", "groups", "keyword_tags"]
    assert row[-1].split("|") == [*KEYWORDS]

    library.export_photos(tmp_path / "out", format="xmp")
    sidecar = ElementTree.parse(tmp_path / "out/100x20.jpg.xmp")
    flat, lightroom, digikam = (
        [item.text for item in sidecar.iterfind(f".//{{*}}{name}//{{*}}li")]
        for name in ("subject", "hierarchicalSubject", "TagsList")
    )
    assert [flat.count(tag) for tag in KEYWORDS] == [1] * len(KEYWORDS)
    assert {path for path in lightroom if "Keywords" in path} == {"Keywords|animal|mammal|dog|beagle", "Keywords|pet"}
    assert {"Keywords/animal/mammal/dog/beagle", "Objects/dog"} <= set(digikam)


def test_disabled_tag_leaves_every_kind_and_new_photos_until_it_is_restored(library, photos, tmp_path, database_url):
    all_rows = "SELECT uri, kind, tag FROM tags UNION ALL SELECT uri, kind, tag FROM tag_groups"
    original_rows = select_rows(library, all_rows)
    shutil.move(photos, tmp_path / "moved")
    result = library.update_tag_mapping({"Dog": None, "animal": None})
    assert (result.disabled_tags, result.refreshed_photos) == (2, PHOTO_COUNT)
    assert select_rows(library, all_rows) == [row for row in original_rows if row[2] not in ("dog", "animal")]
    assert {row.tag for row in library.count_facets().tags} & {"dog", "animal", "beagle"} == {"beagle"}
    assert "is disabled" in library.search_photos(tags=["dog"]).notes[0]
    assert {row for row in read_vocabulary_view(library) if row[1]} == {("beagle", "mammal"), ("beagle", "pet")}

    library.set_tag_mapping(None)
    assert select_rows(library, all_rows) == original_rows
    assert read_vocabulary_view(library) == VOCABULARY_ROWS

    library.update_tag_mapping({"dog": None})
    with Library(database_url=database_url, components=build_components()) as other_process:
        other_process.tag_source(write_files(tmp_path / "more", create_photos(PHOTO_COUNT + 1)))
    assert (count_matches(library, "dog"), count_matches(library, "beagle")) == (0, 2 * PHOTO_COUNT + 1)


def test_renamed_tag_keeps_its_hierarchy_and_is_found_by_its_old_names(library, run_command, tmp_path):
    run_command("tag-mapping", "--rename", "dog", "hound", "--disable", "kite")
    kinds = select_rows(library, "SELECT DISTINCT kind, tag FROM tags WHERE tag IN ('dog', 'hound')")
    assert kinds == [("keyword", "hound"), ("object", "hound")]
    assert {("hound", "mammal"), ("beagle", "hound")} <= read_vocabulary_view(library)
    assert [count_matches(library, tag) for tag in ("hound", "dog", "doggy")] == [PHOTO_COUNT] * 3
    with pytest.raises(ScenetagError, match="'hound' is another name of the tag 'dog'"):
        library.update_tag_mapping({"hound": None})

    (tmp_path / "tags.csv").write_text(run_command("tag-mapping"))
    run_command("tag-mapping", "--restore", "Dog")
    assert json.loads(run_command("tag-mapping", "--json")) == [{"tag": "kite", "new_tag": None}]
    run_command("tag-mapping", tmp_path / "tags.csv")
    assert library.get_tag_mapping() == {"dog": "hound", "kite": None}
    run_command("tag-mapping", "--reset", "--disable", "dog", exit_code=2)


def test_invalid_change_is_refused_whole(library):
    execute_sql(library.get_database(), "INSERT INTO ledger.taught_tags (tag) VALUES ('Rex'), ('kite')")
    for tag, message in (("beagel", "Did you mean 'beagle'"), ("doggy", "Write 'dog'"), ("rex", "teach --remove")):
        with pytest.raises(ScenetagError, match=message):
            library.update_tag_mapping({"pet": None, tag: None})
    with pytest.raises(InvalidArgumentError, match="printable"):
        library.update_tag_mapping({"dog": "a|b"})
    assert library.get_tag_mapping() == {}
    assert "taught tag 'kite' is unchanged" in library.update_tag_mapping({"kite": None}).notes[0]


def test_mapping_applies_to_photos_whose_embeddings_are_outdated(library):
    execute_sql(library.get_database(), """UPDATE ledger.contents SET versions = versions || '{"search": "old"}'""")
    library.update_tag_mapping({"dog": None, "beagle": "hound"})
    assert (count_matches(library, "dog"), count_matches(library, "hound")) == (0, PHOTO_COUNT)
