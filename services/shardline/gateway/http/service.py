"""What all routes share, and the choice of where a request's slow parts run."""

import asyncio
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from gguf import PoolingType
from prometheus_client import CollectorRegistry, ProcessCollector, disable_created_metrics

from shardline.engine.request import Pooling
from shardline.fleet.fleet import Fleet
from shardline.gateway.generation.prepare import Preparer
from shardline.gateway.generation.run import Generator
from shardline.gateway.metrics.fleet import FleetCollector
from shardline.gateway.metrics.requests import RequestMetrics
from shardline.gateway.settings import ApiSettings
from shardline.gateway.text.model import TextModel
from shardline.model.checkpoint import Checkpoint

T = TypeVar("T")

_LARGE_BODY_BYTES = 256 << 10


class Service:
    def __init__(
        self, settings: ApiSettings, checkpoint: Checkpoint, text: TextModel, fleet: Fleet
    ) -> None:
        self.settings = settings
        self.checkpoint = checkpoint
        self.text = text
        self.fleet = fleet
        self.model_name = settings.aliases[0] if settings.aliases else checkpoint.path.name
        self.preparer = Preparer(text, settings, settings.pooling or _file_pooling(checkpoint))

        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.metrics = RequestMetrics(self.registry)
        self.registry.register(FleetCollector(fleet.statistics))
        ProcessCollector(registry=self.registry)
        self.generator = Generator(fleet, text.tokenizer, self.metrics)

        # Every busy thread competes with the event loop for the GIL, so there are few. Large
        # bodies queue for a thread of their own, and small ones never wait behind them.
        self._small_work = ThreadPoolExecutor(3, "prepare")
        self._large_work = ThreadPoolExecutor(1, "prepare-large")
        # The loop takes the GIL anew for each socket that is ready. At the default of 5 ms a
        # turn, one busy thread and 64 streams would hold a probe up for 300 ms.
        sys.setswitchinterval(0.0002)

    async def in_thread(self, work: Callable[[], T], body_bytes: int) -> T:
        pool = self._large_work if body_bytes > _LARGE_BODY_BYTES else self._small_work
        return await asyncio.get_running_loop().run_in_executor(pool, work)


def _file_pooling(checkpoint: Checkpoint) -> Pooling:
    architecture = checkpoint.get("general.architecture", str)
    kind = checkpoint.get(f"{architecture}.pooling_type", int, PoolingType.MEAN.value)
    return "last" if kind == PoolingType.LAST else "mean"
