"""Times tag queries, counts, keyword derivation, vector search, teaching and a cold CLI. See docs/search.md."""

import argparse
import functools
import os
import subprocess
import sys
from pathlib import Path

# As in `scenetag backfill`. NumPy reads it on import.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
from search_library import blend_embeddings, is_filled, populate_library
from search_tags import RESULT_LIMIT, build_report_row, report_keyword_derivation, report_tag_queries, time_call

from scenetag.cli.output import print_message, print_table
from scenetag.pipeline.db.connections import open_database
from scenetag.pipeline.search import custom_tags
from scenetag.pipeline.search.index import ensure_vector_index
from scenetag.pipeline.search.query import Query, QueryEmbedding, parse_filters
from scenetag.pipeline.search.ranking import find_photos
from scenetag.pipeline.search.vectors import format_vector
from scenetag.pipeline.settings import Settings
from scenetag.workers.models.backbones import SIGLIP
from scenetag.workers.models.siglip.text_encoder import TextEncoder
from scenetag.workers.search.custom_tags import fit_rule
from scenetag.workers.search.query_embeddings import TextEmbedder

REAL_PHOTOS = 400
VECTOR_FILTERS = {"all": [], "10%": ["tenth"], "1%": ["hundredth"], "0.01%": ["ten-thousandth"]}
TEXTS = [
    "a dog", "a cat asleep on a sofa", "two kids with a kite on the beach", "a red car", "people at a dinner table",
    "a train at a station", "sailing boats in a harbour", "a woman riding a horse", "sheep on a green hill", "sunset",
    "a bird on a branch", "ein Flugzeug am Himmel", "un vélo contre un mur", "一只猫", "a birthday party", "snow",
    "a living room with a television", "bottles of wine", "a motorcycle race", "an old black and white portrait",
]  # fmt: skip


def load_real_embeddings(photos, cache_path):
    if not cache_path.exists():
        from scenetag.workers.training.features import FeatureCache
        from scenetag.workers.training.objects.datasets import read_object_set

        paths = [photo.path for photo in read_object_set(photos, limit=REAL_PHOTOS).photos]
        if len(paths) < 2 * len(TEXTS):
            sys.exit(f"{photos} has fewer than {2 * len(TEXTS)} photos.")
        vectors = FeatureCache(Settings()).embed_photos(SIGLIP, paths).numpy()
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        np.save(cache_path, vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
    return np.load(cache_path)


def time_vector_queries(database, kind, vectors):
    rows = []
    for selectivity, tags in VECTOR_FILTERS.items():
        queries = [
            Query(parse_filters(tags=tags), QueryEmbedding(format_vector(vector), SIGLIP.version)) for vector in vectors
        ]
        exact_results = [find_photos(database, query, limit=RESULT_LIMIT, exact=True) for query in queries]
        milliseconds, results = zip(
            *(time_call(find_photos, database, query, limit=RESULT_LIMIT) for query in queries), strict=True
        )
        hits = sum(
            len(get_photo_ids(result) & get_photo_ids(exact_result))
            for result, exact_result in zip(results, exact_results, strict=True)
        )
        recall = hits / max(1, sum(len(exact_result.photos) for exact_result in exact_results))
        at_500 = min(len(find_photos(database, query, limit=500).photos) for query in queries[:3])
        rows.append(
            build_report_row(f"{kind}, {selectivity}", milliseconds, recall=f"{recall:.3f}", rows_at_limit_500=at_500)
        )
    return rows


def get_photo_ids(result):
    return {photo["photo_id"] for photo in result.photos}


def time_teaching(database, settings):
    definition = custom_tags.CustomTagDefinition("benchmark", "a dog")
    rule = fit_rule(database, TextEmbedder(settings), definition)
    preview_ms, report = time_call(custom_tags.preview_rule, database, rule)
    apply_ms, _ = time_call(custom_tags.store_custom_tag, database, definition, rule)
    custom_tags.remove_custom_tag(database, definition.tag)
    return f"teach: {(preview_ms + apply_ms) / 1000:.1f} s to preview and tag {report['photos']:,} matches"


def time_cold_search(settings):
    """Each run also starts and stops the embedded Postgres."""
    environment = {**os.environ, "SCENETAG_HOME": str(settings.home), "SCENETAG_DATABASE_URL": ""}
    commands = [[sys.executable, "-m", "scenetag", "search", text] for text in TEXTS[:5]]
    runs = [
        time_call(subprocess.run, command, env=environment, check=True, capture_output=True) for command in commands
    ]
    return [build_report_row("scenetag search TEXT, cold", [milliseconds for milliseconds, _ in runs])]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="real photos, from whose embeddings the synthetic ones are blended")
    parser.add_argument("--folder", type=Path, required=True, help="where the libraries are kept for the next run")
    parser.add_argument("--tagged", type=int, default=1_000_000, help="photos for the tag queries; 0 skips them")
    parser.add_argument("--derived", type=int, default=100_000, help="photos to derive keywords for; 0 skips it")
    parser.add_argument("--embedded", type=int, default=250_000, help="photos for the rest; 0 skips it")
    arguments = parser.parse_args()
    cache_path = arguments.folder / f"{SIGLIP.version}-real.npy"

    if arguments.tagged:
        report_tag_queries(arguments.folder / f"keywords-{arguments.tagged}", arguments.tagged)

    if arguments.derived:
        home = arguments.folder / f"{SIGLIP.version}-derived-{arguments.derived}"
        report_keyword_derivation(home, arguments.derived, load_real_embeddings(arguments.photos, cache_path))

    if arguments.embedded:
        settings = Settings(home=arguments.folder / f"{SIGLIP.version}-{arguments.embedded}", database_url=None)
        held_out, blended = np.split(load_real_embeddings(arguments.photos, cache_path), [len(TEXTS)])
        with open_database(settings) as database:
            if not is_filled(database):
                print_message("Filling the library of embeddings, once.")
                generate_embeddings = functools.partial(blend_embeddings, blended)
                populate_library(database, arguments.embedded, keywords=True, generate_embeddings=generate_embeddings)
                print(f"index: {time_call(ensure_vector_index, database)[0] / 1000:.1f} s to build")
            ensure_vector_index(database)
            print(f"\nTop {RESULT_LIMIT} by vector among {arguments.embedded:,} photos")
            by_text = time_vector_queries(database, "text", TextEncoder(settings.trunks_dir).embed_texts(TEXTS))
            print_table(by_text + time_vector_queries(database, "photo", held_out), decimals=1)
            print(f"\n{time_teaching(database, settings)}\n")
        print_table(time_cold_search(settings), decimals=1)


if __name__ == "__main__":
    main()
