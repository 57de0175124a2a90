"""Runs all of `scenetag doctor`'s checks, and defines those of the models, the cache and the GPU."""

import contextlib
import functools
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator

from scenetag.pipeline import diagnostics
from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.db.inspection import DatabaseNotFoundError, open_unchecked_database, require_current_schema
from scenetag.pipeline.diagnostics import CheckOutcome, CheckResult, run_check
from scenetag.pipeline.errors import ScenetagError, get_first_line
from scenetag.pipeline.ledger.source_registry import RegisteredSource, connect_source, list_sources
from scenetag.pipeline.ledger.versions import get_current_versions, require_adoptable_versions
from scenetag.pipeline.settings import Settings
from scenetag.pipeline.sources import open_source
from scenetag.workers.models.checkpoints import WEIGHTS_FILE, Checkpoint, LocalWeights
from scenetag.workers.models.registry import ModelRegistry
from scenetag.workers.runtimes.selection import describe_missing_kernels

HUB_TIMEOUT_SECONDS = 10

RegistryFactory = Callable[[Settings], ModelRegistry]


def run_all_checks(
    settings: Settings, source_uri: str | None, create_registry: RegistryFactory = ModelRegistry
) -> Iterator[CheckResult]:
    """One failure does not stop the checks that do not depend on it."""
    with contextlib.ExitStack() as stack:
        current_database, sources = None, []
        try:
            database = stack.enter_context(open_unchecked_database(settings))
            with database.open_connection():
                pass
        except ScenetagError as error:
            yield CheckResult(
                "database", "skipped" if isinstance(error, DatabaseNotFoundError) else "failed", str(error)
            )
            yield CheckResult("pgvector", "skipped", "It is checked once the database answers.")
        else:
            yield run_check("database", lambda: diagnostics.check_database(database, settings))
            yield run_check("pgvector", lambda: diagnostics.check_pgvector(database))
            with contextlib.suppress(ScenetagError):  # Reported just above.
                require_current_schema(database)
                with database.open_transaction() as connection:
                    current_database, sources = database, list_sources(connection)
        yield run_check("broker", lambda: diagnostics.check_broker(settings))
        if current_database and settings.broker_url:
            yield run_check("workers", lambda: diagnostics.check_workers(current_database, sources))
        yield from _check_stores(current_database, sources, source_uri)
        if current_database:
            yield from diagnostics.check_custom_tags(current_database)
        yield from _check_models(settings, current_database, create_registry)
    yield run_check("cache", lambda: check_cache(settings))
    yield run_check("gpu", lambda: check_gpu(settings))


def _check_stores(
    database: Database | None, sources: list[RegisteredSource], source_uri: str | None
) -> Iterator[CheckResult]:
    def check_named_source(uri: str) -> CheckOutcome:
        return diagnostics.check_source(connect_source(database, uri, None) if database else open_source(uri))

    def check_registered_source(source: RegisteredSource) -> CheckOutcome:
        return diagnostics.check_source(source.open())

    if source_uri:
        yield run_check("store", functools.partial(check_named_source, source_uri))
    elif sources:
        yield from (run_check("store", functools.partial(check_registered_source, source)) for source in sources)
    else:
        yield CheckResult("store", "skipped", "No source is known. Name one: `scenetag doctor SOURCE`.")


def _check_models(
    settings: Settings, database: Database | None, create_registry: RegistryFactory
) -> Iterator[CheckResult]:
    try:
        registry = create_registry(settings)
    except ScenetagError as error:
        yield CheckResult("models", "failed", str(error))
        return
    yield run_check("models", lambda: check_versions(registry, database))
    for graph in registry.graphs.values():
        yield run_check("models", functools.partial(check_backbone, settings, graph.backbone.checkpoint))


def check_versions(registry: ModelRegistry, database: Database | None) -> CheckOutcome:
    installed_versions = registry.versions
    if database:
        require_adoptable_versions(database, installed_versions, registry.custom_settings)
        with database.open_transaction() as connection:
            current = get_current_versions(connection)
        if newer := [
            installed_versions[model]
            for model, version in current.items()
            if installed_versions.get(model, version) != version
        ]:
            remediation = (
                "Run `scenetag backfill` to make it current; until then this installation's workers take no work."
            )
            return "warning", f"The database does not know {newer[0]} yet. {remediation}"
    return "ok", "The heads can be read."


def check_backbone(settings: Settings, checkpoint: Checkpoint | LocalWeights) -> CheckOutcome:
    if isinstance(checkpoint, LocalWeights):
        return "ok", f"The custom backbone is in {checkpoint.resolve_directory(None)}."
    name, revision = checkpoint.repository, checkpoint.revision
    if settings.trunks_dir:
        return "ok", f"{name} is in {checkpoint.resolve_directory(settings.trunks_dir)}."
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    if checkpoint.find_cached_file(WEIGHTS_FILE):
        return "ok", f"{name} has been downloaded."
    try:
        get_hf_file_metadata(hf_hub_url(name, WEIGHTS_FILE, revision=revision), timeout=HUB_TIMEOUT_SECONDS)
    except Exception as error:  # Only its type is reported, since its text may quote a proxy's or a mirror's password.
        remediation = "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or set SCENETAG_TRUNKS_DIR."
        return (
            "failed",
            f"{name} is not downloaded, and the model hub does not serve it ({type(error).__name__}). {remediation}",
        )
    return "ok", f"{name} ({checkpoint.megabytes:,} MB) will be downloaded when it is first needed."


def check_cache(settings: Settings) -> CheckOutcome:
    directory = next(path for path in (settings.cache, *settings.cache.parents) if os.path.exists(path))
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        return "failed", f"{settings.cache} cannot be written. Set SCENETAG_CACHE to a writable directory."
    return "ok", f"{settings.cache} has {shutil.disk_usage(directory).free / 1e9:,.1f} GB free."


def _has_driver_gpu() -> bool:
    program = shutil.which("nvidia-smi")
    return program is not None and b"GPU" in subprocess.run([program, "-L"], capture_output=True).stdout


def check_gpu(settings: Settings) -> CheckOutcome:
    if settings.device == "cpu":
        return "skipped", "SCENETAG_DEVICE is cpu."
    import torch

    remediation = (
        "Check the NVIDIA driver, CUDA_VISIBLE_DEVICES and, in a container, its GPU request."
        if torch.version.cuda
        else "This PyTorch is built without CUDA: install a CUDA build."
    )
    if torch.cuda.is_available():
        if message := describe_missing_kernels():
            return ("failed", message) if settings.device == "cuda" else ("warning", f"{message} The CPU is used.")
        try:
            torch.ones(2, device="cuda").sum().item()
        except RuntimeError as error:
            return "failed", f"PyTorch cannot use the GPU: {get_first_line(error)}. {remediation}"
        free, total = (size / 1e9 for size in torch.cuda.mem_get_info())
        return "ok", f"{torch.cuda.get_device_name()}, with {free:.0f} of {total:.0f} GB free."
    if settings.device == "cuda":
        return "failed", f"SCENETAG_DEVICE is cuda, but PyTorch finds no GPU. {remediation}"
    if _has_driver_gpu():
        return "warning", f"This machine has a GPU, but PyTorch does not find it. {remediation}"
    return "skipped", "There is no NVIDIA GPU, so the models run on the CPU."
