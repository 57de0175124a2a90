"""Running Postgres's client programs, such as psql and pg_dump, on the database."""

import os
import shutil
from pathlib import Path

from sqlalchemy import URL

from scenetag.pipeline.db.connections import format_libpq_url
from scenetag.pipeline.db.embedded.installation import ensure_bin_directory, get_major_version, read_major_version
from scenetag.pipeline.settings import Settings, load_settings


def build_client_arguments(url: URL) -> tuple[str, dict[str, str]]:
    """Returns the `--dbname` option, and an environment with the password: other users can read a command line."""
    password = url.password or url.query.get("password")
    address = url._replace(password=None).difference_update_query(["password"])
    environment = {**os.environ, "PGPASSWORD": str(password)} if password else dict(os.environ)
    return f"--dbname={format_libpq_url(address)}", environment


def find_client_program(name: str, settings: Settings | None = None, *, any_version: bool = False) -> Path:
    """Returns the program on the PATH unless it is older than the embedded server's, which may then be downloaded."""
    settings = settings or load_settings()
    on_path = shutil.which(name)
    if on_path and (any_version or read_major_version(Path(on_path)) >= get_major_version(settings)):
        return Path(on_path)
    return ensure_bin_directory(settings) / name
