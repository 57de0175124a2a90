"""What the commands print, above all when something is wrong."""

import pytest

from tests.support.samples import write_files
from tests.support.servers import DATABASE_PASSWORD, find_free_port


def test_a_missing_directory_is_named(external):
    assert "nowhere/: No such file or directory. Check" in external.run_expecting_error("run", "nowhere")
    assert external.json("status")["sources"] == []


def test_a_missing_bucket_wrong_credentials_and_a_dead_store_get_distinct_messages(external, s3, bucket):
    external.environment["AWS_ENDPOINT_URL"] = s3.url
    assert "NoSuchBucket" in external.run_expecting_error("run", "s3://no-such-bucket")
    wrong = external.run_expecting_error("run", f"s3://{bucket}", AWS_SECRET_ACCESS_KEY="hunter2")
    assert "AWS_SECRET_ACCESS_KEY" in wrong
    assert "hunter2" not in wrong
    assert "Cannot reach" in external.run_expecting_error(
        "run", f"s3://{bucket}", AWS_ENDPOINT_URL=f"http://127.0.0.1:{find_free_port()}"
    )


def test_unreachable_database_is_named_without_its_password(external, database_url):
    for url in (
        f"postgresql://me:hunter2@127.0.0.1:{find_free_port()}/photos",
        database_url.replace(DATABASE_PASSWORD, "hunter2"),
        "postgresql://me:a@hunter2@127.0.0.1/photos",
        "hunter2",
    ):
        line = external.run_expecting_error("status", SCENETAG_DATABASE_URL=url)
        assert "SCENETAG_DATABASE_URL" in line
        assert "hunter2" not in line


@pytest.mark.parametrize("command", [["enqueue", "."], ["worker"]])
def test_unreachable_broker_is_named_without_its_password(external, command):
    assert "SCENETAG_BROKER_URL must name" in external.run_expecting_error(*command)
    line = external.run_expecting_error(
        *command, SCENETAG_BROKER_URL=f"redis://:hunter2@127.0.0.1:{find_free_port()}/0"
    )
    assert "Cannot reach the broker" in line
    assert "hunter2" not in line


def test_missing_backbones_fail_no_photo(external):
    write_files(external.directory, {"photos/a.jpg": b"a"})
    line = external.run_expecting_error("run", "photos", SCENETAG_TRUNKS_DIR="trunks", SCENETAG_CACHE="cache")
    assert "model.safetensors of facebook/detr-resnet-50" in line
    assert external.sql("select status from photos") == [{"status": "pending"}]


def test_invalid_setting_is_named_and_a_usage_error_exits_with_2(external):
    assert "SCENETAG_LEASE_SECONDS" in external.run_expecting_error("status", SCENETAG_LEASE_SECONDS="soon")
    assert "scenes,objects,search" in external("run", ".", "--models", "faces", status=2).stderr


def test_sql_is_sent_verbatim_and_its_json_keeps_numbers(external, database):
    query = """-- a = b
        select '100%s :name' as text, 1.5 as exact, 2::bigint as n, 3 as n, 'NaN'::float as nan,
        '[1,2]'::vector as vector, timestamp '2020-01-02 03:04:05' as time"""
    assert external.sql(query) == [
        {
            "text": "100%s :name",
            "exact": 1.5,
            "n": 2,
            "n_2": 3,
            "nan": None,
            "vector": [1, 2],
            "time": "2020-01-02T03:04:05",
        }
    ]
    assert external.sql("select * from tags") == []
    assert 'relation "tagz" does not exist' in external.run_expecting_error("sql", "select * from tagz")


def test_a_table_shows_control_characters_as_text(external, database):
    assert external("sql", r"select E'[red]\n\x1b[2J' as key").stdout.splitlines()[-1] == r"[red]\n\x1b[2J"
