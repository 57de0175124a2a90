"""A uniform random sample of a query's matches, at a cost that does not grow with their number."""

import math
import random
from dataclasses import dataclass

from scenetag.pipeline.search.selection import Selection, format_id_array

# Up to this many matches, the sample is all of them.
MAX_EXACT_MATCHES = 8_000
SAMPLE_SIZE = 4_000
# Up to about this many matches are listed, which gives their exact number. Beyond it, random content ids are tested.
MAX_LISTED_MATCHES = 20_000
# The ids that are tested to estimate the number of matches, and the most that are tested to draw the sample.
PILOT_PROBES, MAX_PROBES = 2_000, 25_000


@dataclass(frozen=True)
class MatchSample:
    # One for each sampled photo.
    content_ids: list[int]
    # May be an estimate if it exceeds the sample's size.
    match_count: int


def sample_matches(selection: Selection) -> MatchSample:
    """Seeded, so that an unchanged library gives the same sample."""
    generator = random.Random(0)
    (bounds,) = selection.fetch_rows("SELECT min(id) AS first, max(id) AS last FROM ledger.contents")
    all_ids = range(bounds["first"] or 0, (bounds["last"] or 0) + 1)

    def probe_contents(probe_count: int) -> MatchSample:
        probed_ids = sorted(generator.sample(all_ids, min(probe_count, len(all_ids))))
        # OFFSET 0 keeps the planner to testing the ids one by one.
        (row,) = selection.fetch_rows(f"""
            SELECT coalesce(array_agg(probed.id), '{{}}') AS ids
            FROM unnest(CAST({selection.bind_value(format_id_array(probed_ids))} AS bigint[])) AS probed (id),
                LATERAL (SELECT {selection.rows} AND f.content_id = probed.id OFFSET 0) matches""")
        return MatchSample(row["ids"], round(len(row["ids"]) * len(all_ids) / len(probed_ids)))

    if len(all_ids) > MAX_LISTED_MATCHES and (pilot := probe_contents(PILOT_PROBES)).match_count > MAX_LISTED_MATCHES:
        sample = probe_contents(min(MAX_PROBES, math.ceil(SAMPLE_SIZE * len(all_ids) / pilot.match_count)))
        # The pilot overestimates if it hits a content with very many copies, which the sample may then miss.
        if not sample.content_ids:
            sample = pilot
    else:
        (row,) = selection.fetch_rows(f"SELECT coalesce(array_agg(f.content_id), '{{}}') AS ids {selection.rows}")
        sample = MatchSample(sorted(row["ids"]), len(row["ids"]))
    if len(sample.content_ids) > MAX_EXACT_MATCHES:
        return MatchSample(generator.sample(sample.content_ids, SAMPLE_SIZE), sample.match_count)
    return sample
