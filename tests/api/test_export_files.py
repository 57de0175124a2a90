"""Which files an export may replace."""

import stat

import pyarrow.parquet
import pytest

from scenetag import InvalidArgumentError, Library, ScenetagError, Settings
from tests.support.released_rows import populate_database
from tests.support.tiny_fleet import create_photo


@pytest.fixture
def api(database_url):
    populate_database(Settings(database_url=database_url), "0002")
    with Library(database_url=database_url) as library:
        library.migrate_database()
        yield library


def test_file_that_is_no_export_is_not_replaced(api, tmp_path):
    (tmp_path / "photo.jpg").write_bytes(create_photo(20, 30)[1])
    (tmp_path / "link.csv").symlink_to("photo.jpg")
    (tmp_path / "mine.csv").write_text("photo_id,note\n1,keep\n")
    (tmp_path / "mine.jsonl").write_text('{"note": "keep"}\n')
    pyarrow.parquet.write_table(pyarrow.table({"note": ["keep"]}), tmp_path / "mine.parquet")
    api.create_backup(tmp_path / "backup")
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path in contents:
        with pytest.raises(ScenetagError, match="is not an export"):
            api.export_photos(path, format="csv")
    with pytest.raises(InvalidArgumentError, match=r"no \.xlsx format"):
        api.export_photos(tmp_path / "tags.xlsx")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == contents


@pytest.mark.parametrize("name", ["tags.csv", "tags.jsonl", "tags.parquet"])
def test_earlier_export_keeps_its_mode_and_survives_a_misspelt_filter(api, tmp_path, name):
    path = tmp_path / name
    api.export_photos(path, limit=1)
    path.chmod(0o640)
    assert api.export_photos(path).written == 3
    content = path.read_bytes()
    for filters, message in (({"tags": ["dgo"]}, "tagged 'dgo'"), ({"source": "s3://typo"}, "under s3://typo/")):
        with pytest.raises(ScenetagError, match=f"{message}.*is unchanged"):
            api.export_photos(path, **filters)
    assert path.read_bytes() == content
    assert api.export_photos(path, since="2999").written == 0
    assert api.export_photos(path).written == 3
    assert (stat.S_IMODE(path.stat().st_mode), [*tmp_path.iterdir()]) == (0o640, [path])
