import contextlib
import os
import uuid

import pytest
from hypothesis import HealthCheck, settings

from scenetag.pipeline.db.connections import open_database
from scenetag.pipeline.settings import Settings
from tests.support.commands import Commands
from tests.support.servers import ACCESS_KEY, S3, SECRET_KEY, Postgres, Redis
from tests.support.store_proxy import StoreProxy
from tests.support.tiny_fleet import SHORT_LEASE_SETTINGS, TinyFleet
from tests.support.tiny_library import open_tiny_library

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Tests never touch the developer's own database, broker or cloud account. They do share the cache of compiled models.
for name in [*os.environ]:
    if name.startswith(("AWS_", "CELERY_", "PG", "SCENETAG_")) and name not in (
        "SCENETAG_CACHE",
        "SCENETAG_POSTGRES_BIN_DIR",
        "SCENETAG_TRUNKS_DIR",
    ):
        del os.environ[name]
# Many processes start, and without cached bytecode each would compile every library again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.update(
    AWS_ACCESS_KEY_ID=ACCESS_KEY,
    AWS_SECRET_ACCESS_KEY=SECRET_KEY,
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:1",
    SCENETAG_BATCH_SIZE="16",  # Whatever the machine's cores.
)


@pytest.fixture(scope="session")
def postgres():
    with contextlib.closing(Postgres()) as server:
        yield server


@pytest.fixture(scope="session")
def s3():
    with contextlib.closing(S3()) as server:
        yield server


@pytest.fixture
def broker():
    with contextlib.closing(Redis()) as server:
        yield server


@pytest.fixture
def bucket(s3):
    name = f"test-{uuid.uuid4().hex[:12]}"
    s3.client().create_bucket(Bucket=name)
    return name


@pytest.fixture
def database_url(postgres):
    return postgres.create_database(f"test_{uuid.uuid4().hex}")


@pytest.fixture
def database(database_url):
    with open_database(Settings(database_url=database_url), create=True) as database:
        yield database


@pytest.fixture
def embedded(tmp_path):
    """The command line, on an embedded database of its own."""
    with contextlib.closing(Commands(tmp_path, SCENETAG_HOME=tmp_path / "home")) as commands:
        yield commands


@pytest.fixture
def external(tmp_path, database_url):
    """The command line, on the same external database as the `database` fixture."""
    with contextlib.closing(Commands(tmp_path, SCENETAG_DATABASE_URL=database_url)) as commands:
        yield commands


@pytest.fixture
def fleet(tmp_path, database, broker):
    """The command line with a tiny model, short leases and batches of two, on the `database` and `broker` fixtures."""
    with contextlib.closing(TinyFleet(tmp_path, database, broker.url, **SHORT_LEASE_SETTINGS)) as commands:
        yield commands


@pytest.fixture
def tiny_library(database, database_url, tmp_path):
    """A `Library` with the tiny model and batches of four, on the same database as the `database` fixture."""
    with open_tiny_library(database_url, home=tmp_path / "home", batch_size=4) as library:
        yield library


@pytest.fixture
def proxy(s3):
    with contextlib.closing(StoreProxy(s3)) as server:
        yield server
