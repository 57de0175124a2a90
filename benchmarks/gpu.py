"""Checks the GPU runtime against the CPU, and times it against eager half precision with a DataLoader.

    python -m benchmarks.gpu [--photos 4096] [--batch 64]

It needs no database, queue or download: the backbones have seeded random weights and cost the same as the real ones.
They detect no real objects, so the cost of merging boxes may differ from that on a real library.
`--device cpu` tests the script without a GPU.
"""

import argparse
import collections
import dataclasses
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
import transformers

from benchmarks.peers.plain_decode import open_upright, resize_with_pillow
from benchmarks.throughput.library import JPEG_12MP, Library
from scenetag.pipeline.records import InferenceResult, Metadata
from scenetag.pipeline.settings import Settings
from scenetag.workers.decoding.decoder_process import DecoderPool
from scenetag.workers.models.builtin import BUILTIN_MODEL_NAMES
from scenetag.workers.models.checkpoints import WEIGHTS_FILE, LocalWeights, compute_file_sha256
from scenetag.workers.models.graphs import Graph
from scenetag.workers.models.inference import InferenceEngine
from scenetag.workers.models.registry import ModelRegistry
from scenetag.workers.runtimes.torch_runtime import TorchRuntime
from scenetag.workers.training.features import save_tensors

DISTINCT_PHOTOS = 32
LOADER_WORKERS = 16
PREFETCH_BATCHES = 4
MIN_COSINE = 0.995


def install_random_backbones(registry, directory):
    """Replaces each graph's backbone with a randomly initialized one of the same architecture."""

    def scale_residual_branches(resnet):
        # Without this scaling, each residual block would double the activations until float16 overflows.
        return {name: value * 0.2 if "bn3.weight" in name else value for name, value in resnet.state_dict().items()}

    torch.manual_seed(0)
    detr = scale_residual_branches(torchvision.models.resnet50())
    detr = {f"model.backbone.conv_encoder.model.{name}": value for name, value in detr.items() if name[:3] != "fc."}
    projection = torch.nn.Conv2d(2048, 256, 1).state_dict(prefix="model.input_projection.")
    save_tensors(directory / "objects" / WEIGHTS_FILE, detr | projection)
    wrn = timm.create_model(registry.graphs["scenes"].backbone.architecture, zero_init_last=False)
    save_tensors(directory / "scenes" / WEIGHTS_FILE, scale_residual_branches(wrn))
    transformers.SiglipVisionModel(transformers.SiglipVisionConfig()).save_pretrained(directory / "search")
    for model, graph in registry.graphs.items():
        weights = LocalWeights(directory / model, compute_file_sha256(directory / model / WEIGHTS_FILE))
        registry.graphs[model] = dataclasses.replace(
            graph, backbone=dataclasses.replace(graph.backbone, checkpoint=weights)
        )


def measure_agreement(registry, settings, device, inputs):
    """Returns the minimum cosine similarity to CPU fp32, for each backbone's features and the detector's logits."""
    cosines = {}
    for name, graph in {
        **registry.graphs,
        "objects trunk": Graph(registry.graphs["objects"].backbone, (384,)),
    }.items():
        actual, expected = (
            list(TorchRuntime(settings, runtime_device).load_module(graph)(inputs))
            for runtime_device in (device, "cpu")
        )
        # Windows with nearly equal scores can swap ranks, so their logits are sorted before comparison.
        select_output = (
            (lambda outputs: np.sort(outputs[2], axis=None))
            if name == "objects"
            else (lambda outputs: outputs[0].ravel())
        )
        pairs = (torch.from_numpy(np.stack([*map(select_output, side)])) for side in (actual, expected))
        cosines[name] = round(torch.cosine_similarity(*pairs).min().item(), 5)
    return cosines


class EagerRuntime:
    def __init__(self, device):
        self.device = device

    def load_module(self, graph):
        precision = torch.float16 if self.device == "cuda" else torch.float32
        module = graph.build_module(None, int8=False).to(self.device, precision)

        @torch.inference_mode()
        def forward(batch):
            pixels = [batch[0][side].to(self.device, non_blocking=True) for side in graph.sides]
            outputs = [part.float() if part.is_floating_point() else part for part in module(*pixels)]
            return zip(*(part.cpu().numpy() for part in outputs), strict=True)

        return forward


class PillowDataset(torch.utils.data.Dataset):
    def __init__(self, paths, sides):
        self.paths, self.sides = paths, sides

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        inputs = resize_with_pillow(open_upright(self.paths[index].read_bytes()), self.sides)
        return {side: torch.tensor(pixels) for side, pixels in inputs.items()}


def iter_data_loader_batches(paths, sides, settings):
    """The DataLoader stacks each batch, so every photo's entry refers to the whole batch's tensors."""
    workers, pinned = min(LOADER_WORKERS, settings.usable_cores), torch.cuda.is_available()
    photos = PillowDataset(paths, sides)
    for stacked in torch.utils.data.DataLoader(photos, settings.batch_size, num_workers=workers, pin_memory=pinned):
        yield [stacked] * len(stacked[max(sides)])


def iter_decoder_pool_batches(paths, sides, settings):
    decoders = DecoderPool(settings.usable_cores, timeout_seconds=settings.decode_timeout_seconds)
    with ThreadPoolExecutor(2 * settings.usable_cores) as executor:
        prefetched = collections.deque()
        for start in range(0, len(paths), settings.batch_size):
            batch = paths[start : start + settings.batch_size]
            prefetched.append(executor.map(lambda path: decoders.decode(path.read_bytes(), sides)[1], batch))
            if len(prefetched) > PREFETCH_BATCHES:
                yield list(prefetched.popleft())
        yield from map(list, prefetched)
    decoders.close()


def measure_photos_per_second(engine, batches, warm_up):
    """The timing includes the startup of the decoding processes, for both implementations."""

    def tag_batch(batch):
        engine.run_models(
            [(inputs, InferenceResult(Metadata(0, 0), frozenset(BUILTIN_MODEL_NAMES))) for inputs in batch]
        )
        return len(batch)

    tag_batch(warm_up)
    started_at = time.perf_counter()
    return round(sum(map(tag_batch, batches)) / (time.perf_counter() - started_at), 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=int, default=4096)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU.")
    settings = Settings(batch_size=options.batch)
    registry = ModelRegistry(settings)
    sides = registry.get_input_sides(registry.names)
    distinct = Library(None, settings.cache / "benchmark").generate_photos(
        JPEG_12MP, min(DISTINCT_PHOTOS, options.photos)
    )
    paths = [distinct[index % len(distinct)] for index in range(options.photos)]
    with tempfile.TemporaryDirectory() as directory:
        install_random_backbones(registry, Path(directory))
        (first_batch,) = iter_decoder_pool_batches(paths[: options.batch], sides, settings)
        cosines = measure_agreement(registry, settings, options.device, first_batch[:3])
        engine = InferenceEngine(settings, registry, TorchRuntime(settings, options.device))
        scenetag_speed = measure_photos_per_second(
            engine, iter_decoder_pool_batches(paths, sides, settings), first_batch
        )
        scenetag_inference_speed = measure_photos_per_second(
            engine, [first_batch] * (options.photos // options.batch), first_batch
        )
        (first_batch,) = iter_data_loader_batches(paths[: options.batch], sides, settings)
        engine = InferenceEngine(settings, registry, EagerRuntime(options.device))
        eager_speed = measure_photos_per_second(engine, iter_data_loader_batches(paths, sides, settings), first_batch)
        eager_inference_speed = measure_photos_per_second(
            engine, [first_batch] * (options.photos // options.batch), first_batch
        )
    device = torch.cuda.get_device_name() if options.device == "cuda" else "cpu"
    speeds = {"scenetag": scenetag_speed, "eager": eager_speed, "ratio": round(scenetag_speed / eager_speed, 2)}
    speeds["without_decoding"] = {"scenetag": scenetag_inference_speed, "eager": eager_inference_speed}
    print(json.dumps({"device": device, "cores": settings.usable_cores, "cosines": cosines, **speeds}, indent=1))
    if not all(cosine >= MIN_COSINE for cosine in cosines.values()):
        sys.exit(f"A cosine is below {MIN_COSINE}.")


if __name__ == "__main__":
    main()
