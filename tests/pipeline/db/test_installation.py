"""Installing the embedded Postgres from conda-forge, or using one that is installed."""

import logging
import os
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from scenetag.pipeline.db.connections import open_database
from scenetag.pipeline.db.embedded import installation
from scenetag.pipeline.errors import ScenetagError, ServiceUnavailableError
from scenetag.pipeline.settings import Settings
from tests.support.servers import find_free_port, wait_until

INSTALL_SCRIPT = """
import pathlib, sys
from scenetag.pipeline.db.embedded.installation import install_postgres
install_postgres(pathlib.Path(sys.argv[1]))"""


@pytest.fixture
def offline_cache(monkeypatch, tmp_path):
    """An empty directory for the installation, with every download failing."""
    for name in ("HTTPS_PROXY", "https_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{find_free_port()}")
    for name in ("NO_PROXY", "no_proxy", "SCENETAG_POSTGRES_BIN_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SCENETAG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(installation, "ROOT_HOME", tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def bin_directory():
    return installation.ensure_bin_directory(Settings())


def test_interrupted_installation_is_redone_once_by_concurrent_callers(tmp_path, caplog, request):
    prefix = tmp_path / "a b" / "postgres"
    request.addfinalizer(lambda: shutil.rmtree(prefix))
    process = subprocess.Popen([sys.executable, "-c", INSTALL_SCRIPT, prefix], start_new_session=True)
    wait_until(lambda: prefix.exists() or process.poll() is not None)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    (prefix / "partial").touch()

    caplog.set_level(logging.INFO, "scenetag")
    previous_umask = os.umask(0o077)
    request.addfinalizer(lambda: os.umask(previous_umask))
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(installation.install_postgres, [prefix] * 3))
    assert ["Downloading Postgres" in message for message in caplog.messages] == [True]
    assert not (prefix / "partial").exists()
    assert installation.read_major_version(prefix / "bin/postgres") == installation.MAJOR_VERSION
    assert any(prefix.rglob("vector.control"))
    # Root's server runs as another user.
    assert all(path.lstat().st_mode & stat.S_IROTH for path in [prefix, *prefix.glob("*/**/*")])


def test_failed_download_names_the_offline_setting(offline_cache, tmp_path):
    with pytest.raises(ServiceUnavailableError, match=r"Cannot install Postgres.*SCENETAG_POSTGRES_BIN_DIR"):
        open_database(Settings(home=tmp_path / "home")).__enter__()


def test_external_and_installed_servers_need_no_download(bin_directory, database_url, offline_cache, tmp_path):
    for settings in (Settings(database_url=database_url), Settings(home=tmp_path, postgres_bin_dir=bin_directory)):
        with open_database(settings, create=True) as database:
            assert database.is_embedded == (settings.database_url is None)
    assert not offline_cache.exists()


def test_bin_directory_without_postgres_is_rejected(tmp_path):
    with pytest.raises(ScenetagError, match=r"SCENETAG_POSTGRES_BIN_DIR is .* no `postgres` program"):
        open_database(Settings(home=tmp_path, postgres_bin_dir=tmp_path)).__enter__()
