"""Comparison of tag names, and the choice of one kind for a name that has several."""

import difflib
from collections.abc import Collection, Iterable

# The pseudo-kind of a tag group in counts.
GROUP_KIND = "group"
_KIND_PRECEDENCE = {kind: rank for rank, kind in enumerate(("custom", "object", "scene", GROUP_KIND))}
MAX_SUGGESTIONS = 3


def normalize_tag_name(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())


def sort_kinds(kinds: Iterable[str]) -> list[str]:
    """Returns the distinct `kinds`. A tag that is listed once is listed under the first."""
    return sorted(set(kinds), key=lambda kind: (_KIND_PRECEDENCE.get(kind, len(_KIND_PRECEDENCE)), kind))


def suggest_tags(tag: str, known_tags: Collection[str]) -> str:
    """Returns a sentence, with a leading space, that names the `known_tags` most similar to `tag`, or ""."""
    normalized, tags_by_name = normalize_tag_name(tag), {normalize_tag_name(name): name for name in known_tags}
    sharing_a_word = sorted(name for name in tags_by_name if normalized in name.split())
    similar = dict.fromkeys(difflib.get_close_matches(normalized, tags_by_name, cutoff=0.65) + sharing_a_word)
    suggestions = " or ".join(repr(tags_by_name[name]) for name in [*similar][:MAX_SUGGESTIONS])
    return f" Did you mean {suggestions}?" if suggestions else ""
