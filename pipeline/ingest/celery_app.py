"""A Celery app that ignores the configuration of any other Celery application in the environment or the process."""

from typing import Any

from celery import Celery
from celery.loaders.base import BaseLoader

from scenetag.pipeline.ingest.broker_url import TRANSPORT_OPTIONS


class _EmptyLoader(BaseLoader):  # type: ignore[misc]
    def read_configuration(self, *_: Any) -> None:
        """The base class would import CELERY_CONFIG_MODULE."""


class IsolatedCelery(Celery):  # type: ignore[misc]
    """CELERY_BROKER_URL and CELERY_RESULT_BACKEND take precedence over `conf`, so this class bypasses both entries."""

    backend_cls = "disabled"

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        """`options` is the result of `parse_broker_url`."""
        # The fixups would load the Django project of DJANGO_SETTINGS_MODULE.
        super().__init__(name, loader=_EmptyLoader, fixups=[], set_as_current=False)
        host = f"[{options['host']}]" if ":" in options["host"] else options["host"]
        # Without the password, since kombu splits a URL at semicolons and logs its parts.
        self._broker_address = f"redis://{host}:{options['port']}/{options['db']}"
        self.conf.update(
            broker_url=self._broker_address,
            broker_user=options.get("username"),
            broker_password=options.get("password"),
            broker_use_ssl={key: value for key, value in options.items() if key.startswith("ssl_")} or False,
            broker_transport_options={key: options[key] for key in TRANSPORT_OPTIONS if key in options},
        )

    def connection_for_read(self, url: str | None = None, **options: Any) -> Any:
        return super().connection_for_read(url or self._broker_address, **options)

    def connection_for_write(self, url: str | None = None, **options: Any) -> Any:
        return super().connection_for_write(url or self._broker_address, **options)
