"""Selecting the runtime: PyTorch on a usable CUDA GPU, otherwise OpenVINO on the CPU."""

import ctypes
import functools
import logging
import re
import warnings
from collections.abc import Sequence

from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.settings import Settings
from scenetag.workers.runtimes.interface import Runtime

log = logging.getLogger(__name__)


def has_gpu() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False  # Without the driver, importing torch would only cost seconds and memory.
    import torch

    return torch.cuda.is_available()


def has_kernels(architectures: Sequence[str], capability: tuple[int, int]) -> bool:
    """Whether a build for `architectures`, such as `sm_75` or `compute_120`, runs on a GPU of this compute capability.

    Machine code (`sm`) runs on later minor versions, and PTX (`compute`) on all later versions. The suffix `a`
    restricts either to one version, and `f` to one major version.
    """
    for code_type, major, minor, suffix in re.findall(r"(sm|compute)_(\d+)(\d)([af]?)", " ".join(architectures)):
        target = (int(major), int(minor))
        is_portable = code_type == "compute" and not suffix
        if capability == target or (
            capability > target and suffix != "a" and (is_portable or capability[0] == target[0])
        ):
            return True
    return False


def describe_missing_kernels() -> str | None:
    """Returns a message if this PyTorch has no kernels for the GPU that it has found."""
    import torch

    with warnings.catch_warnings(action="ignore"):  # PyTorch warns twice about such a GPU as it initializes CUDA.
        major, minor = torch.cuda.get_device_capability()
    architectures = torch.cuda.get_arch_list()
    if has_kernels(architectures, (major, minor)):
        return None
    return (
        f"PyTorch has no kernels for the {torch.cuda.get_device_name()} (sm_{major}{minor}), only for "
        f"{', '.join(architectures)}. To use this GPU, install a build of PyTorch for it."
    )


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s The models run on the CPU.", message)


def choose_runtime(settings: Settings) -> Runtime:
    if settings.device != "cpu" and has_gpu():
        if not (message := describe_missing_kernels()):
            from scenetag.workers.runtimes.torch_runtime import TorchRuntime

            return TorchRuntime(settings, "cuda")
        if settings.device == "cuda":
            raise ScenetagError(f"SCENETAG_DEVICE is cuda. {message}")
        _warn_once(message)
    elif settings.device == "cuda":
        raise ScenetagError("SCENETAG_DEVICE is cuda, but PyTorch finds no GPU. Check the driver, or unset it.")
    from scenetag.workers.runtimes.openvino_runtime import OpenVinoRuntime

    return OpenVinoRuntime(settings)
