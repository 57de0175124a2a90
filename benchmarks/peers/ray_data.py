"""Ray Data: `read_images`, or scenetag's reduced-size decode, and then batched actors with eager PyTorch."""

import os

# Ray reads these as it is imported. The second keeps it on loopback, on Linux too.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")

import numpy as np
import pyarrow.fs
import ray
from PIL import Image
from ray._private.node import Node

from benchmarks.peers.job import WARM_UP_PREFIX, Job
from benchmarks.peers.results import ResultStore
from scenetag.pipeline.cores import count_usable_cores
from scenetag.pipeline.settings import Settings
from scenetag.workers.decoding.inputs import resize_inputs
from scenetag.workers.models.registry import ModelRegistry

OBJECT_STORE_BYTES = 2**30
STARTUP_TIMEOUT_SECONDS = 600


def decode_reduced(row, sides):
    from scenetag.workers.decoding.decode import decode_photo

    inputs = resize_inputs(decode_photo(row["bytes"]).image, sides)
    return {"path": row["path"], **{str(side): pixels for side, pixels in inputs.items()}}


class TaggingActor:
    def __init__(self, job):
        from benchmarks.peers.models import Models

        self.models, self.results = (
            Models.create_eager(job.models, threads=job.threads, batch=job.batch),
            ResultStore(job),
        )
        # No photo is read until every actor is ready, so the warm-up uses a blank image.
        self.models.infer_batch([resize_inputs(Image.new("RGB", (8, 8)), self.models.sides)])
        self.results.mark_ready()

    def __call__(self, batch):
        if "image" in batch:
            inputs = [resize_inputs(Image.fromarray(image), self.models.sides) for image in batch["image"]]
        else:
            inputs = [{side: batch[str(side)][row] for side in self.models.sides} for row in range(len(batch["path"]))]
        keys = [path.removeprefix("s3://").partition("/")[2] for path in batch["path"]]
        self.results.store_results(self.models.tag_batch(dict(zip(keys, inputs, strict=True))))
        return {"photos": np.array([len(keys)])}


def read_dataset(job, prefix, blocks):
    registry = ModelRegistry(Settings())
    sides = registry.get_input_sides(job.models)
    filesystem = pyarrow.fs.S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"], region="us-east-1")
    options = {"filesystem": filesystem, "include_paths": True, "override_num_blocks": blocks}
    if job.reduced_decode:
        files = ray.data.read_binary_files(f"{job.bucket}/{prefix}", **options)
        return files.map(decode_reduced, fn_kwargs={"sides": sides})
    return ray.data.read_images(f"{job.bucket}/{prefix}", size=(max(sides),) * 2, mode="RGB", **options)


def start_ray():
    # Even with the dashboard and usage statistics disabled, the API server would query cloud metadata endpoints.
    assert hasattr(Node, "start_api_server")
    Node.start_api_server = lambda *_, **__: None
    ray.init(
        address="local",
        num_cpus=count_usable_cores(),
        num_gpus=0,
        resources={"TPU": 0},
        include_dashboard=False,
        object_store_memory=OBJECT_STORE_BYTES,
        _system_config={"idle_worker_killing_time_threshold_ms": 1000 * STARTUP_TIMEOUT_SECONDS},
    )
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    # Otherwise photos would be read while the models load, before the timing starts.
    context.wait_for_min_actors_s = STARTUP_TIMEOUT_SECONDS


def main():
    job = Job.read_environment()
    start_ray()
    # Starts the reader processes, so that their imports are excluded from the timing.
    read_dataset(job, WARM_UP_PREFIX, len(job.list_keys(WARM_UP_PREFIX))).materialize()
    photos = read_dataset(job, job.prefix, len(job.list_keys(job.prefix)) // job.batch)
    # The actors reserve no CPU, so reading and inference can each use any idle core.
    pool = ray.data.ActorPoolStrategy(size=job.workers)
    tagged = photos.map_batches(
        TaggingActor,
        fn_constructor_args=[job],
        batch_size=job.batch,
        compute=pool,
        num_cpus=0,
        # A separate runtime environment stops the actors from reusing the warmed-up reader processes.
        runtime_env={"env_vars": {"OMP_NUM_THREADS": str(job.threads)}},
    )
    tagged.materialize()
    print(tagged.stats())


if __name__ == "__main__":
    main()
