import contextlib
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg2
import pytest
from sqlalchemy import URL

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.db.embedded.server import get_socket_directory
from scenetag.pipeline.errors import ServiceUnavailableError
from scenetag.pipeline.settings import Settings
from tests.support.servers import wait_until


def get_pid_file(home):
    return home / "database/cluster/data/postmaster.pid"


def start_db_command(commands):
    """A running `scenetag db`, and the URL that it printed."""
    db_process = commands.start("db")
    wait_until(lambda: "Ctrl-C" in db_process.log.read_text() or db_process.poll() is not None)
    return db_process, db_process.log.read_text().splitlines()[0]


@pytest.mark.parametrize("name", ["a b", "commas, 'quotes' and " + "length " * 15])
def test_other_clients_connect_under_any_path_and_parent_permissions_are_unchanged(embedded, name):
    private_directory = embedded.directory / "private"
    private_directory.mkdir(mode=0o700)
    home = embedded.environment["SCENETAG_HOME"] = private_directory / name
    db_process, url = start_db_command(embedded)
    cursor = psycopg2.connect(url).cursor()
    cursor.execute("SELECT count(*), current_setting('listen_addresses') FROM photos")
    assert cursor.fetchone() == (0, "")
    assert "42" in embedded("sql", stdin="select 6 * 7;").stdout
    assert [stat.S_IMODE(path.stat().st_mode) for path in (private_directory, home / "database")] == [0o700, 0o700]
    assert get_pid_file(home).exists(), "another command stopped a server that was in use"
    db_process.send_signal(signal.SIGINT)
    assert db_process.wait() == 0
    assert not get_pid_file(home).exists()


def test_concurrent_commands_share_one_new_server(embedded):
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(embedded.sql, ["select count(*) from photos"] * 3))
    assert results == [[{"count": 0}]] * 3
    assert not get_pid_file(embedded.directory / "home").exists()


@pytest.mark.parametrize("kill_server", [False, True])
def test_server_recovers_from_kill_9(embedded, kill_server):
    db_process, _ = start_db_command(embedded)
    embedded("sql", "create table kept as select 1 as one")
    db_process.kill()
    db_process.wait()
    file = get_pid_file(embedded.directory / "home")
    if kill_server:
        pid, rest = file.read_text().split("\n", 1)
        os.kill(int(pid), signal.SIGKILL)
        file.write_text(f"{os.getpid()}\n{rest}")  # As if another process had since been given its id.
    assert embedded.sql("select * from kept") == [{"one": 1}]
    assert not file.exists()


def kill_postmaster(home):
    os.kill(int(get_pid_file(home).read_text().split()[0]), signal.SIGKILL)


def test_running_worker_restarts_a_killed_server(embedded, broker):
    home = embedded.environment["SCENETAG_HOME"]
    worker = embedded.start("worker", SCENETAG_BROKER_URL=broker.url, SCENETAG_LEASE_SECONDS=1, TMPDIR=home.parent)
    wait_until(lambda: "is ready" in worker.log.read_text() or worker.poll() is not None)
    kill_postmaster(home)
    wait_until(lambda: "Restarting it" in worker.log.read_text())

    def has_heartbeat_since_restart():
        """Connects directly, since a scenetag command would start the server itself."""
        with (
            contextlib.suppress(psycopg2.OperationalError),
            contextlib.closing(
                psycopg2.connect(host=str(get_socket_directory(home)), user="scenetag", dbname="postgres")
            ) as connection,
        ):
            cursor = connection.cursor()
            cursor.execute("SELECT FROM ledger.workers WHERE alive_until > pg_postmaster_start_time() + interval '1 s'")
            return cursor.rowcount

    wait_until(has_heartbeat_since_restart)
    worker.terminate()
    assert worker.wait() == 0
    assert "SCENETAG_DATABASE_URL" not in worker.log.read_text()
    assert not get_pid_file(home).exists()


def test_outage_message_names_the_log_of_the_embedded_server(tmp_path):
    url = URL.create("postgresql", query={"host": str(get_socket_directory(tmp_path))})
    with pytest.raises(ServiceUnavailableError, match=r"postgres\.log") as error:
        Database(url, Settings(home=tmp_path)).open_transaction().__enter__()
    assert "SCENETAG_DATABASE_URL" not in str(error.value)


# The interpreter and the checkout may be unreadable to that user, so all imports precede setuid.
AS_NOBODY = """
import os, sys, psycopg2
from scenetag.pipeline.db.embedded.installation import ensure_bin_directory
from scenetag.pipeline.db.embedded.server import run_embedded_postgres
from scenetag.pipeline.settings import Settings
settings = Settings(home=sys.argv[1], postgres_bin_dir=ensure_bin_directory(Settings()))
os.setgid(65534), os.setuid(65534)
with run_embedded_postgres(settings) as url:
    print(psycopg2.connect(user=url.username, dbname=url.database, **url.query).server_version)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests already run as an ordinary user")
def test_server_runs_as_a_non_root_user(request):
    home = Path(tempfile.mkdtemp(prefix="scenetag test "))
    request.addfinalizer(lambda: shutil.rmtree(home))
    os.chown(home, 65534, 65534)
    assert subprocess.check_output([sys.executable, "-c", AS_NOBODY, home], text=True).startswith("18")
