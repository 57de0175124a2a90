"""`scenetag eval keywords`: the default models' tags against raters' verdicts, or against class directories."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, TypeAdapter

from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.tags.derivations import DerivedTags
from scenetag.workers.models.keywords.model import EMBEDDING_MODEL, load_keyword_model
from scenetag.workers.models.keywords.selection import PERSON
from scenetag.workers.models.registry import ModelRegistry
from scenetag.workers.training.features import FeatureCache
from scenetag.workers.training.inference import run_cached_models
from scenetag.workers.training.keywords.datasets import read_json_records
from scenetag.workers.training.metrics import Z_SCORE_95, compute_percent
from scenetag.workers.training.scenes.datasets import read_scene_photos

VERDICTS_FILE = "verdicts.json"


class Verdicts(BaseModel):
    """A tag in both lists counts as correct."""

    correct: list[str]
    incorrect: list[str]
    # The tags of other taggers, by name.
    services: dict[str, list[str]] = {}


def evaluate_keywords(cache: FeatureCache, directory: Path, *, limit: int | None) -> list[dict[str, Any]]:
    if (directory / VERDICTS_FILE).is_file():
        return _evaluate_verdicts(cache, directory, limit)
    return _evaluate_classes(cache, directory, limit)


def summarize_verdicts(tags_by_photo: Sequence[Collection[str]], verdicts: Sequence[Verdicts]) -> dict[str, Any]:
    """Matches names exactly, apart from letter case. A name counts once for each photo."""
    rows = []
    for tags, verdict in zip(tags_by_photo, verdicts, strict=True):
        given, correct, incorrect = (set(map(str.lower, names)) for names in (tags, verdict.correct, verdict.incorrect))
        rows.append((len(given), len(given & correct), len(given & (correct | incorrect))))
    given_counts, confirmed_counts, judged_counts = np.array(rows).T
    return {
        "photos": len(rows),
        "tags": round(float(given_counts.mean()), 1),
        "confirmed": round(float(confirmed_counts.mean()), 1),
        "margin": round(Z_SCORE_95 * float(confirmed_counts.std()) / len(rows) ** 0.5, 1),
        "right_of_judged": compute_percent(confirmed_counts.sum(), judged_counts.sum()),
        "unjudged": compute_percent(given_counts.sum() - judged_counts.sum(), given_counts.sum()),
        "none_confirmed": compute_percent((confirmed_counts == 0).mean()),
    }


def _derive_tags(
    cache: FeatureCache, photos: Sequence[Path], models: Collection[str] | None = None
) -> list[dict[str, DerivedTags]]:
    registry = ModelRegistry(cache.settings)
    return registry.catalog.derive_tags(run_cached_models(cache, registry, photos, models or registry.names))


def _evaluate_verdicts(cache: FeatureCache, directory: Path, limit: int | None) -> list[dict[str, Any]]:
    """Returns a row for all tags together, one for each kind, and one for each of the file's services."""
    verdicts_by_name = read_json_records(directory / VERDICTS_FILE, TypeAdapter(dict[str, Verdicts]))
    if not (names := [*verdicts_by_name][:limit]):
        raise ScenetagError(f"{directory / VERDICTS_FILE} lists no photos.")
    verdicts = [verdicts_by_name[name] for name in names]
    derived = _derive_tags(cache, [directory / name for name in names])
    taggers: dict[str, Sequence[Collection[str]]] = {
        "scenetag": [{tag for result in by_kind.values() for tag in result.tags} for by_kind in derived],
        **{f"scenetag {kind}": [by_kind[kind].tags for by_kind in derived] for kind in derived[0]},
        **{service: [verdict.services.get(service, []) for verdict in verdicts] for service in verdicts[0].services},
    }
    return [{"tagger": name, **summarize_verdicts(tags, verdicts)} for name, tags in taggers.items()]


def _evaluate_classes(cache: FeatureCache, directory: Path, limit: int | None) -> list[dict[str, Any]]:
    """Each subdirectory is named for its photos' subject. Returns a row for each class, then one for all photos.

    An object tag is wrong unless it is the subject, an ancestor of it, or `person`, whom such sets leave unlabeled.
    """
    photos = [photo.path for photo in read_scene_photos(directory, limit=limit) if photo.path.parent != directory]
    if not photos:
        raise ScenetagError(f"{directory} has neither {VERDICTS_FILE} nor a subdirectory of photos for each class.")
    vocabulary = load_keyword_model(cache.settings).vocabulary
    outcomes: dict[str, list[tuple[bool, bool]]] = defaultdict(list)
    for photo, by_kind in zip(photos, _derive_tags(cache, photos, [EMBEDDING_MODEL, "objects"]), strict=True):
        name = photo.parent.name.replace("_", " ").lower()
        subject = vocabulary.find_tag(name) or name
        allowed = {subject, *vocabulary.ancestors.get(subject, ()), PERSON}
        has_name = any(subject in result.tags for result in by_kind.values())
        outcomes[name].append((has_name, not by_kind["object"].tags.keys() <= allowed))
    groups = [*sorted(outcomes.items()), ("all", [outcome for group in outcomes.values() for outcome in group])]
    return [
        {
            "class": name,
            "photos": len(group),
            "own_name": compute_percent(sum(has_name for has_name, _ in group), len(group)),
            "wrong_object_tag": compute_percent(sum(is_wrong for _, is_wrong in group), len(group)),
        }
        for name, group in groups
    ]
