"""The main job from end to end, with the real models."""

import contextlib
import csv
import hashlib
import io
import os
import signal

import pytest
import redis
from sqlalchemy import text

from scenetag.pipeline.ingest.broker import QUEUE
from tests.support.commands import Commands
from tests.support.samples import NAMES, create_noise_image, encode_image, read_sample, upload_files, write_files
from tests.support.servers import wait_until

PHOTOS = {name: read_sample(name) for name in NAMES} | {
    "猫 100% a+b/copy %20.PNG": read_sample("cat.png"),
    "no suffix": read_sample("temple.jpg"),
}
BROKEN = {"empty.jpg": b"", "page.jpg": b"<html>403</html>", "half.jpg": read_sample("temple.jpg")[:90_000]}
NOT_PHOTOS = {"clip.MOV": b"x", "cat.xmp": b"x", "._cat.png": b"x", "README": b"Holiday photos"}
LIBRARY = PHOTOS | BROKEN | NOT_PHOTOS


@pytest.fixture(scope="module")
def local_library(tmp_path_factory):
    directory = tmp_path_factory.mktemp("local")
    with contextlib.closing(Commands(directory, SCENETAG_HOME=directory / "my home")) as commands:
        commands.library = write_files(directory / "my photos", LIBRARY)
        commands.summary = commands("run", "my photos", status=3).stdout
        yield commands


def fetch_results(commands, prefix):
    queries = {
        "tags": "kind, tag, round(score::numeric, 2)",
        "scenes": "rank, category",
        "detections": "label, votes, round(x0::numeric, 2) AS x0, round(y1::numeric, 2) AS y1",
        "photos": "status, error, width, height, sha256",
    }
    name = f"substr(uri, {len(prefix) + 1}) AS name"
    return {
        relation: sorted(commands.sql(f"SELECT {name}, {columns} FROM {relation}"), key=repr)
        for relation, columns in queries.items()
    }


def test_sql_finds_what_the_photos_show(local_library):
    tagged = {(os.path.basename(row["uri"]), row["tag"]) for row in local_library.sql("select uri, tag from tags")}
    assert tagged >= {
        ("astronaut.png", "person"),
        ("cat.png", "cat"),
        ("copy %20.PNG", "cat"),
        ("coffee.png", "cup"),
        ("motorcycle.png", "motorcycle"),
        ("temple.jpg", "temple"),
        ("no suffix", "temple"),
    }
    assert {name for name, tag in tagged if tag == "cat"} == {"cat.png", "copy %20.PNG"}


def test_the_summary_counts_every_file(local_library):
    assert "7 photos tagged, 3 failed" in local_library.summary
    assert "photos per second" in local_library.summary
    assert all(kind in local_library.summary for kind in ("video 1", "sidecar 1", "system file 1", "other file 1"))
    assert "Top tags: " in local_library.summary


def test_broken_files_fail_with_their_reasons(local_library):
    rows = local_library.sql("select error from photos where status = 'failed' order by uri")
    for row, reason in zip(rows, ("empty", "cut off", "web page"), strict=True):
        assert reason in row["error"]


def test_show_gives_all_that_is_known_of_a_photo(local_library):
    photo = local_library.json("show", "my photos/motorcycle.png")
    assert (photo["width"], photo["height"], photo["status"]) == (741, 500, "tagged")
    assert photo["sha256"] == hashlib.sha256(PHOTOS["motorcycle.png"]).hexdigest()
    assert [scene["rank"] for scene in photo["scenes"]] == [1, 2, 3, 4, 5]
    assert {row["model"]: row["dimensions"] for row in photo["embeddings"]} == {"scenes": 2048, "search": 768}
    best = photo["detections"][0]
    assert (best["label"], best["votes"]) == ("motorcycle", 7)
    assert [best[edge] for edge in ("x0", "y0", "x1", "y1")] == pytest.approx([0.15, 0.15, 0.93, 0.9], abs=0.1)
    assert "motorcycle" in local_library("show", "my photos/motorcycle.png").stdout


def test_tags_and_status_agree_with_the_library(local_library):
    assert {"tag": "cat", "kind": "object", "photos": 2} in local_library.json("tags")
    assert local_library.json("status")["photos"] == {
        "tagged": 7,
        "pending": 0,
        "failed": 3,
        "archived": 0,
        "deleted": 0,
    }
    assert "the file is empty" in local_library("status").stdout


def test_a_second_run_reads_no_photo_and_loads_no_model(local_library, tmp_path):
    audit_hook = (
        "import sys; sys.addaudithook(lambda event, about: event == 'open' and print(about[0], file=sys.stderr))"
    )
    (tmp_path / "sitecustomize.py").write_text(audit_hook)
    result = local_library("run", "my photos", PYTHONPATH=tmp_path)
    assert "Nothing new to tag" in result.stdout
    assert "scene_mapping.csv" in result.stderr, "the audit hook logged nothing"
    assert not any(part in result.stderr for part in ("my photos", "/torch/", "/openvino/"))


def test_a_users_mapping_changes_the_tags_and_can_be_undone(local_library):
    shipped = list(csv.DictReader(io.StringIO(local_library("mapping").stdout)))
    lines = [f"{row['category']},Sacred place" for row in shipped if row["tag"] == "temple"]
    (local_library.directory / "mine.csv").write_text("\n".join(["category,tag", *lines]))
    query = "select tag from tags where uri like '%temple.jpg' and tag in ('temple', 'sacred place')"
    local_library("mapping", "mine.csv")
    assert local_library.sql(query) == [{"tag": "sacred place"}]
    local_library("mapping", "--reset")
    assert local_library.sql(query) == [{"tag": "temple"}]


def test_the_documented_queries_run(local_library, pytestconfig):
    page = (pytestconfig.rootpath / "docs/queries.md").read_text()
    queries = [block.partition("```")[0] for block in page.split("```sql")[1:]]
    assert len(queries) >= 8
    local_library("sql", "".join(queries))


def test_two_workers_give_a_bucket_the_tags_that_run_gave_the_directory(local_library, external, s3, bucket, broker):
    upload_files(s3, bucket, {f"all/{name}": content for name, content in LIBRARY.items()} | {"all-old/a.jpg": b""})
    external.environment.update(SCENETAG_BROKER_URL=broker.url, SCENETAG_BATCH_SIZE=2, SCENETAG_THREADS=1)
    external("migrate")
    workers = [external.start("worker") for _ in range(2)]
    wait_until(lambda: len(external.json("status")["workers"]) == 2)
    # Only the producer is told the endpoint.
    summary = external.json("enqueue", f"s3://{bucket}/all", "--wait", status=3, AWS_ENDPOINT_URL=s3.url)
    assert (summary["tagged"], summary["failed"], summary["pending"]) == (7, 3, 0)
    assert fetch_results(external, f"s3://{bucket}/all/") == fetch_results(local_library, f"{local_library.library}/")
    for worker in workers:
        worker.terminate()
        assert worker.wait() == 0
        assert "Settled" in worker.log.read_text()
    assert external.json("status")["workers"] == []


def test_the_order_of_the_models_does_not_change_the_results(local_library, external):
    write_files(external.directory / "one", {"temple.jpg": PHOTOS["temple.jpg"]})
    query = "select category, round(score::numeric, 3) as score from scenes where uri like '%/temple.jpg' order by rank"
    external("run", "one", "--models", "scenes")
    alone = external.sql(query)
    assert external.json("run", "one")["models"] == ["scenes"]
    external("run", "one", "--models", "search")
    assert alone != external.sql(query) == local_library.sql(query)
    assert external.sql("select * from detections") == []


def test_backfill_is_quiet_and_continues_after_an_unreachable_source(external, broker):
    for name in ("disk", "home"):
        (external.directory / name).mkdir()
        external("run", name, "--models", "scenes")
    write_files(external.directory, {"home/new.jpg": encode_image(create_noise_image(0))})
    sources = external.json("backfill", status=1, SCENETAG_BROKER_URL=broker.url)  # No worker is running.
    (queued,) = (source for source in sources if source["pending"])
    assert (queued["tagged"], redis.Redis.from_url(broker.url).llen(QUEUE)) == (0, 1)
    (external.directory / "disk").rmdir()
    assert "disk/: No such file" in external.run_expecting_error("backfill")
    assert external.sql("select model from embeddings") == [{"model": "scenes"}]
    external("forget", "disk", stdin="n\n", status=1)
    external("forget", "disk", stdin="y\n")
    result = external("backfill")
    assert result.stdout + result.stderr == ""


def test_ctrl_c_and_a_rerun_lose_nothing(external, database):
    write_files(
        external.directory / "many", {f"{seed}.jpg": encode_image(create_noise_image(seed)) for seed in range(48)}
    )

    def count_files(condition):
        with database.open_transaction() as connection:
            return connection.scalar(text(f"SELECT count(*) FROM ledger.files WHERE {condition}"))

    run = external.start("run", "many", "--models", "scenes", SCENETAG_BATCH_SIZE=4, SCENETAG_DEVICE="cpu")
    wait_until(lambda: count_files("status = 'tagged'") and count_files("lease IS NOT NULL"))
    os.killpg(run.pid, signal.SIGINT)
    assert run.wait() == 130
    assert "Traceback" not in run.log.read_text()
    assert count_files("lease IS NOT NULL OR attempts > 0") == 0
    pending_count = count_files("status = 'pending'")
    assert 0 < pending_count < 48
    summary = external.json("run", "many")
    assert (summary["newly_tagged"], summary["tagged"]) == (pending_count, 48)
    assert external.sql("select count(*) from embeddings") == [{"count": 48}]
