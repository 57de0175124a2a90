from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic import command
from alembic.script import ScriptDirectory
from sqlalchemy import inspect, text

from scenetag.pipeline.db.connections import REVISION_TABLE, SCHEMA_REVISION, open_database
from scenetag.pipeline.db.migration import build_alembic_config
from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.settings import Settings

CONTRACT = {
    "photos": "id uri status error width height taken_local taken_at latitude longitude camera sha256",
    "tags": "photo_id uri kind tag score",
    "distinct_tags": "photo_id uri kind tag score",
    "vocabulary": "tag parent",
    "tag_synonyms": "synonym tag",
    "tag_groups": "photo_id uri kind tag score",
    "scenes": "photo_id uri rank category score",
    "detections": "photo_id uri label score votes x0 y0 x1 y1",
    "embeddings": "photo_id uri model embedding",
}


def test_the_migrations_and_the_declared_tables_agree(database):
    with database.open_transaction() as connection:
        config = build_alembic_config(connection)
        command.check(config)
    assert ScriptDirectory.from_config(config).get_current_head() == SCHEMA_REVISION


@pytest.mark.parametrize("relation", CONTRACT)
def test_each_relation_has_its_columns_commented_and_documented(database, relation, pytestconfig):
    columns = inspect(database.engine).get_columns(relation)
    assert {column["name"] for column in columns} >= set(CONTRACT[relation].split())
    assert all(column["comment"] for column in columns)
    page = (pytestconfig.rootpath / "docs/schema.md").read_text()
    assert [column["name"] for column in columns if f"`{column['name']}`" not in page] == []


def test_an_empty_database_is_changed_only_on_request(external):
    assert "scenetag migrate" in external.run_expecting_error("tags")
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(external, ["migrate"] * 3))
    assert external.json("tags") == []


def test_a_newer_schema_is_refused(database, database_url):
    with database.open_transaction() as connection:
        connection.execute(text(f"UPDATE {REVISION_TABLE} SET version_num = '9999'"))
    with pytest.raises(ScenetagError, match="newer than this scenetag"):
        open_database(Settings(database_url=database_url), upgrade=True).__enter__()
