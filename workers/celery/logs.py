"""Configures a worker's log on stderr, as text or as one JSON object a line."""

import logging
import re
from datetime import UTC, datetime
from typing import Any

from pythonjsonlogger.json import JsonFormatter

# Libraries quote URLs in their errors. A URL has a password in its user information or in its query.
_PASSWORD_PATTERN = re.compile(r"(?<=://)[^/\s@]*:[^/\s]*(?=@)|(?<=password=)[^&\s]+")
_JSON_FIELD_NAMES = {
    "created": "time",
    "levelname": "level",
    "name": "logger",
    "process": "pid",
    "message": "message",
    "exc_info": "traceback",
}


def _redact_passwords(text: str) -> str:
    return _PASSWORD_PATTERN.sub("***", text)


class _RedactingTextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _redact_passwords(super().format(record))


class _RedactingJsonFormatter(JsonFormatter):
    def __init__(self) -> None:
        super().__init__(["created", "levelname", "name", "process", "message"], rename_fields=_JSON_FIELD_NAMES)

    def process_log_record(self, log_data: dict[str, Any]) -> dict[str, Any]:
        log_data["time"] = datetime.fromtimestamp(log_data["time"], UTC).isoformat(timespec="milliseconds")
        log_data["level"] = log_data["level"].lower()
        # A library's extra fields are dropped: they may nest a URL, or a message's whole body.
        if not log_data["logger"].startswith("scenetag."):
            log_data = {name: value for name, value in log_data.items() if name in _JSON_FIELD_NAMES.values()}
        return {name: _redact_passwords(value) if isinstance(value, str) else value for name, value in log_data.items()}


def configure_logging(log_format: str) -> None:
    handler = logging.StreamHandler()
    text_formatter = _RedactingTextFormatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(_RedactingJsonFormatter() if log_format == "json" else text_formatter)
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("scenetag").setLevel(logging.INFO)
