"""Sends work to Celery. Messages only refer to ledger rows, so Redis may be flushed at any time."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

import kombu.exceptions
import redis

from scenetag.pipeline.db.connections import Database
from scenetag.pipeline.errors import ServiceUnavailableError, get_first_line
from scenetag.pipeline.ingest.broker_url import parse_broker_url
from scenetag.pipeline.ingest.celery_app import IsolatedCelery
from scenetag.pipeline.ledger import file_states
from scenetag.pipeline.ledger.pending_files import REDO_ORDER, list_queued_sources_with_pending_files
from scenetag.pipeline.settings import Settings

QUEUE = "scenetag"
TAG_TASK = "scenetag.tag"
# The queue length, independent of the size of the library.
MAX_QUEUED_MESSAGES = 32


def requeue_files(database: Database, ids: Sequence[int]) -> None:
    """Call it for a message that was received but will not be processed. The next refill sends its `ids` again."""
    with database.open_transaction() as connection:
        file_states.mark_files_unqueued(connection, ids)


class Broker:
    def __init__(self, settings: Settings, *, app_class: type[IsolatedCelery] = IsolatedCelery) -> None:
        options = parse_broker_url(settings)
        self._settings = settings
        self._redis = redis.Redis.from_pool(redis.ConnectionPool(**options))
        self._redis.set_retry(redis.retry.Retry(redis.backoff.NoBackoff(), 1))
        self.app = app_class("scenetag", options)
        self.app.conf.update(
            task_default_queue=QUEUE,
            task_serializer="json",
            accept_content=["json"],
            task_ignore_result=True,
            task_publish_retry=False,
            # Without emulation an acknowledgement needs no Redis. With it, one that fails during an outage stays in
            # the prefetch count, and the worker never receives another message.
            broker_transport_options=self.app.conf.broker_transport_options
            | {"max_retries": 1, "ack_emulation": False},
            broker_connection_max_retries=None,
        )

    def count_queued_messages(self) -> int:
        with self._translate_errors():
            return int(self._redis.llen(QUEUE))

    def refill_queue(self, database: Database) -> None:
        """Sends messages up to MAX_QUEUED_MESSAGES: new photos before outdated ones, divided among the sources."""
        capacity = MAX_QUEUED_MESSAGES - self.count_queued_messages()
        batch_size = self._settings.batch_size
        for redo in REDO_ORDER:
            with database.open_transaction() as connection:
                source_uris = list_queued_sources_with_pending_files(connection, redo=redo)
            for index, source_uri in enumerate(source_uris):
                if capacity <= 0:
                    return
                limit = batch_size * math.ceil(capacity / (len(source_uris) - index))
                with database.open_transaction() as connection:
                    # A message older than one lease period may be lost. Claiming makes a duplicate harmless.
                    ids = file_states.mark_files_queued(
                        connection,
                        source_uri,
                        redo=redo,
                        limit=limit,
                        requeue_after_seconds=self._settings.lease_seconds,
                    )
                with self._translate_errors():
                    for batch in itertools.batched(ids, batch_size):
                        self.app.send_task(TAG_TASK, args=[source_uri, list(batch)])
                        capacity -= 1

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, kombu.exceptions.OperationalError) as error:
            remediation = (
                "Use the certificate's host name in SCENETAG_BROKER_URL, and add ?ssl_ca_certs=FILE for a private CA."
                if "CERTIFICATE_VERIFY_FAILED" in str(error)
                else "Check that Redis is up, and SCENETAG_BROKER_URL."
            )
            raise ServiceUnavailableError(f"Cannot reach the broker: {get_first_line(error)}. {remediation}") from error
