"""GPU selection and out-of-memory handling. Without a GPU, PyTorch's answers about it are mocked."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from scenetag.pipeline.errors import ScenetagError, ServiceUnavailableError
from scenetag.pipeline.settings import Settings
from scenetag.workers.diagnostics import check_gpu
from scenetag.workers.runtimes import selection
from scenetag.workers.runtimes.torch_runtime import TorchRuntime

WHEEL_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.mark.parametrize(
    ("architectures", "supported", "unsupported"),
    [
        (WHEEL_ARCHITECTURES, [(7, 5), (8, 9), (9, 0), (10, 3), (13, 0)], [(6, 1), (7, 0), (11, 0)]),
        (["sm_90a", "compute_100f"], [(9, 0), (10, 3)], [(9, 1), (12, 0)]),
    ],
)
def test_kernels_match_by_compute_capability(architectures, supported, unsupported):
    assert [gpu for gpu in supported + unsupported if selection.has_kernels(architectures, gpu)] == supported


def mock_gpu(monkeypatch, name, capability):
    def get_device_capability():
        warnings.warn("PyTorch's own warning", stacklevel=1)
        return capability

    monkeypatch.setattr(selection, "has_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", get_device_capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: name)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: WHEEL_ARCHITECTURES)


def test_gpu_without_kernels_falls_back_to_cpu_with_one_warning(monkeypatch, caplog, recwarn):
    mock_gpu(monkeypatch, "Tesla V100", (7, 0))
    assert [selection.choose_runtime(Settings()).device for _ in range(2)] == ["cpu", "cpu"]
    (message,) = caplog.messages
    assert "Tesla V100 (sm_70)" in message and "CPU" in message
    assert not [warning for warning in recwarn if "PyTorch's own" in str(warning.message)]
    with pytest.raises(ScenetagError, match="no kernels"):
        selection.choose_runtime(Settings(device="cuda"))
    assert [check_gpu(Settings(device=device))[0] for device in ("auto", "cuda")] == ["warning", "failed"]


@pytest.mark.parametrize(("precision", "expected"), [("auto", torch.float16), ("fp32", torch.float32)])
def test_supported_gpu_is_selected_at_the_requested_precision(monkeypatch, precision, expected):
    mock_gpu(monkeypatch, "NVIDIA L4", (8, 9))
    runtime = selection.choose_runtime(Settings(precision=precision))
    assert (runtime.device, runtime.dtype) == ("cuda", expected)


def load_module(runtime, module):
    return runtime.load_module(SimpleNamespace(sides=(8,), build_module=lambda *_, **__: module))


def create_batch(photo_count):
    return [{8: np.full((8, 8, 3), index, np.uint8)} for index in range(photo_count)]


@pytest.mark.skipif(not selection.has_gpu(), reason="needs a GPU")
def test_fp32_on_cuda_matches_cpu():
    class Convolution(torch.nn.Conv2d):
        def forward(self, pixels):
            return (super().forward(pixels.permute(0, 3, 1, 2).to(self.weight.dtype).repeat(1, 32, 1, 1) / 7),)

    def run_convolution(device):
        torch.manual_seed(0)
        forward = load_module(TorchRuntime(Settings(precision="fp32"), device), Convolution(96, 64, 3))
        return np.stack([output for (output,) in forward(create_batch(4))])

    assert run_convolution("cuda") == pytest.approx(run_convolution("cpu"), abs=2e-5)


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUDA error: out of memory",
    ],
)
def test_allocation_failure_halves_the_batch(message):
    capacity = 2

    def run_network(pixels):
        if len(pixels) > capacity:
            raise RuntimeError(message)
        return (pixels[:, 0, 0, :1],)

    forward = load_module(TorchRuntime(Settings(), "cpu"), run_network)
    assert [output.item() for (output,) in forward(create_batch(7))] == [*range(7)]
    capacity = 0
    with pytest.raises(ServiceUnavailableError, match="no memory"):
        forward(create_batch(1))
    message = "CUDA error: an illegal memory access was encountered"
    with pytest.raises(RuntimeError, match="illegal memory access"):
        forward(create_batch(2))
