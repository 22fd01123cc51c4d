"""Writes log lines from a thread of its own, so that a log that nobody reads holds up nothing."""

import logging
import os
import select
import threading
from collections import deque

BACKLOG_BYTES = 1 << 20
_FLUSH_SECONDS = 1.0


class LogWriter(logging.Handler):
    """Drops the lines that the backlog has no room for, or that the descriptor refuses.

    It goes around `sys.stderr`: a thread stuck in that stream's lock aborts Python at its exit.
    """

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self.dropped = 0
        self._descriptor = descriptor
        self._lines: deque[bytes] = deque()  # the first stays until it is written
        self._bytes = 0
        self._stuck = False  # a flush has waited in vain for the first line
        self._changed = threading.Condition()
        threading.Thread(target=self._write_all, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self._line(record)
        except Exception as error:  # `handleError` would write to the stream
            line = self._notice("Cannot format a log line of %s: %r", record.name, error)
        with self._changed:
            if self._bytes >= BACKLOG_BYTES:
                self.dropped += 1
            else:
                self._lines.append(line)
                self._bytes += len(line)
                self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            if not self._stuck:
                self._stuck = not self._changed.wait_for(lambda: not self._lines, _FLUSH_SECONDS)

    def _write_all(self) -> None:
        reported = 0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
                line = self._lines[0]
            written = self._write(line)
            # The lines were dropped after those of the backlog, so that is where it says so.
            if written and len(self._lines) == 1 and (gap := self.dropped - reported):
                notice = self._notice("Dropped %d log lines that could not be written", gap)
                reported += gap * self._write(notice)
            with self._changed:
                self.dropped += not written
                self._bytes -= len(self._lines.popleft())
                self._stuck = False
                self._changed.notify_all()

    def _write(self, line: bytes) -> bool:
        while line:
            try:
                line = line[os.write(self._descriptor, line) :]
            except BlockingIOError:  # a parent may leave its pipe so
                select.select([], [self._descriptor], [])
            except OSError:  # the reader is gone, or the disk is full
                return False
        return True

    def _line(self, record: logging.LogRecord) -> bytes:
        return f"{self.format(record)}\n".encode(errors="backslashreplace")

    def _notice(self, message: str, *values: object) -> bytes:
        return self._line(
            logging.LogRecord(__name__, logging.WARNING, "", 0, message, values, None)
        )


def dropped_lines() -> int:
    return sum(each.dropped for each in logging.root.handlers if isinstance(each, LogWriter))
