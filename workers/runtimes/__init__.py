"""Inference runtimes: OpenVINO on a CPU, PyTorch on CUDA."""
