"""Starting, restarting and stopping the server.

Its state is three file locks, which the kernel releases after a kill -9: `control` is held while a command starts
or stops the server, `users` is shared by the commands that use it, and `running` is held by the server's processes.
"""

import contextlib
import fcntl
import hashlib
import logging
import os
import shutil
import signal
import stat
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import psycopg2
from sqlalchemy import URL

from scenetag.pipeline.db.embedded.installation import ensure_bin_directory, get_major_version
from scenetag.pipeline.db.embedded.programs import start_program
from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.settings import RETRY_SECONDS, Settings

ROLE, DATABASE, PORT = "scenetag", "postgres", 5432
SOCKET_NAME = f".s.PGSQL.{PORT}"
MAX_SOCKET_PATH_BYTES = 100
MAX_LOG_BYTES = 5_000_000
TIMEOUT_SECONDS = 300
POLL_SECONDS = 0.02
WATCHDOG_SECONDS = 0.5

_SERVER_DIRECTORY, _DATA_DIRECTORY = "database", "database/cluster/data"
_INITDB_OPTIONS = (
    "-U",
    ROLE,
    "--auth=trust",
    "--encoding=UTF8",
    "--locale-provider=builtin",
    "--builtin-locale=C.UTF-8",
)
# No TCP. The socket is in the data directory, whose mode 0700 is the access control.
_SERVER_OPTIONS = ("-h", "", "-k", ".", "-p", str(PORT), "-c", "log_checkpoints=off")

log = logging.getLogger(__name__)


def has_data(home: Path) -> bool:
    return os.path.exists(home / _DATA_DIRECTORY)


def get_log_file(home: Path) -> Path:
    return home / _SERVER_DIRECTORY / "postgres.log"


def get_socket_directory(home: Path) -> Path:
    """The data directory, or a short symlink if a socket address cannot hold its path or a comma would split it."""
    data_directory = home / _DATA_DIRECTORY
    if len(bytes(data_directory / SOCKET_NAME)) <= MAX_SOCKET_PATH_BYTES and "," not in str(data_directory):
        return data_directory
    return Path("/tmp", f"scenetag-{os.geteuid()}", hashlib.sha256(bytes(data_directory)).hexdigest()[:16])


@contextlib.contextmanager
def run_embedded_postgres(settings: Settings) -> Iterator[URL]:
    """Keeps the server running until the block ends, and stops it unless another process is using it."""
    _require_same_major_version(settings)
    server = _Server(settings)
    with server.open_lock_file("users") as users_lock:
        try:
            with server.hold_control_lock():
                fcntl.flock(users_lock, fcntl.LOCK_SH)
                server.ensure_running()
            with _run_watchdog(server):
                yield server.url
        finally:
            with contextlib.suppress(FileNotFoundError), server.hold_control_lock():  # The home may have been removed.
                fcntl.flock(users_lock, fcntl.LOCK_UN)
                if _try_lock(users_lock):
                    server.shut_down()
                    fcntl.flock(users_lock, fcntl.LOCK_UN)


def _require_same_major_version(settings: Settings) -> None:
    """Postgres would refuse too, but only after stale files had been removed, and with no remediation."""
    server_version = get_major_version(settings)
    if not has_data(settings.home):
        return
    data_version = (settings.home / _DATA_DIRECTORY / "PG_VERSION").read_text().strip()
    if data_version != str(server_version):
        raise ScenetagError(
            f"The embedded database in {settings.home / _SERVER_DIRECTORY} is for Postgres {data_version}, and the "
            f"server is Postgres {server_version}, so it is left unchanged. Run `scenetag backup FILE` with the "
            "scenetag release and Postgres that created it, rename that directory, then run `scenetag restore FILE`."
        )


@contextlib.contextmanager
def _run_watchdog(server: "_Server") -> Iterator[None]:
    """Restarts the server from a background thread if it exits while the block runs."""
    stopping = threading.Event()

    def watch_server() -> None:
        while not stopping.wait(WATCHDOG_SECONDS):
            try:
                server.restart_if_exited()
            except (ScenetagError, OSError) as error:
                log.error("%s", error)
                stopping.wait(RETRY_SECONDS)

    thread = threading.Thread(target=watch_server, name="postgres-watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()


def _try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _create_socket_link(link: Path, data_directory: Path) -> None:
    link.parent.mkdir(mode=0o700, exist_ok=True)
    status = link.parent.lstat()
    if status.st_uid != os.geteuid() or status.st_mode != stat.S_IFDIR | 0o700:
        raise ScenetagError(f"{link.parent} is not your private directory. Remove it, or shorten SCENETAG_HOME.")
    with contextlib.suppress(FileExistsError):
        link.symlink_to(data_directory)


class _Server:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._directory = settings.home / _SERVER_DIRECTORY
        self._data_directory = settings.home / _DATA_DIRECTORY
        self._log_file = get_log_file(settings.home)
        try:
            settings.home.mkdir(parents=True, exist_ok=True)
            for private_directory in (self._directory, self._data_directory.parent):
                private_directory.mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            raise ScenetagError(
                f"Cannot create the embedded database in {self._directory}: {error.strerror}. "
                "Set SCENETAG_HOME to a writable directory."
            ) from error
        socket_directory = get_socket_directory(settings.home)
        if socket_directory != self._data_directory:
            _create_socket_link(socket_directory, self._data_directory)
        self._address = {"host": str(socket_directory), "port": str(PORT)}
        self.url = URL.create("postgresql", username=ROLE, database=DATABASE, query=self._address)

    def open_lock_file(self, name: str) -> IO[str]:
        return (self._directory / f"{name}.lock").open("a+")

    @contextlib.contextmanager
    def hold_control_lock(self) -> Iterator[None]:
        with self.open_lock_file("control") as control_lock:
            fcntl.flock(control_lock, fcntl.LOCK_EX)
            yield

    def ensure_running(self) -> None:
        """Returns once the server accepts connections. The caller holds the control lock."""
        process, bin_directory = None, ensure_bin_directory(self._settings)
        for _ in self._poll_until_timeout("start"):
            if self._is_accepting_connections():
                return
            if process is None:
                # While the lock is held, a server is starting or stopping, or a killed one's children are exiting.
                with self.open_lock_file("running") as running_lock:
                    if _try_lock(running_lock):
                        process = self._launch_postmaster(bin_directory, running_lock.fileno())
            elif process.poll() is not None:
                raise self._build_error("start")

    def restart_if_exited(self) -> None:
        # A removed or renamed data directory must not be replaced by an empty one.
        if self._data_directory.exists() and not self._is_running():
            with self.hold_control_lock():
                log.warning("The embedded Postgres has exited. Restarting it; see %s.", self._log_file)
                self.ensure_running()

    def shut_down(self) -> None:
        if not self._is_running():
            return
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, IndexError):
            os.kill(int((self._data_directory / "postmaster.pid").read_text().split()[0]), signal.SIGINT)
            for _ in self._poll_until_timeout("stop"):
                if not self._is_running():
                    return

    def _launch_postmaster(self, bin_directory: Path, lock_descriptor: int) -> "subprocess.Popen[bytes]":
        def run_program(name: str, directory: Path, options: tuple[str, ...]) -> "subprocess.Popen[bytes]":
            return start_program(
                bin_directory / name, directory, *options, log_file=self._log_file, lock_descriptor=lock_descriptor
            )

        if self._log_file.exists() and self._log_file.stat().st_size > MAX_LOG_BYTES:
            self._log_file.replace(self._log_file.with_suffix(".old"))
        if not self._data_directory.exists():
            partial_directory = self._data_directory.with_suffix(".partial")
            shutil.rmtree(partial_directory, ignore_errors=True)
            if run_program("initdb", partial_directory, _INITDB_OPTIONS).wait():
                raise self._build_error("initialize")
            partial_directory.rename(self._data_directory)
        # No server is running, but Postgres would assume one if the recorded process id has been reused.
        for stale_name in ("postmaster.pid", f"{SOCKET_NAME}.lock"):
            (self._data_directory / stale_name).unlink(missing_ok=True)
        return run_program("postgres", self._data_directory, _SERVER_OPTIONS)

    def _is_running(self) -> bool:
        with self.open_lock_file("running") as running_lock:
            return not _try_lock(running_lock)

    def _is_accepting_connections(self) -> bool:
        try:
            psycopg2.connect(user=ROLE, dbname=DATABASE, **self._address).close()
        except psycopg2.OperationalError:
            return False
        return True

    def _poll_until_timeout(self, action: str) -> Iterator[None]:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            yield
            time.sleep(POLL_SECONDS)
        raise self._build_error(action)

    def _build_error(self, action: str) -> ScenetagError:
        lines = self._log_file.read_text(errors="replace").strip().splitlines()[-4:]
        cause = next((line for line in reversed(lines) if "FATAL" in line or "error" in line), "".join(lines[-1:]))
        return ScenetagError(f"The embedded Postgres did not {action}: {cause.rstrip('.')}. See {self._log_file}.")
