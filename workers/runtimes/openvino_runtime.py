"""The CPU runtime. Each core infers one photo at a time, so no result depends on the rest of its batch."""

import functools
import logging
import mmap
import os
import platform
import queue
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import openvino
from filelock import FileLock

from scenetag.pipeline.cores import has_cpu_flag
from scenetag.pipeline.settings import Settings
from scenetag.workers.decoding.inputs import ResizedInputs
from scenetag.workers.runtimes.interface import Forward, ModuleFactory, Outputs

# Raise it when a change to the code changes what a module of the same name compiles to.
COMPILER_VERSION = 2

log = logging.getLogger(__name__)


class _CompiledModel:
    def __init__(self, file: Path, sides: Sequence[int], core_count: int, *, int8: bool) -> None:
        # With CPU pinning, two workers on one machine would both use its first cores.
        config: dict[str, Any] = {
            "NUM_STREAMS": core_count,
            "INFERENCE_NUM_THREADS": core_count,
            "ENABLE_CPU_PINNING": False,
        }
        if not int8:  # With int8, the remaining float operations use bfloat16 if the CPU supports it.
            config["INFERENCE_PRECISION_HINT"] = "f32"
        with file.with_suffix(".bin").open("rb") as weights:
            mapped = mmap.mmap(weights.fileno(), 0, access=mmap.ACCESS_COPY)
        # The model points into the mapping, but does not keep it alive.
        self._weights = openvino.Tensor(np.frombuffer(mapped, np.uint8), shared_memory=True)
        core = openvino.Core()
        model = core.compile_model(core.read_model(file.read_bytes(), self._weights), "CPU", config)
        # Compiling repacks nearly all the weights, so the file's pages would only double the memory in use.
        mapped.madvise(mmap.MADV_DONTNEED)
        self._sides = sides
        self._idle_requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for _ in range(core_count):
            self._idle_requests.put(model.create_infer_request())

    def infer_photo(self, inputs: ResizedInputs) -> Outputs:
        request = self._idle_requests.get()
        try:
            return tuple(output[0] for output in request.infer([inputs[side][None] for side in self._sides]).values())
        finally:
            self._idle_requests.put(request)


class OpenVinoRuntime:
    device = "cpu"

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # On Arm, OpenVINO only emulates int8, in floats.
        self.int8 = platform.machine() == "x86_64" if settings.precision == "auto" else settings.precision == "int8"
        # VNNI accumulates int8 products in 32 bits.
        self._saturating = self.int8 and not has_cpu_flag("vnni")
        # One pool for all modules, so that a core goes straight from one model's last photo to the next one's first.
        self._thread_pool = ThreadPoolExecutor(settings.usable_cores)

    def load_module(self, factory: ModuleFactory) -> Forward:
        compiled = _CompiledModel(
            self._ensure_converted(factory), factory.sides, self._settings.usable_cores, int8=self.int8
        )
        return functools.partial(self._thread_pool.map, compiled.infer_photo)

    def _ensure_converted(self, factory: ModuleFactory) -> Path:
        """Returns the module's file in OpenVINO's format. One process converts it, and renames it into the cache."""
        release = openvino.get_version().split("-")[0]
        name = factory.get_cache_key(int8=self.int8) + ("-saturating" if self._saturating else "")
        directory = self._settings.cache / "compiled" / f"{name}-c{COMPILER_VERSION}-openvino-{release}"
        if not directory.exists():
            with FileLock(f"{directory}.lock"):
                if not directory.exists():
                    self._convert_module(factory, Path(f"{directory}.partial")).rename(directory)
        return directory / "model.xml"

    def _convert_module(self, factory: ModuleFactory, directory: Path) -> Path:
        import torch

        module = factory.build_module(self._settings.trunks_dir, int8=self.int8, saturating=self._saturating)
        log.info("Compiling %s for the CPU, once.", factory.get_cache_key(int8=self.int8))
        examples = tuple(torch.zeros(1, side, side, 3, dtype=torch.uint8) for side in factory.sides)
        model = openvino.convert_model(
            torch.export.export(module, examples), input=[example.shape for example in examples]
        )
        openvino.save_model(model, directory / "model.xml", compress_to_fp16=False)
        for file in directory.iterdir():
            with file.open("rb") as written:
                os.fsync(
                    written.fileno()
                )  # Otherwise a power failure could leave the renamed directory with empty files.
        return directory
