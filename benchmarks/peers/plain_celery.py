"""Plain Celery: a prefork worker, one photo a task, Pillow's full decode, eager PyTorch."""

import functools
import os
import subprocess
import sys

from celery import Celery, signals

from benchmarks.peers.job import WARM_UP_PREFIX, Job
from benchmarks.peers.results import ResultStore

job = Job.read_environment()
app = Celery(broker=os.environ["SCENETAG_BROKER_URL"])
app.conf.update(worker_proc_alive_timeout=600, worker_prefetch_multiplier=1, task_ignore_result=True)


@signals.worker_init.connect
def import_before_forking(**_):
    """Lets the forked children share the libraries' memory."""
    import torchvision  # noqa: F401

    import benchmarks.peers.models  # noqa: F401


@functools.cache
def load_worker_state():
    from benchmarks.peers.models import Models

    models, results = Models.create_eager(job.models, threads=job.threads, batch=1), ResultStore(job)
    results.mark_ready()
    return models, results


@signals.worker_process_init.connect
def load_in_each_child(**_):
    load_worker_state()


@signals.task_failure.connect
def stop_on_failure(**_):
    """Without this, the benchmark would wait for the failed photo until its timeout."""
    app.control.shutdown()


@app.task(name="tag")
def tag_photo(key):
    from benchmarks.peers.plain_decode import open_upright, resize_with_pillow

    models, results = load_worker_state()
    results.store_results(
        models.tag_batch({key: resize_with_pillow(open_upright(job.fetch_object(key)), models.sides)})
    )


def main():
    flags = ["--without-gossip", "--without-mingle", "--without-heartbeat", f"--concurrency={job.workers}"]
    worker = subprocess.Popen([sys.executable, "-m", "celery", "--app", __spec__.name, "worker", *flags])
    results, warm_up = ResultStore(job), job.list_keys(WARM_UP_PREFIX)
    for key in warm_up:
        tag_photo.delay(key)
    results.wait_for_rows("ready", job.workers)
    results.wait_for_rows("photos", len(warm_up))
    keys = job.list_keys(job.prefix)
    results.mark_ready()
    for key in keys:
        tag_photo.delay(key)
    sys.exit(worker.wait())


if __name__ == "__main__":
    main()
