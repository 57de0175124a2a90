"""The keyword vocabulary: an indented outline of tags with their parents and synonyms."""

import functools
import graphlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.text_files import read_text

MAX_VOCABULARY_TAGS = 20_000

_NAME = r"[^~!()+:,|\0]{1,100}?"
_ENTRY = re.compile(
    rf"(?P<flags>[~! ]*)(?P<tag>{_NAME})(?: ?\((?P<sense>[^()]+)\))?"
    r"(?P<parents>(?: ?\+[^~!()+:,|]+)*)(?: ?:(?P<synonyms>.*))?"
)


@dataclass(frozen=True)
class VocabularyEntry:
    tag: str
    # Disambiguates the tag in the text prompt: `crane (bird)`.
    sense: str
    # The first is the parent in the outline, if there is one.
    parents: tuple[str, ...]
    synonyms: tuple[str, ...]
    # `~`: one of the alternative kinds of its first parent, such as a breed.
    is_rival: bool
    # `!`: never given to a photo of a person, where it could be read as describing the person.
    excludes_people: bool


class Vocabulary:
    def __init__(self, entries: list[VocabularyEntry]) -> None:
        self.entries = {entry.tag: entry for entry in entries}
        self.tags = [*self.entries]
        self.indices = {tag: index for index, tag in enumerate(self.tags)}
        self._tags_by_synonym = {synonym: entry.tag for entry in entries for synonym in entry.synonyms}

    def find_tag(self, name: str) -> str | None:
        """Returns the tag that has `name` as its name or as a synonym, in any letter case."""
        name = _normalize_name(name)
        return name if name in self.entries else self._tags_by_synonym.get(name)

    @functools.cached_property
    def ancestors(self) -> dict[str, tuple[str, ...]]:
        """Each tag's parents, their parents, and so on. Raises graphlib.CycleError."""
        ancestors: dict[str, tuple[str, ...]] = {}
        parents = {tag: entry.parents for tag, entry in self.entries.items()}
        for tag in graphlib.TopologicalSorter(parents).static_order():
            inherited = (name for parent in parents[tag] for name in (parent, *ancestors[parent]))
            ancestors[tag] = tuple(dict.fromkeys(inherited))
        return ancestors


def read_vocabulary(path: Path) -> Vocabulary:
    """Raises ScenetagError, with the line number, for a syntax error, a repeated name, an unknown parent or a cycle."""
    entries, line_numbers = [], dict[str, int]()
    for line_number, entry in _parse_outline(path):
        for name in (entry.tag, *entry.synonyms):
            if name in line_numbers:
                raise ScenetagError(f"{path}, line {line_number}: {name!r} is also on line {line_numbers[name]}.")
            line_numbers[name] = line_number
        entries.append(entry)
    if not 0 < len(entries) <= MAX_VOCABULARY_TAGS:
        raise ScenetagError(f"{path} has {len(entries):,} tags; a vocabulary has 1 to {MAX_VOCABULARY_TAGS:,}.")
    vocabulary = Vocabulary(entries)
    for entry in entries:
        if unknown := [parent for parent in entry.parents if parent not in vocabulary.entries]:
            raise ScenetagError(f"{path}, line {line_numbers[entry.tag]}: the parent {unknown[0]!r} is not a tag.")
    try:
        _ = vocabulary.ancestors
    except graphlib.CycleError as error:
        tag = error.args[1][0]
        raise ScenetagError(f"{path}, line {line_numbers[tag]}: {tag!r} is its own ancestor.") from error
    return vocabulary


def _parse_outline(path: Path) -> Iterator[tuple[int, VocabularyEntry]]:
    """A line's parent is the nearest earlier line with less indentation."""
    enclosing: list[tuple[int, str]] = []
    for line_number, line in enumerate(read_text(path).expandtabs().splitlines(), start=1):
        if not (content := _normalize_name(line)) or content.startswith("#"):
            continue
        if not (match := _ENTRY.fullmatch(content)):
            raise ScenetagError(f"{path}, line {line_number}: expected `tag (sense) +parent: synonym, synonym`.")
        indentation, tag = len(line) - len(line.lstrip()), match["tag"].strip()
        while enclosing and enclosing[-1][0] >= indentation:
            enclosing.pop()
        parents = (*(name for _, name in enclosing[-1:]), *_split_names(match["parents"], "+"))
        entry = VocabularyEntry(
            tag=tag,
            sense=match["sense"] or "",
            parents=tuple(dict.fromkeys(parents)),
            synonyms=_split_names(match["synonyms"] or "", ","),
            is_rival="~" in match["flags"] and bool(enclosing),
            excludes_people="!" in match["flags"],
        )
        enclosing.append((indentation, tag))
        yield line_number, entry


def _split_names(text: str, separator: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(separator) if name.strip())


def _normalize_name(name: str) -> str:
    return " ".join(name.lower().split())
