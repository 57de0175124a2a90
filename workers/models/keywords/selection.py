"""Turns one photo's scored candidates into keywords that agree with the vocabulary."""

from collections import Counter
from collections.abc import Mapping

from scenetag.pipeline.tags.vocabulary import Vocabulary

MAX_RIVALS = 2
PERSON = "person"


def select_keywords(vocabulary: Vocabulary, scores: Mapping[str, float]) -> dict[str, float]:
    """Limits rivals, applies `excludes_people`, and adds each kept tag's ancestors with at least its score."""
    entries, ancestors = vocabulary.entries, vocabulary.ancestors
    has_person = any(tag == PERSON or PERSON in ancestors[tag] for tag in scores)
    keywords: dict[str, float] = {}
    rival_counts = Counter[str]()
    for tag in sorted(scores, key=lambda tag: (-scores[tag], tag)):
        added = [entries[name] for name in (tag, *ancestors[tag]) if name not in keywords]
        rival_parents = Counter(entry.parents[0] for entry in added if entry.is_rival)
        if any(rival_counts[parent] + count > MAX_RIVALS for parent, count in rival_parents.items()):
            continue
        if has_person and any(entry.excludes_people for entry in added):
            continue
        rival_counts.update(rival_parents)
        keywords.update((entry.tag, scores[tag]) for entry in added)
    return keywords
