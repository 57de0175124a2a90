"""The vocabulary's relations as index arrays, for reductions over [photo, tag] matrices."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from scenetag.pipeline.tags.vocabulary import Vocabulary


class IndexGroups:
    """Non-empty groups of tag indices."""

    def __init__(self, groups: Sequence[Sequence[int]]) -> None:
        self.sizes = np.array([len(group) for group in groups])
        self._members = np.concatenate(groups)
        self._starts = self.sizes.cumsum() - self.sizes

    def reduce_values(self, reduction: np.ufunc, values: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Reduces each photo's `values` [photo, tag] over the members of each of its `groups` [photo, n]."""
        sizes = self.sizes[groups].ravel()
        starts = sizes.cumsum() - sizes
        positions = np.arange(sizes.sum()) + (self._starts[groups].ravel() - starts).repeat(sizes)
        photos = np.arange(len(groups)).repeat(groups.shape[1]).repeat(sizes)
        reduced: np.ndarray = reduction.reduceat(values[photos, self._members[positions]], starts)
        return reduced.reshape(groups.shape)


class TagHierarchy:
    """Each attribute has one group for each tag, in the vocabulary's order."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        indices, entries = vocabulary.indices, vocabulary.entries.values()
        subtrees = {tag: [index] for tag, index in indices.items()}
        rivals_by_parent: dict[str, list[int]] = defaultdict(list)
        for index, entry in enumerate(entries):
            for ancestor in vocabulary.ancestors[entry.tag]:
                subtrees[ancestor].append(index)
            if entry.is_rival:
                rivals_by_parent[entry.parents[0]].append(index)
        # The tag and its descendants.
        self.subtrees = IndexGroups([*subtrees.values()])
        # The tag's parents, or the tag itself if it has none.
        self.parents = IndexGroups([[indices[name] for name in entry.parents or [entry.tag]] for entry in entries])
        # The tag and its rivals.
        self.rivals = IndexGroups(
            [rivals_by_parent[entry.parents[0]] if entry.is_rival else [indices[entry.tag]] for entry in entries]
        )
