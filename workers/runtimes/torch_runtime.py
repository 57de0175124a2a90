"""The GPU runtime: fp16 or fp32, channels last, and batches of a fixed shape replayed as CUDA graphs.

It runs on a CPU too, eagerly and in fp32, which is the reference for tests and benchmarks.
"""

import logging
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from scenetag.pipeline.errors import ServiceUnavailableError
from scenetag.pipeline.settings import Settings
from scenetag.workers.decoding.inputs import ResizedInputs
from scenetag.workers.runtimes.interface import Forward, ModuleFactory, Outputs

WARM_UP_RUNS = 3
OUT_OF_MEMORY_MESSAGE = "The GPU has no memory for one photo. Free it, or set SCENETAG_DEVICE=cpu."
# cuBLAS, cuDNN and the CUDA runtime allocate outside PyTorch's allocator, and fail with a plain RuntimeError.
_ALLOCATION_FAILURE = re.compile(r"CU(BLAS|DNN)_STATUS_\w*ALLOC(ATION)?_FAILED|CUDA error: out of memory")

Step = Callable[..., tuple[Tensor, ...]]

log = logging.getLogger(__name__)


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(_ALLOCATION_FAILURE.search(str(error)))


class TorchRuntime:
    int8 = False

    def __init__(self, settings: Settings, device: torch.device | str) -> None:
        self._settings = settings
        self._device = torch.device(device)
        self.device = self._device.type
        self.dtype = torch.float16 if self.device == "cuda" and settings.precision != "fp32" else torch.float32
        self._batch_size = settings.batch_size
        if settings.threads:
            torch.set_num_threads(settings.threads)

    def load_module(self, factory: ModuleFactory) -> Forward:
        module = factory.build_module(self._settings.trunks_dir, int8=False)
        try:
            step: Step = CudaGraph(module, self._device, self.dtype) if self.device == "cuda" else module
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise ServiceUnavailableError(OUT_OF_MEMORY_MESSAGE) from None

        def start_inference(photos: Sequence[ResizedInputs]) -> Iterator[Outputs]:
            started: list[Iterator[Outputs]] = []
            while photos:
                batch = photos[: self._batch_size]
                try:
                    started.append(self._start_batch(step, factory.sides, batch))
                    photos = photos[len(batch) :]
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                    if len(batch) == 1:
                        raise ServiceUnavailableError(OUT_OF_MEMORY_MESSAGE) from None
                    self._batch_size = len(batch) // 2
                    log.warning("The GPU is out of memory. Continuing in batches of %d.", self._batch_size)
            return (outputs for batch in started for outputs in batch)

        return start_inference

    @torch.no_grad()
    def _start_batch(self, step: Step, sides: Sequence[int], batch: Sequence[ResizedInputs]) -> Iterator[Outputs]:
        """On a GPU nothing here blocks: copies are from and to pinned memory, and are queued with the kernels."""
        on_gpu = self.device == "cuda"
        inputs = [torch.empty(len(batch), side, side, 3, dtype=torch.uint8, pin_memory=on_gpu) for side in sides]
        for side, pixels in zip(sides, inputs, strict=True):
            np.stack([photo[side] for photo in batch], out=pixels.numpy())
        outputs = [output.to("cpu", non_blocking=True) for output in step(*inputs)]
        copied_event = torch.cuda.current_stream().record_event() if on_gpu else None

        def iterate_outputs() -> Iterator[Outputs]:
            if copied_event:
                copied_event.synchronize()
            yield from zip(*(output.numpy().copy() for output in outputs), strict=True)

        return iterate_outputs()


class CudaGraph:
    """Records the module's kernels for a batch size that is a power of two, and replays them without Python overhead.

    Recording takes seconds and memory, so a short batch is padded to a size that is already recorded.
    """

    def __init__(self, module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        torch.backends.cudnn.benchmark = True
        if dtype == torch.float32:
            torch.backends.cudnn.allow_tf32 = False  # By default, convolutions round their inputs to 10 mantissa bits.
        self._module = module.to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._device = device
        self._recordings: dict[int, tuple[torch.cuda.CUDAGraph, list[Tensor], list[Tensor]]] = {}

    def __call__(self, *pixels: Tensor) -> tuple[Tensor, ...]:
        """The outputs are overwritten by the next call."""
        photo_count = len(pixels[0])
        padded_size = min(
            (size for size in self._recordings if size >= photo_count), default=1 << (photo_count - 1).bit_length()
        )
        if padded_size not in self._recordings:
            self._recordings[padded_size] = self._record_graph(
                [part.new_zeros(padded_size, *part.shape[1:]) for part in pixels]
            )
        recording, inputs, outputs = self._recordings[padded_size]
        for input_buffer, part in zip(inputs, pixels, strict=True):
            input_buffer[:photo_count].copy_(part, non_blocking=True)
        recording.replay()
        return tuple(output[:photo_count] for output in outputs)

    def _record_graph(self, examples: list[Tensor]) -> tuple[torch.cuda.CUDAGraph, list[Tensor], list[Tensor]]:
        inputs = [example.to(self._device) for example in examples]
        # cuDNN chooses its kernels in the first runs, which must be unrecorded and on a side stream.
        side_stream = torch.cuda.Stream()
        side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            for _ in range(WARM_UP_RUNS):
                self._module(*inputs)
        torch.cuda.current_stream().wait_stream(side_stream)
        recording = torch.cuda.CUDAGraph()
        with torch.cuda.graph(recording, capture_error_mode="thread_local"):
            outputs = [output.float() if output.is_floating_point() else output for output in self._module(*inputs)]
        return recording, inputs, outputs
