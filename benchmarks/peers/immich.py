"""A reimplementation of how Immich embeds a photo: a JPEG preview, then ONNX Runtime in fp32, one photo at a time.

With the argument `export`, it writes the ONNX model that Immich would download.
"""

import io
import os
import sys
from concurrent.futures import ThreadPoolExecutor

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from PIL import Image

from benchmarks.peers.job import WARM_UP_PREFIX, Job
from benchmarks.peers.plain_decode import open_upright, resize_with_pillow
from benchmarks.peers.results import ResultStore, build_embedding_row
from scenetag.pipeline.settings import Settings
from scenetag.workers.models.backbones import EMBEDDING_SIDE, SIGLIP

PREVIEW_SIDE, PREVIEW_QUALITY = 1440, 80
MODEL_PATH = Settings().cache / "benchmark" / f"{SIGLIP.version}.onnx"


def export_model():
    import torch

    from scenetag.workers.models.networks import Network

    example = torch.zeros(1, EMBEDDING_SIDE, EMBEDDING_SIDE, 3, dtype=torch.uint8)
    temporary_path = MODEL_PATH.with_suffix(".partial")
    network = Network(SIGLIP, Settings().trunks_dir)
    torch.onnx.export(network, (example,), temporary_path, input_names=["pixels"], external_data=False, verbose=False)
    temporary_path.rename(MODEL_PATH)


def encode_preview(content):
    """Returns a JPEG whose shorter side is 1440 px. The original is downscaled while decoding, as libvips does."""
    image = open_upright(content, draft_side=PREVIEW_SIDE)
    if (scale := PREVIEW_SIDE / min(image.size)) < 1:
        image = image.resize([round(side * scale) for side in image.size], Image.Resampling.BILINEAR)
    file = io.BytesIO()
    image.save(file, "JPEG", quality=PREVIEW_QUALITY)
    return file.getvalue()


def main():
    job = Job.read_environment()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = job.threads, 1
    session, results = onnxruntime.InferenceSession(MODEL_PATH, options, ["CPUExecutionProvider"]), ResultStore(job)

    def embed_photo(key):
        inputs = resize_with_pillow(open_upright(encode_preview(job.fetch_object(key))), [EMBEDDING_SIDE])
        ((embedding,),) = session.run(None, {"pixels": inputs[EMBEDDING_SIDE][None]})
        results.store_results(
            {key: {"embeddings": [build_embedding_row("search", embedding / np.linalg.norm(embedding))]}}
        )

    warm_up, keys = job.list_keys(WARM_UP_PREFIX), job.list_keys(job.prefix)
    with ThreadPoolExecutor(job.workers) as executor:
        list(executor.map(embed_photo, warm_up))
        results.mark_ready()
        list(executor.map(embed_photo, keys))


if __name__ == "__main__":
    onnxruntime.disable_telemetry_events()
    if sys.argv[1:] != ["export"]:
        main()
    elif not MODEL_PATH.exists():
        export_model()
