"""Runs the `scenetag` command with test components. `TinyFleet` starts it, and selects variants by environment."""

import os

from scenetag import cli
from scenetag.workers.batch.components import Components
from scenetag.workers.decoding.decoder_process import DecoderPool
from scenetag.workers.models.inference import InferenceEngine
from tests.support.tiny_model import NullDecoders, TinyEngine, create_tiny_registry


def create_faulty_decoders(settings):
    timeout_seconds = settings.decode_timeout_seconds
    return DecoderPool(settings.usable_cores, timeout_seconds=timeout_seconds, module="tests.support.faulty_decoder")


class SmallGpuGraph:
    """A network that runs out of memory on more than TINY_GPU_CAPACITY photos."""

    sides = (224,)

    def build_module(self, *_, **__):
        import torch

        def run_network(pixels):
            if len(pixels) > int(os.environ["TINY_GPU_CAPACITY"]):
                raise torch.OutOfMemoryError
            return (torch.ones(len(pixels), 768),)

        return run_network


def create_small_gpu_engine(settings, registry):
    """Uses the GPU's runtime, on the CPU."""
    from scenetag.workers.runtimes.torch_runtime import TorchRuntime

    registry.graphs["search"] = SmallGpuGraph()
    return InferenceEngine(settings, registry, TorchRuntime(settings, "cpu"))


def main():
    cli.main(
        Components(
            create_registry=create_tiny_registry,
            create_engine=create_small_gpu_engine if "TINY_GPU_CAPACITY" in os.environ else TinyEngine,
            create_decoders=NullDecoders if "TINY_NULL_DECODERS" in os.environ else create_faulty_decoders,
        )
    )
