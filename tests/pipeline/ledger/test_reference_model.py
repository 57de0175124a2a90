"""Random histories of file changes and commands, compared after each command with a reference model of the ledger."""

import contextlib
import hashlib
import itertools
import random
import shutil
from dataclasses import dataclass

import pytest

from scenetag import ServiceUnavailableError
from tests.support.samples import write_files
from tests.support.tiny_fleet import create_photo
from tests.support.tiny_library import LinkedDisk, fetch_rows, retire_search_embeddings, scan_directory

STEP_COUNT = 70
ACTION_WEIGHTS = {
    "create_file": 4,
    "edit_file": 4,
    "chmod_file": 2,
    "copy_file": 2,
    "move_file": 3,
    "delete_file": 2,
    "toggle_mount": 2,
    "scan_source": 4,
    "tag_source": 4,
    "teach_tag": 2,
    "forget_deleted": 2,
    "forget_source": 0.5,
    "relocate_source": 1,
    "change_search_model": 1,
}
# Never changed, because a source that lists nothing is a separate rule.
ANCHOR_NAME = "anchor.jpg"


@dataclass
class Row:
    status: str
    stat: tuple
    # Of the bytes that were last read.
    sha256: str | None = None
    id: int | None = None


def get_stat(path):
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


class History:
    """Each action changes the files, or runs a command on both the library and the reference model."""

    def __init__(self, library, directory, seed):
        self.library, self.directory, self.random = library, directory, random.Random(seed)
        self.counter = itertools.count(20)
        self.roots = [directory / "first", directory / "second"]
        self.disk = LinkedDisk(self.roots[0] / "disk", directory / "disk state")
        self.rows = {}
        # The tiny model's tag for each SHA-256, which an edit preserves.
        self.size_tags = {}
        # By taught tag: its photo's size tag, and the hashes that the ledger has seen that photo have.
        self.examples = {}
        self.fitted_tags = set()
        for root in self.roots:
            self._write_new_photo(root / ANCHOR_NAME)
        for _ in range(6):
            self.create_file()
        for root in self.roots:
            self.tag_source(root)

    def create_file(self):
        self._write_new_photo(self._choose_new_path())

    def edit_file(self):
        if path := self._choose_file():
            size_tag = self.size_tags[self._hash_file(path)]
            path.write_bytes(path.read_bytes() + b"edit %d" % next(self.counter))
            self.size_tags[self._hash_file(path)] = size_tag

    def chmod_file(self):
        if path := self._choose_file():
            path.chmod(path.stat().st_mode ^ 0o044)

    def copy_file(self):
        if path := self._choose_file():
            shutil.copy2(path, self._choose_new_path())

    def move_file(self):
        if path := self._choose_file():
            shutil.move(path, self._choose_new_path())

    def delete_file(self):
        if path := self._choose_file():
            path.unlink()

    def toggle_mount(self):
        self.disk.unmount() if self.disk.is_mounted else self.disk.mount()

    def scan_source(self):
        root = self.random.choice(self.roots)
        scan_directory(self.library, root)
        self._apply_scan(root)

    def tag_source(self, root=None):
        root = root or self.random.choice(self.roots)
        self._apply_scan(root)
        with contextlib.nullcontext() if self._apply_tagging(root) else pytest.raises(ServiceUnavailableError):
            self.library.tag_source(root)

    def teach_tag(self):
        if paths := sorted(path for path, row in self.rows.items() if row.status == "tagged"):
            path, tag = self.random.choice(paths), f"taught {next(self.counter)}"
            self.library.teach_tag(tag, examples=[path], threshold=0.9)
            self.examples[tag] = (self.size_tags[self.rows[path].sha256], {self.rows[path].sha256})
            self.fitted_tags.add(tag)

    def forget_deleted(self):
        kept_rows = {path: row for path, row in self.rows.items() if row.status != "deleted"}
        assert self.library.forget_photos(only_deleted=True) == len(self.rows) - len(kept_rows)
        self.rows = kept_rows

    def forget_source(self):
        root = self.random.choice(self.roots)
        if root / ANCHOR_NAME in self.rows:
            self.library.forget_photos(root)
            self.rows = {path: row for path, row in self.rows.items() if root not in path.parents}

    def relocate_source(self):
        index = self.random.randrange(len(self.roots))
        if (old := self.roots[index]) / ANCHOR_NAME in self.rows:
            self.roots[index] = new = old.rename(self.directory / f"moved {next(self.counter)}")
            self.library.relocate_source(old, new)
            self.rows = {
                new / path.relative_to(old) if old in path.parents else path: row for path, row in self.rows.items()
            }

    def change_search_model(self):
        if self.disk.is_mounted and all(root / ANCHOR_NAME in self.rows for root in self.roots):
            retire_search_embeddings(self.library)
            errors = self.library.run_backfill().errors
            for root in self.roots:
                self._apply_scan(root)
                self._apply_tagging(root)
            hashes = {row.sha256 for row in self.rows.values() if row.status == "tagged"}
            self.fitted_tags = {tag for tag, (_, example_hashes) in self.examples.items() if example_hashes & hashes}
            # A tag is either refitted or reported.
            for tag in self.library.list_custom_tags():
                assert tag.current or any(repr(tag.tag) in error for error in errors)

    def assert_library_matches_model(self):
        query = """SELECT uri, id, status, sha256, (SELECT count(*) FROM embeddings WHERE photo_id = p.id),
            ARRAY(SELECT tag FROM tags WHERE photo_id = p.id) FROM photos p"""
        actual = {uri: values for uri, *values in fetch_rows(self.library, query)}
        assert actual.keys() == set(map(str, self.rows))
        for path, row in self.rows.items():
            photo_id, status, sha256, embedding_count, tags = actual[str(path)]
            row.id = row.id or photo_id
            assert (photo_id, status, sha256) == (row.id, row.status, row.sha256), path
            if row.sha256 and row.status != "deleted":
                size_tag = self.size_tags[row.sha256]
                expected_tags = {size_tag, *(tag for tag in self.fitted_tags if self.examples[tag][0] == size_tag)}
                assert embedding_count == 2 and expected_tags <= set(tags), path
        taught = fetch_rows(self.library, "SELECT tag, count(DISTINCT example) FROM ledger.taught_examples GROUP BY 1")
        assert dict(taught) == dict.fromkeys(self.examples, 1)

    def _apply_scan(self, root):
        listed = {path: get_stat(path) for path in self._list_files(root)}
        for path, stat in listed.items():
            row = self.rows.setdefault(path, Row("pending", stat))
            if row.stat != stat or row.status == "deleted":
                row.status, row.stat = "pending", stat
        for path, row in self.rows.items():
            is_unmounted = path.parent.name == "disk" and not self.disk.is_mounted
            if root in path.parents and path not in listed and not is_unmounted:
                row.status = "deleted"

    def _apply_tagging(self, root):
        """Returns whether every pending photo could be read."""
        pending = {path: row for path, row in self.rows.items() if root in path.parents and row.status == "pending"}
        for path, row in pending.items():
            if path.exists():
                previous_hash, row.sha256, row.status = row.sha256, self._hash_file(path), "tagged"
                for _, example_hashes in self.examples.values():
                    if previous_hash in example_hashes:
                        example_hashes.add(row.sha256)
        return all(row.status == "tagged" for row in pending.values())

    def _write_new_photo(self, path):
        name, content = create_photo(100, next(self.counter))
        write_files(path.parent, {path.name: content})
        self.size_tags[self._hash_file(path)] = name.removesuffix(".jpg")

    def _choose_new_path(self):
        directories = [*self.roots, self.roots[1] / "trip", *[self.roots[0] / "disk"] * 2 * self.disk.is_mounted]
        directory = self.random.choice(directories)
        directory.mkdir(exist_ok=True)
        return directory / f"{next(self.counter)}.jpg"

    def _choose_file(self):
        paths = [path for root in self.roots for path in self._list_files(root) if path.name != ANCHOR_NAME]
        return self.random.choice(paths) if paths else None

    @staticmethod
    def _list_files(root):
        return sorted(root.rglob("*.jpg", recurse_symlinks=True))

    @staticmethod
    def _hash_file(path):
        return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.parametrize("seed", range(4))
def test_present_photo_never_loses_its_results_and_no_taught_example_is_lost(tiny_library, tmp_path, seed):
    history = History(tiny_library, tmp_path, seed)
    with contextlib.closing(history.disk):
        for action in history.random.choices([*ACTION_WEIGHTS], [*ACTION_WEIGHTS.values()], k=STEP_COUNT):
            print(action)  # pytest shows the history of a failed test.
            getattr(history, action)()
            history.assert_library_matches_model()
