"""Prometheus metrics, served by the worker's parent so that they outlive its child."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from scenetag.pipeline.errors import ScenetagError
from scenetag.workers.celery.state_directory import WorkerStateDirectory


class _ProgressCollector(Collector):
    def __init__(self, state: WorkerStateDirectory) -> None:
        self._state = state

    def collect(self) -> Iterator[GaugeMetricFamily]:
        description = "Seconds since the worker last made progress, waited for a server or was idle."
        yield GaugeMetricFamily(
            "scenetag_seconds_without_progress", description, self._state.get_seconds_without_progress()
        )


def serve_metrics(state: WorkerStateDirectory, host: str, port: int) -> None:
    registry = CollectorRegistry()
    MultiProcessCollector(registry, str(state.path))  # type: ignore[no-untyped-call]
    registry.register(_ProgressCollector(state))
    try:
        start_http_server(port, host, registry)
    except OSError as error:
        raise ScenetagError(
            f"Cannot serve metrics at {host}:{port}: {error.strerror}. "
            "Check SCENETAG_METRICS_HOST, and give each worker its own SCENETAG_METRICS_PORT."
        ) from error
