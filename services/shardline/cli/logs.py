"""Log lines on standard error, as text for people or as JSON for collectors."""

import json
import logging
import os
import sys
from datetime import UTC, datetime
from typing import Literal

from shardline.gateway.metrics.log_writer import LogWriter

LogFormat = Literal["text", "json"]


def configure_logging(log_format: LogFormat = "text", level: int = logging.INFO) -> None:
    """Show Shardline's records from `level` up, and only the warnings of libraries.

    A record may carry values in `extra={"fields": {...}}`.
    """
    handler = LogWriter(sys.stderr.fileno() if sys.stderr else os.open(os.devnull, os.O_WRONLY))
    handler.setFormatter(JsonFormatter() if log_format == "json" else TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("shardline").setLevel(level)
    logging.captureWarnings(True)


def flush_logs() -> None:
    """Waits a moment at most."""
    for handler in logging.root.handlers:
        handler.flush()


class TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        # Values are quoted as JSON, so that none can break the line or forge a field.
        fields = "".join(f" {name}={json.dumps(value)}" for name, value in _fields(record).items())
        time = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        return f"{time} {record.levelname:<7} {record.message}{fields}"


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return getattr(record, "fields", {})
