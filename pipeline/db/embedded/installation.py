"""Locating the Postgres programs: in `SCENETAG_POSTGRES_BIN_DIR`, or installed once from conda-forge."""

import fcntl
import logging
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from scenetag.pipeline.errors import ScenetagError, ServiceUnavailableError, get_first_line
from scenetag.pipeline.settings import ROOT_HOME, Settings

# Another major version cannot open existing data directories.
MAJOR_VERSION = 18
# initdb has the builtin locale provider from this version on.
MIN_MAJOR_VERSION = 17
PACKAGE_SPECS = (f"postgresql {MAJOR_VERSION}.*", "pgvector >=0.8.1")
INSTALLER = Path(__file__).with_name("conda_installer.py")

log = logging.getLogger(__name__)


def read_major_version(program: Path) -> int:
    """The major version that a Postgres program reports, or 0 if it reports none."""
    banner = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    return int(match[0]) if (match := re.search(r"\d+", banner)) else 0


def get_major_version(settings: Settings) -> int:
    """The major version of the embedded server. Downloads nothing."""
    if not settings.postgres_bin_dir:
        return MAJOR_VERSION
    program = settings.postgres_bin_dir / "postgres"
    version = read_major_version(program) if shutil.which(program) else 0
    if version < MIN_MAJOR_VERSION:
        raise ScenetagError(
            f"SCENETAG_POSTGRES_BIN_DIR is {settings.postgres_bin_dir}, which has no `postgres` program of version "
            f"{MIN_MAJOR_VERSION} or later. Set it to the output of `pg_config --bindir`."
        )
    return version


def ensure_bin_directory(settings: Settings) -> Path:
    """Returns the directory of `postgres`, `initdb` and the clients, and installs them at first use."""
    if settings.postgres_bin_dir:
        return settings.postgres_bin_dir
    # Root's server runs as `nobody`, who cannot reach root's cache.
    parent = ROOT_HOME if os.geteuid() == 0 else settings.cache
    prefix = parent / f"postgres-{MAJOR_VERSION}"
    install_postgres(prefix)
    return prefix / "bin"


def install_postgres(prefix: Path) -> None:
    """Installs into `prefix` unless a complete installation is there. Safe from several processes at once.

    The programs embed `prefix`, so they cannot be staged elsewhere and renamed. A marker file, written last, holds
    that path: an interrupted or moved installation has no matching marker, and is replaced.
    """
    marker = prefix / ".installed"

    def is_installed() -> bool:
        return marker.is_file() and marker.read_bytes() == bytes(prefix)

    if is_installed():
        return
    prefix.parent.mkdir(parents=True, exist_ok=True)
    if prefix.parent == ROOT_HOME:
        ROOT_HOME.chmod(0o755)  # Regardless of the umask. A database in it has a private subdirectory.
    with open(f"{prefix}.lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if is_installed():
            return
        log.info("Downloading Postgres %d and pgvector (about 40 MB), once.", MAJOR_VERSION)
        shutil.rmtree(prefix, ignore_errors=True)
        options = ["--progress"] if log.isEnabledFor(logging.INFO) else []
        result = subprocess.run(
            [sys.executable, "-P", INSTALLER, prefix, *PACKAGE_SPECS, *options],
            stdout=subprocess.PIPE,
            text=True,
            umask=0o022,
            pass_fds=[lock.fileno()],  # The lock outlives this process if it is killed before the installer ends.
        )
        if result.returncode:
            cause = get_first_line(RuntimeError(result.stdout or f"the installer's exit status is {result.returncode}"))
            raise ServiceUnavailableError(
                f"Cannot install Postgres from conda-forge into {prefix}: {cause}. Check the network and free disk "
                "space, or set SCENETAG_POSTGRES_BIN_DIR to the bin directory of a Postgres that has pgvector."
            )
        os.sync()  # After a power failure, the marker must not exist without the files.
        marker.write_bytes(bytes(prefix))
