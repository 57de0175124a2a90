"""The tag mapping: tags that the user has renamed or disabled in the whole library."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from scenetag.pipeline.errors import InvalidArgumentError, ScenetagError
from scenetag.pipeline.tags.mapping_files import MAX_TAG_LENGTH, MappingFormat
from scenetag.pipeline.tags.names import normalize_tag_name
from scenetag.pipeline.tags.vocabulary import Vocabulary

TAG_MAPPING_FORMAT = MappingFormat("tag", "new_tag", command="tag-mapping")

# The new name by normalized original name. None disables the tag. New names are not mapped again.
TagMapping = dict[str, str | None]


class MappedEntry(NamedTuple):
    tag: str
    # The primary parent first.
    parents: list[str]
    synonyms: list[str]


def parse_mapping_entry(tag: str, new_tag: str | None) -> tuple[str, str | None]:
    """Normalizes both names. An empty `new_tag` becomes None."""
    tag, new_tag = normalize_tag_name(tag), " ".join((new_tag or "").lower().split())
    if not tag:
        raise InvalidArgumentError("The tag to rename or disable is empty.")
    if len(new_tag) > MAX_TAG_LENGTH or not new_tag.isprintable() or "|" in new_tag:
        raise InvalidArgumentError(f"A tag's new name has at most {MAX_TAG_LENGTH} printable characters, and no |.")
    return tag, new_tag or None


def read_tag_mapping(path: Path) -> TagMapping:
    """Parses a user's `tag,new_tag` file."""
    mapping: TagMapping = {}
    for row in TAG_MAPPING_FORMAT.read_rows(path):
        location = f"{path}, line {row.line_number}"
        if row.has_extra_cells:
            raise ScenetagError(f"{location}: it has more cells than the header. A tag takes one new name.")
        if row.value is None:
            raise ScenetagError(
                f"{location}: there is no new_tag cell. To disable the tag, write `{row.key}{row.delimiter}`."
            )
        try:
            tag, new_tag = parse_mapping_entry(row.key, row.value)
        except InvalidArgumentError as error:
            raise ScenetagError(f"{location}: {error}") from error
        if mapping.setdefault(tag, new_tag) != new_tag:
            raise ScenetagError(f"{location}: {tag!r} is also on an earlier line. Keep one of the two lines.")
    return mapping


def map_tag(tag: str, mapping: TagMapping) -> str | None:
    return mapping.get(normalize_tag_name(tag), tag)


def map_scores(scores: Mapping[str, float], mapping: TagMapping) -> dict[str, float]:
    """Tags that get the same name keep the highest of their scores."""
    mapped: dict[str, float] = {}
    for tag, score in scores.items():
        if new_tag := map_tag(tag, mapping):
            mapped[new_tag] = max(score, mapped.get(new_tag, score))
    return mapped


def map_vocabulary(vocabulary: Vocabulary, mapping: TagMapping) -> list[MappedEntry]:
    """The children of a disabled tag, or of one merged into another, get its parents, so no cycle can result."""
    new_names = {tag: map_tag(tag, mapping) for tag in vocabulary.tags}
    # For each resulting name, the original tag whose position in the hierarchy it has.
    originals = {tag: tag for tag, name in new_names.items() if name == tag}
    synonyms: dict[str, list[str]] = defaultdict(list)
    for tag, name in new_names.items():
        if name:
            originals.setdefault(name, tag)
            synonyms[name] += map(normalize_tag_name, vocabulary.entries[tag].synonyms)
    names_by_original = {tag: name for name, tag in originals.items()}

    def list_parents(tag: str) -> Iterator[str]:
        """Depth first, so that the primary parent stays first. Visits each removed ancestor once."""
        pending, visited = [*reversed(vocabulary.entries[tag].parents)], set[str]()
        while pending:
            if (parent := pending.pop()) not in visited:
                visited.add(parent)
                if parent in names_by_original:
                    yield names_by_original[parent]
                else:
                    pending += reversed(vocabulary.entries[parent].parents)

    return [
        MappedEntry(name, [*list_parents(tag)], [synonym for synonym in synonyms[name] if synonym not in originals])
        for name, tag in originals.items()
    ]
