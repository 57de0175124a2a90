"""XMP sidecars with the tags as keywords."""

import hashlib
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from xml.sax.saxutils import escape

from scenetag.pipeline.atomic_files import write_atomically
from scenetag.pipeline.export.rows import Photo
from scenetag.pipeline.sources.directory import convert_uri_to_path

MAX_NAME_BYTES = 255
MAX_EXPORTED_SIDECAR_BYTES = 1_000_000
MAX_REPORTED_SKIPS = 10
GROUPS_BRANCH = "Groups"
# Kinds that are adjectives, whose branches have no plural.
_ADJECTIVE_KINDS = ("custom",)

# The primary parent by (kind, tag).
Parents = Mapping[tuple[str, str], str]

_NOT_XML = re.compile("[\x00-\x1f\ufffe\uffff]")
_DOCUMENT = """<?xml version="1.0" encoding="UTF-8"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/" x:xmptk="scenetag">
 <rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
  <rdf:Description rdf:about=""
    xmlns:dc="http://purl.org/dc/elements/1.1/"
    xmlns:lr="http://ns.adobe.com/lightroom/1.0/"
    xmlns:digiKam="http://www.digikam.org/ns/1.0/">
   <dc:subject><rdf:Bag>{flat}</rdf:Bag></dc:subject>
   <lr:hierarchicalSubject><rdf:Bag>{lightroom}</rdf:Bag></lr:hierarchicalSubject>
   <digiKam:TagsList><rdf:Seq>{digikam}</rdf:Seq></digiKam:TagsList>
  </rdf:Description>
 </rdf:RDF>
</x:xmpmeta>
"""


@dataclass
class SidecarReport:
    written: int = 0
    # The number of skipped sidecars, and the reason by path for the first MAX_REPORTED_SKIPS.
    skipped: int = 0
    examples: dict[str, str] = field(default_factory=dict)


def get_branch_name(kind: str) -> str:
    """Returns the top level of the keyword hierarchy for tags of `kind`, such as `Scenes` for `scene`."""
    return kind.capitalize() + ("" if kind in _ADJECTIVE_KINDS else "s")


def _list_keyword_paths(photo: Photo, parents: Parents) -> list[tuple[str, ...]]:
    """Returns a path from its branch to each tag and group. Omits a tag that is in the path of another."""
    paths = []
    for tag in photo["tags"]:
        names = [tag["tag"]]
        while parent := parents.get((tag["kind"], names[0])):
            names.insert(0, parent)
        paths.append((get_branch_name(tag["kind"]), *names))
    prefixes = {path[:length] for path in paths for length in range(len(path))}
    return [path for path in paths if path not in prefixes] + [(GROUPS_BRANCH, row["tag"]) for row in photo["groups"]]


def render_sidecar(photo: Photo, parents: Parents | None = None) -> bytes:
    """Ends with a checksum, from which a later export detects whether another program has modified the file."""
    paths = _list_keyword_paths(photo, parents or {})

    def render_items(names: Iterable[str]) -> str:
        return "".join(f"<rdf:li>{escape(_NOT_XML.sub(' ', name))}</rdf:li>" for name in dict.fromkeys(names))

    def render_paths(separator: str) -> str:
        return render_items(separator.join(name.replace(separator, "-") for name in path) for path in paths)

    flat = render_items(row["tag"] for row in photo["tags"] + photo["groups"])
    body = _DOCUMENT.format(flat=flat, lightroom=render_paths("|"), digikam=render_paths("/")).encode()
    return body + _build_checksum_comment(body)


def _build_checksum_comment(body: bytes) -> bytes:
    return f"<!-- scenetag {hashlib.sha256(body).hexdigest()} -->\n".encode()


def _is_unmodified_export(path: Path) -> bool:
    if path.is_symlink() or not path.is_file() or path.stat().st_size > MAX_EXPORTED_SIDECAR_BYTES:
        return False
    content = path.read_bytes()
    body = content[: -len(_build_checksum_comment(b""))]
    return content == body + _build_checksum_comment(body)


def find_common_root(source_uris: Sequence[str]) -> str:
    """Returns the longest common prefix of `source_uris` that ends at a slash."""
    # os.path.commonpath would collapse the slashes of s3://.
    columns = zip(*(uri.split("/")[:-1] for uri in source_uris), strict=False)
    return "".join(f"{parts[0]}/" for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, columns))


def build_sidecar_path(uri: str, root: str, *, replace_suffix: bool) -> Path:
    """Returns a relative path with no `..` component, although an S3 key may contain `..` or `//`."""
    relative = os.fsdecode(convert_uri_to_path(uri)).removeprefix(os.fsdecode(convert_uri_to_path(root)))
    if not root:
        relative = re.sub("^s3://", "s3/", relative.removeprefix("/"))
    *directories, name = (part if part.strip(".") else "%" + "2E" * len(part) for part in relative.split("/"))
    return Path(*directories, (os.path.splitext(name)[0] if replace_suffix else name) + ".xmp")


def write_sidecars(
    photos: Iterable[Photo], directory: Path, root: str, *, replace_suffix: bool, parents: Parents | None = None
) -> SidecarReport:
    """Mirrors the tree under `root` in `directory`. A photo with no tag gets a sidecar only if it already has one."""
    directory.mkdir(parents=True, exist_ok=True)
    directory = directory.resolve()
    report = SidecarReport()
    for photo in photos:
        path = directory / build_sidecar_path(photo["uri"], root, replace_suffix=replace_suffix)
        if reason := _get_skip_reason(path, directory):
            report.skipped += 1
            if len(report.examples) < MAX_REPORTED_SKIPS:
                report.examples[str(path)] = reason
        elif photo["tags"] or photo["groups"] or path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            content = render_sidecar(photo, parents)
            # An unchanged file keeps its modification time, so that other programs do not read it again.
            if not (path.exists() and path.read_bytes() == content):
                with write_atomically(path) as partial:
                    partial.write_bytes(content)
            report.written += 1
    return report


def _get_skip_reason(path: Path, directory: Path) -> str | None:
    if any(len(os.fsencode(part)) > MAX_NAME_BYTES for part in path.parts):
        return "its name is too long for a file"
    if not path.parent.resolve().is_relative_to(directory):
        return "a symbolic link leads outside the output directory"
    if not next(parent for parent in path.parents if os.path.lexists(parent)).is_dir():
        return "a parent path is not a directory"
    if os.path.lexists(path) and not _is_unmodified_export(path):
        return "another program wrote or changed it"
    return None
