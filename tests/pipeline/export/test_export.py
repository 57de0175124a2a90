import csv
import io
import json
import os
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scenetag.pipeline.atomic_files import write_atomically
from scenetag.pipeline.export.rows import stream_photos
from scenetag.pipeline.export.xmp import build_sidecar_path, find_common_root, render_sidecar, write_sidecars
from scenetag.pipeline.search.query import Query
from scenetag.pipeline.spreadsheets import escape_formula
from tests.support.samples import write_files
from tests.support.servers import PROGRAMS
from tests.support.tagged_library import HOSTILE_CAMERA, HOSTILE_NAME, execute_sql, get_file_names, get_text_embedder

pytest_plugins = ["tests.support.tagged_library"]


def build_photo(uri, *tags):
    return {"uri": uri, "tags": [{"kind": "custom", "tag": tag} for tag in tags], "groups": []}


def test_csv_has_one_row_per_photo_and_no_formula(library):
    rows = list(csv.DictReader(io.StringIO(library("export", "--format", "csv").stdout)))
    assert len(rows) == 7
    row = rows[get_file_names(rows).index(HOSTILE_NAME)]
    assert row["camera"] == f"'{HOSTILE_CAMERA}"
    assert float(row["latitude"]) == pytest.approx(-33.85)
    assert "motorcycle" in row["object_tags"].split("|")


@given(st.text(" \t\r\n=+-@a1'\""))
def test_escaped_cell_preserves_text_and_is_no_formula(text):
    cell = escape_formula(text)
    assert cell in (text, f"'{text}")
    assert not cell.lstrip().startswith(tuple("=+-@"))


def test_jsonl_applies_filters_and_matches_show(library):
    library("export", "--out", "bikes.jsonl", "--tag", "vehicle", "--since", "2023")
    (photo,) = map(json.loads, (library.directory / "bikes.jsonl").read_text().splitlines())
    shown = library.json("show", photo["uri"])
    assert photo.keys() - shown.keys() == {"photo_id", "score"}
    assert all(photo[name] == shown[name] for name in photo.keys() & shown.keys())


def test_export_by_text_holds_only_the_matches(library):
    with stream_photos(library.database, Query(embedding=get_text_embedder().embed_text("a tabby cat"))) as (photos, _):
        assert sorted(get_file_names(photos)) == ["cat.png", "猫.png"]


def test_parquet_contains_stored_embeddings(library):
    assert library.json("export", "--format", "parquet", "--embeddings", "--out", "all.pq") == {"written": 7}
    photos = {row["uri"]: row for row in pyarrow.parquet.read_table(library.directory / "all.pq").to_pylist()}
    stored = execute_sql(library.database, "SELECT uri, model, version, embedding::real[] FROM embeddings")
    assert len(stored) == 14
    for row in stored:
        np.testing.assert_allclose(photos[row["uri"]][f"{row['model']}_embedding"], row["embedding"], rtol=1e-6)
        assert photos[row["uri"]][f"{row['model']}_version"] == row["version"]
    assert photos[str(library.photos / "cat.png")]["detections"][0]["label"] == "cat"


def test_failed_export_leaves_the_earlier_file(tmp_path):
    write_files(tmp_path, {"out.csv": b"earlier"})
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "out.csv") as partial:
        partial.write_bytes(b"half")
        raise KeyboardInterrupt
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


def run_exiftool(*arguments):
    environment = {**os.environ, "PATH": f"{PROGRAMS / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(["exiftool", *arguments], env=environment, check=True, capture_output=True).stdout


def test_exiftool_reads_sidecars_and_modified_sidecar_is_skipped(library):
    out = write_files(library.directory / "out", {"coffee.png.xmp": b"another program's"})
    assert library.json("export", "--format", "xmp", "--out", out) == {"written": 6, "skipped": 1}
    assert (out / "coffee.png.xmp").read_bytes() == b"another program's"
    cat = out / "copies/猫.png.xmp"
    (read,) = json.loads(
        run_exiftool("-json", "-struct", "-validate", "-Subject", "-HierarchicalSubject", "-TagsList", cat)
    )
    assert read["Validate"] == "OK"
    assert {"cat", "animal"} <= set(read["Subject"])
    assert {"Objects|cat", "Groups|animal"} <= set(read["HierarchicalSubject"])
    assert "Objects/cat" in read["TagsList"]

    run_exiftool("-overwrite_original", "-Rating=5", cat)
    edited = cat.read_bytes()
    execute_sql(library.database, "UPDATE ledger.tags SET tag = 'feline' WHERE tag = 'cat'")
    assert library.json("export", "--format", "xmp", "--out", out) == {"written": 5, "skipped": 2}
    assert cat.read_bytes() == edited
    assert b"Objects|feline" in (out / "cat.png.xmp").read_bytes()


@given(st.text(st.characters(codec="utf-8"), min_size=1))
def test_any_tag_gives_well_formed_xmp(tag):
    flat = ElementTree.fromstring(render_sidecar(build_photo("", tag))).find(".//{*}subject//{*}li").text
    assert flat == tag or not tag.isprintable()


@given(st.lists(st.sampled_from(["..", ".", "", "a", "...", "b.jpg"]), min_size=1), st.booleans())
def test_sidecar_path_stays_inside_output_directory(parts, replace_suffix):
    for root in ("s3://bucket/", ""):
        path = build_sidecar_path("s3://bucket/" + "/".join(parts), root, replace_suffix=replace_suffix)
        assert not path.is_absolute()
        assert ".." not in path.parts


def test_sidecars_of_different_sources_have_distinct_paths():
    root = find_common_root(["/photos/2023/", "/photos/2024/"])
    assert build_sidecar_path("/photos/2023/a.cr2", root, replace_suffix=True) == Path("2023/a.xmp")
    root = find_common_root(["/photos/", "s3://photos/"])
    assert build_sidecar_path("s3://photos/a.jpg", root, replace_suffix=False) == Path("s3/photos/a.jpg.xmp")


def test_symlinks_and_invalid_paths_are_skipped(tmp_path):
    out = write_files(tmp_path / "out", {"file": b""})
    (out / "linked").symlink_to(tmp_path)
    (out / "dangling.xmp").symlink_to(tmp_path / "elsewhere")
    photos = [build_photo(f"/{name}", "dog") for name in ("linked/a", "dangling", "file/a/b", "x" * 300, "fine")]
    report = write_sidecars(photos, out, "/", replace_suffix=False)
    assert (report.written, report.skipped) == (1, 4)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
