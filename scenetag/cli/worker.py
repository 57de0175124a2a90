"""`worker` and `health`."""

from scenetag.cli.library import selected_components
from scenetag.cli.output import AsJson, print_result
from scenetag.pipeline.formatting import format_count


def start_worker() -> None:
    """Start a Celery worker. It uses the GPU when there is one."""
    from scenetag.pipeline.db.connections import open_database
    from scenetag.pipeline.ingest.broker import Broker
    from scenetag.pipeline.settings import load_settings
    from scenetag.workers.batch.components import Components
    from scenetag.workers.celery.app import run_worker

    # Reports invalid settings at startup, not at the first batch.
    settings = load_settings()
    components = selected_components.get() or Components()
    components.create_registry(settings)
    Broker(settings).count_queued_messages()
    with open_database(settings, create=True) as database:
        run_worker(settings, database.url, components)


def report_health(as_json: AsJson = False) -> None:
    """Exit 0 if the worker here is making progress or has nothing to do, and 1 if it is stuck or absent."""
    from scenetag.workers.celery.state_directory import check_health

    count = check_health()
    print_result({"healthy": True, "workers": count}, f"Healthy: {format_count(count, 'worker')}.", as_json=as_json)


COMMANDS = {"worker": start_worker, "health": report_health}
