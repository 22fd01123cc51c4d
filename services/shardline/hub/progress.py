"""Progress of downloads and conversions: a bar on a terminal, and log lines elsewhere."""

import logging
import sys
from typing import Any

from tqdm import tqdm

log = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 5


class LoggedProgress(tqdm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, **options: Any) -> None:
        options.update(mininterval=LOG_INTERVAL_SECONDS, leave=False, disable=False)
        super().__init__(*args, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None and self.total:  # a message only ever wipes the bar
            log.info(
                "%s: %d%% of %.0f MiB", self.desc, 100 * self.n / self.total, self.total / 2**20
            )


def progress_class() -> type[Any]:
    return tqdm if sys.stderr.isatty() else LoggedProgress
