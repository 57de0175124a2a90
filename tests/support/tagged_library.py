"""One small library, tagged once by the real models. Each test gets a copy of its database.

PYTEST_DONT_REWRITE: test modules import this before they name it in `pytest_plugins`.
"""

import contextlib
import functools
import uuid

import psycopg2
import pytest
from PIL import ExifTags, Image
from sqlalchemy import text

from scenetag import Library
from scenetag.pipeline.settings import Settings
from scenetag.workers.search.query_embeddings import TextEmbedder
from tests.support.commands import Commands
from tests.support.samples import encode_image, open_sample, read_sample, write_files

HOSTILE_NAME = "=1+1 <img src=x onerror=alert(1)> \"&'.jpg"
HOSTILE_CAMERA = "=cmd|<script>alert(2)</script>"


def _create_photo_with_exif():
    exif = Image.Exif()
    exif[ExifTags.Base.Model] = HOSTILE_CAMERA
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2023:06:30 23:59:59"
    exif.get_ifd(ExifTags.IFD.GPSInfo).update({1: "S", 2: (33.0, 51.0, 0.0), 3: "E", 4: (151.0, 12.0, 0.0)})
    return encode_image(open_sample("motorcycle.png"), exif=exif, quality=90)


@pytest.fixture(scope="session")
def tagged_photos(postgres, tmp_path_factory):
    directory = tmp_path_factory.mktemp("library").resolve()
    temple = open_sample("temple.jpg")
    files = {name: read_sample(name) for name in ("astronaut.png", "cat.png", "coffee.png", "temple.jpg")} | {
        "copies/猫.png": read_sample("cat.png"),
        "copies/temple small.jpg": encode_image(temple.resize((560, 374), Image.Resampling.LANCZOS), quality=92),
        HOSTILE_NAME: _create_photo_with_exif(),
        "broken.jpg": b"<b>not a photo</b>",
    }
    write_files(directory, files)
    Commands(directory, SCENETAG_DATABASE_URL=postgres.create_database("tagged_library"))("run", directory, status=3)
    return directory


@contextlib.contextmanager
def _copy_database(postgres, name):
    with contextlib.closing(psycopg2.connect(postgres.url())) as connection:
        connection.autocommit = True
        connection.cursor().execute(f"CREATE DATABASE {name} TEMPLATE tagged_library")
        yield
        connection.cursor().execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def library(postgres, tagged_photos, tmp_path):
    """The command line, with the `photos` directory, and `api`, `database` and `settings` for calls in this process."""
    name = f"test_{uuid.uuid4().hex}"
    settings = Settings(database_url=postgres.url(name))
    with (
        _copy_database(postgres, name),
        Library(settings) as api,
        contextlib.closing(Commands(tmp_path, SCENETAG_DATABASE_URL=postgres.url(name))) as commands,
    ):
        commands.photos, commands.database, commands.settings = tagged_photos, api.get_database(), settings
        commands.api = api
        yield commands


@functools.cache
def get_text_embedder():
    """One text encoder for all tests, since it is slow to load."""
    return TextEmbedder(Settings())


def get_file_names(rows):
    return [row["uri"].rpartition("/")[2] for row in rows]


def execute_sql(database, statement, **values):
    with database.open_transaction() as connection:
        result = connection.execute(text(statement), values)
        return [dict(row) for row in result.mappings()] if result.returns_rows else None
