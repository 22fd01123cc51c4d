"""Pictures on the stages: the first encodes them, and their rows go to all that add any."""

from concurrent.futures import Executor
from dataclasses import dataclass, replace

import numpy as np

from shardline.kernels.batch import Batch, Floats
from shardline.model.encoder.tower import Encoding, Tower
from shardline.worker.channels import Inbox, Outbox
from shardline.worker.wire import Slice, Step


class Studio:
    """The first stage's tower, and the rows that the engine has it keep in host memory.

    A tower on another device than the layers has a `thread` of its own, and stalls no step.
    """

    def __init__(self, tower: Tower, thread: Executor | None) -> None:
        self._tower, self.thread = tower, thread
        self._encoding: Encoding | None = None
        self._rows: dict[int, Floats] = {}

    def drop(self, work: Slice) -> None:
        for id in work.dropped:
            del self._rows[id]

    def advance(self, work: Slice) -> bool:
        """Returns whether the picture's rows are now there."""
        if work.pixels:
            pixels = np.frombuffer(work.pixels, np.uint8).reshape(*work.size, 3)
            self._encoding = self._tower.start(pixels)
        assert self._encoding
        if self._encoding.advance():
            return False
        # A GPU's are in pinned memory, which is taken in powers of two and never given back.
        self._rows[work.id], self._encoding = self._encoding.rows().copy(), None
        return True

    def features(self, step: Step) -> Floats:
        runs = [self._rows[id][start:stop] for id, start, stop in step.pictures]
        return np.concatenate(runs) if len(runs) > 1 else runs[0]


@dataclass(frozen=True)
class Features:
    """How `Batch.features` reach a stage, and leave it if the next one adds some too.

    Between stages they take the socket of the activations, ahead of those.
    """

    source: Studio | Inbox[bytes]
    onward: Outbox | None

    def fill(self, step: Step, batch: Batch) -> Batch:
        if isinstance(self.source, Studio):
            return replace(batch, features=self.source.features(step))
        values = np.frombuffer(self.source.receive(), np.float32)
        return replace(batch, features=values.reshape(len(batch.pictured), -1))

    def pass_on(self, features: Floats) -> None:
        if self.onward:
            self.onward.send(np.ascontiguousarray(features).data)
