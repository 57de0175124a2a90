"""scenetag's decoding and inference, overlapped. The timing excludes the queue, the store and the database."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.peers.job import WARM_UP_PREFIX, Job
from benchmarks.peers.models import Models
from benchmarks.peers.results import ResultStore
from scenetag.pipeline.cores import enable_batch_scheduling
from scenetag.pipeline.settings import Settings
from scenetag.workers.decoding.decode import decode_photo
from scenetag.workers.decoding.inputs import resize_inputs


def main():
    enable_batch_scheduling()
    job, settings = Job.read_environment(), Settings()
    models, results = Models(job.models, settings), ResultStore(job)
    executor = ThreadPoolExecutor(settings.usable_cores)

    for prefix in (WARM_UP_PREFIX, job.prefix):
        contents = {key: job.fetch_object(key) for key in job.list_keys(prefix)}
        results.mark_ready()
        decoded = executor.map(
            lambda content: resize_inputs(decode_photo(content).image, models.sides), contents.values()
        )
        inference_results = []
        while batch := list(itertools.islice(decoded, settings.batch_size)):
            inference_results += models.infer_batch(batch)
        finished_at = time.time()
        results.store_results(
            dict(zip(contents, map(models.build_rows, inference_results), strict=True)), finished_at=finished_at
        )


if __name__ == "__main__":
    main()
