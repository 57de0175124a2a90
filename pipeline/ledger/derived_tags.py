"""Runs derivations and stores their tags, for a new batch and for stale contents. Reads no photo."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np
from sqlalchemy import Connection, text

from scenetag.pipeline.db import tables
from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.db.vector_copy import unpack_vector
from scenetag.pipeline.ledger.file_states import fail_tagged_files
from scenetag.pipeline.ledger.tag_configuration import load_tag_configuration
from scenetag.pipeline.ledger.versions import require_current_versions
from scenetag.pipeline.records import Detection, InferenceResult, Versions
from scenetag.pipeline.tags.catalog import ModelCatalog
from scenetag.pipeline.tags.derivations import DerivedTags, ModelOutputs, TagConfiguration

# Contents per transaction of a refresh.
REFRESH_CHUNK_SIZE = 500
# Scores are stored in single precision, and their last digits depend on the batch size.
SCORE_TOLERANCE = 1e-5
# A refresh of this many contents updates the planner's statistics. The embedded server may stop before autovacuum does.
MIN_ANALYZED_CONTENTS = 2_000

_SELECT_EMBEDDINGS = text("""
    SELECT content_id, vector_send(embedding) FROM ledger.embeddings WHERE content_id = ANY(:ids) AND model = :model""")

_SELECT_DETECTIONS = text(f"""
    SELECT content_id, {", ".join(column.name for column in fields(Detection))} FROM ledger.detections
    WHERE content_id = ANY(:ids) ORDER BY content_id, rank""")

_SELECT_SCORES = """
    SELECT content_id, json_object_agg(tag, score) AS scores FROM {table}
    WHERE content_id = ANY(:ids) AND kind = :kind GROUP BY content_id"""

_UPDATE_FINGERPRINTS = text("""
    UPDATE ledger.contents c SET derivations = updated.derivations
    FROM json_to_recordset(:rows) AS updated (id bigint, derivations jsonb)
    WHERE c.id = updated.id AND c.id = ANY(:ids)""")

# Locks in the order that `store_batch` uses, so the two cannot deadlock.
_LOCK_STALE_CONTENTS = """
    SELECT id, versions, derivations FROM ledger.contents WHERE id IN (
        SELECT id FROM ledger.contents WHERE id > :last_id AND ({is_stale}) ORDER BY id LIMIT :limit)
    ORDER BY sha256 FOR NO KEY UPDATE"""


@dataclass(frozen=True)
class LockedContent:
    """A row of `ledger.contents` that the current transaction has locked."""

    id: int
    versions: Versions
    # By derivation name. A derivation that is absent has not been applied to the stored outputs.
    fingerprints: dict[str, str]
    # The outputs that this transaction stored, which need not be read back.
    new_result: InferenceResult | None = None


def update_derived_tags(
    connection: Connection, catalog: ModelCatalog, contents: Sequence[LockedContent], configuration: TagConfiguration
) -> dict[int, str]:
    """Applies to each of `contents` the derivations that are stale or that read a model of its `new_result`.

    Returns the errors by content id. Such a content keeps its earlier tags of that kind, and stays stale.
    """
    fingerprints = {content.id: _get_valid_fingerprints(catalog, content) for content in contents}
    usable_models = {content.id: catalog.get_usable_models(content.versions) for content in contents}
    input_models: dict[int, frozenset[str]] = defaultdict(frozenset)
    stale_ids: dict[str, list[int]] = defaultdict(list)
    for derivation in catalog.derivations:
        expected = derivation.compute_fingerprint(configuration)
        for content_id, models in usable_models.items():
            if derivation.is_applicable(models) and fingerprints[content_id].get(derivation.name) != expected:
                stale_ids[derivation.name].append(content_id)
                input_models[content_id] |= models & derivation.input_models
                fingerprints[content_id][derivation.name] = expected

    outputs = _load_outputs(connection, catalog, contents, input_models)
    errors = {}
    for derivation in catalog.derivations:
        if stale_outputs := {content_id: outputs[content_id] for content_id in stale_ids[derivation.name]}:
            results = {}
            for content_id, outcome in catalog.apply_derivation(derivation, stale_outputs, configuration).items():
                if isinstance(outcome, DerivedTags):
                    results[content_id] = outcome
                else:
                    errors[content_id] = str(outcome)
                    del fingerprints[content_id][derivation.name]
            derived_ids = [item.id for item in contents if item.id in results and derivation.name in item.fingerprints]
            _store_tags(connection, derivation.kind, results, derived_ids)
    rows = [{"id": content_id, "derivations": by_name} for content_id, by_name in fingerprints.items()]
    connection.execute(_UPDATE_FINGERPRINTS, {"rows": json.dumps(rows), "ids": [*fingerprints]})
    return errors


def refresh_derived_tags(
    database: Database, catalog: ModelCatalog, on_progress: Callable[[int], object] | None = None
) -> int:
    """Applies new and changed derivations to the stored outputs. Returns the number of contents that were stale.

    `on_progress` receives the number so far.
    """
    refreshed_count = last_id = 0
    while catalog.derivations:
        with database.open_transaction() as connection:
            require_current_versions(connection, catalog.versions)
            configuration = load_tag_configuration(connection)
            contents = _lock_stale_contents(connection, catalog, configuration, after_id=last_id)
            if not contents:
                break
            fail_tagged_files(connection, update_derived_tags(connection, catalog, contents, configuration))
        refreshed_count, last_id = refreshed_count + len(contents), max(content.id for content in contents)
        if on_progress:
            on_progress(refreshed_count)
    if refreshed_count >= MIN_ANALYZED_CONTENTS:
        with database.open_transaction() as connection:
            connection.execute(text("ANALYZE (SKIP_LOCKED) ledger.tags"))
    return refreshed_count


def _lock_stale_contents(
    connection: Connection, catalog: ModelCatalog, configuration: TagConfiguration, *, after_id: int
) -> list[LockedContent]:
    conditions, parameters = [], dict[str, object](last_id=after_id, limit=REFRESH_CHUNK_SIZE)
    for index, derivation in enumerate(catalog.derivations):
        conditions.append(
            f"derivations ->> :name_{index} IS DISTINCT FROM :fingerprint_{index} "
            f"AND versions ?& :models_{index} AND versions @> :required_{index}"
        )
        parameters |= {
            f"name_{index}": derivation.name,
            f"fingerprint_{index}": derivation.compute_fingerprint(configuration),
            f"required_{index}": json.dumps(catalog.get_required_versions(derivation)),
            f"models_{index}": [*derivation.required_models],
        }
    query = text(_LOCK_STALE_CONTENTS.format(is_stale=" OR ".join(conditions)))
    return [LockedContent(*row) for row in connection.execute(query, parameters)]


def _get_valid_fingerprints(catalog: ModelCatalog, content: LockedContent) -> dict[str, str]:
    """New outputs invalidate the derivations that read them, and those whose inputs this installation does not know."""
    if content.new_result is None:
        return dict(content.fingerprints)
    unaffected = {item.name for item in catalog.derivations if not item.input_models & content.new_result.models}
    return {name: fingerprint for name, fingerprint in content.fingerprints.items() if name in unaffected}


def _load_outputs(
    connection: Connection,
    catalog: ModelCatalog,
    contents: Sequence[LockedContent],
    input_models: Mapping[int, frozenset[str]],
) -> dict[int, ModelOutputs]:
    """Returns the outputs of `input_models` by content id, querying only those that are not in a `new_result`."""
    outputs: dict[int, ModelOutputs] = {}
    ids_to_query: dict[str, list[int]] = defaultdict(list)
    for content in contents:
        if models := input_models.get(content.id):
            result = content.new_result
            embeddings: dict[str, np.ndarray] = dict(result.embeddings) if result else {}
            outputs[content.id] = ModelOutputs(models, embeddings, list(result.detections) if result else [])
            for model in models - result.models if result else models:
                ids_to_query[model].append(content.id)
    for model, ids in ids_to_query.items():
        if model in catalog.embedding_models:
            for content_id, packed in connection.execute(_SELECT_EMBEDDINGS, {"ids": ids, "model": model}):
                outputs[content_id].embeddings[model] = unpack_vector(packed)
        if model == catalog.detection_model:
            for content_id, *columns in connection.execute(_SELECT_DETECTIONS, {"ids": ids}):
                outputs[content_id].detections.append(Detection(*columns))
    return outputs


def _store_tags(connection: Connection, kind: str, results: Mapping[int, DerivedTags], derived_ids: list[int]) -> None:
    """`results` is by content id. `derived_ids` have earlier results, most of which a changed mapping leaves equal."""
    for table, scores in (
        (tables.tags, {key: result.tags for key, result in results.items()}),
        (tables.tag_groups, {key: result.groups for key, result in results.items()}),
    ):
        if derived_ids:
            query = text(_SELECT_SCORES.format(table=table)).bindparams(ids=derived_ids, kind=kind)
            stored = {row.content_id: row.scores for row in connection.execute(query)}
            scores = {key: by_tag for key, by_tag in scores.items() if not _are_equal(stored.get(key), by_tag)}
        tables.replace_tags(connection, table, kind, scores)
    scenes = {key: result.scenes for key, result in results.items() if result.scenes is not None}
    rows = [
        {"content_id": content_id, "rank": rank, "category": category, "score": score}
        for content_id, ranked in scenes.items()
        for rank, (category, score) in enumerate(ranked, start=1)
    ]
    tables.replace_rows(connection, tables.scenes, [*scenes], rows)


def _are_equal(stored: Mapping[str, float] | None, scores: Mapping[str, float]) -> bool:
    if stored is None or stored.keys() != scores.keys():
        return False
    return all(abs(stored[tag] - score) <= SCORE_TOLERANCE for tag, score in scores.items())
