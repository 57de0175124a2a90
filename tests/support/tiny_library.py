"""A `Library` with the tiny model, and real mount points for it."""

import hashlib
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sqlalchemy import text

from scenetag import Library
from scenetag.pipeline.ingest.scans import scan_source
from scenetag.pipeline.ledger.source_registry import register_source
from scenetag.pipeline.sources import open_source
from scenetag.workers.models.builtin import BUILTIN_MODEL_NAMES
from tests.support.tiny_model import EMBEDDING_DIMENSIONS, TINY_COMPONENTS, TinyEngine


class DeterministicEngine(TinyEngine):
    """A photo's embeddings depend only on its size, so an edit of its metadata preserves them."""

    def run_models(self, photos):
        super().run_models(photos)
        for _, result in photos:
            seed = hashlib.sha256(f"{result.metadata.width}x{result.metadata.height}".encode()).digest()
            for model in result.embeddings:
                vector = np.random.default_rng([*seed]).normal(size=EMBEDDING_DIMENSIONS[model]).astype(np.float32)
                result.embeddings[model] = vector / np.linalg.norm(vector)


def open_tiny_library(database_url, engine_class=DeterministicEngine, **settings):
    components = replace(TINY_COMPONENTS, create_engine=engine_class)
    return Library(database_url=database_url, components=components, **settings)


def fetch_rows(library, query, **parameters):
    with library.get_database().open_transaction() as connection:
        result = connection.execute(text(query), parameters)
        return result.all() if result.returns_rows else None


def get_statuses(library, root):
    """Returns each photo's status by its path relative to `root`."""
    rows = fetch_rows(library, "SELECT uri, status FROM photos")
    return {uri.removeprefix(f"{root}/"): status for uri, status in rows}


def scan_directory(library, directory):
    """Makes new and changed files pending, as `enqueue` does, and tags none."""
    database, source = library.get_database(), open_source(f"{directory}/")
    registered = register_source(database, source, None, default_models=BUILTIN_MODEL_NAMES, queued=False)
    scan_source(database, registered, source)


def count_contents(library):
    return fetch_rows(library, "SELECT count(*) FROM ledger.contents")[0][0]


def retire_search_embeddings(library):
    """Makes the stored embeddings and rules those of an earlier release's model."""
    fetch_rows(
        library,
        """UPDATE ledger.contents SET versions = versions || '{"search": "earlier"}';
        DELETE FROM ledger.taught_rules WHERE version = 'earlier';
        UPDATE ledger.taught_rules SET version = 'earlier';
        UPDATE ledger.embeddings SET version = 'earlier' WHERE model = 'search'""",
    )


class Disk:
    """A directory that is bind-mounted at `mount_point`. It needs `run_in_mount_namespace`."""

    def __init__(self, storage, mount_point):
        self.storage, self.mount_point, self.is_mounted = storage, mount_point, False
        storage.mkdir(parents=True, exist_ok=True)
        self.mount()

    def mount(self):
        self.mount_point.mkdir(parents=True, exist_ok=True)
        subprocess.run(["mount", "--no-mtab", "--bind", self.storage, self.mount_point], check=True)
        self.is_mounted = True

    def unmount(self):
        subprocess.run(["umount", "--no-mtab", "--lazy", self.mount_point], check=True)
        self.is_mounted = False

    def close(self):
        if self.is_mounted:
            self.unmount()


def run_in_mount_namespace(module, *arguments):
    """Runs `python -m module` in a private mount namespace, so that its mounts affect no other process."""
    unshare = ["unshare", "--user", "--map-root-user", "--mount"]
    try:
        subprocess.run([*unshare, "mount", "--no-mtab", "--bind", "/tmp", "/tmp"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs unprivileged mount namespaces")
    command = [*unshare, sys.executable, "-m", module, *arguments]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]


class LinkedDisk:
    """A disk that needs no privileges: the symlink `path` leads to /dev/shm, or to an empty local directory."""

    def __init__(self, path, state_directory):
        self.storage = Path(tempfile.mkdtemp(prefix="scenetag-test-", dir="/dev/shm"))
        self._bare_directory, self._mount_point = state_directory / "bare", state_directory / "mount-point"
        self._bare_directory.mkdir(parents=True)
        assert self.storage.stat().st_dev != self._bare_directory.stat().st_dev
        self.mount()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(self._mount_point)

    def mount(self):
        self._link_mount_point(self.storage)

    def unmount(self):
        self._link_mount_point(self._bare_directory)

    def close(self):
        shutil.rmtree(self.storage)

    def _link_mount_point(self, target):
        link = self._mount_point.with_suffix(".new")
        link.symlink_to(target)
        link.replace(self._mount_point)
        self.is_mounted = target == self.storage
