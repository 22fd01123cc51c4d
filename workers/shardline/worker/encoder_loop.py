"""Runs an encoder's steps for one epoch, on the two threads that `loop.py` describes."""

import time
from collections.abc import Callable
from queue import SimpleQueue

import numpy as np

from shardline.kernels.batch import Floats
from shardline.model.encoder.bert import Bert
from shardline.worker.channels import Inbox, Outbox
from shardline.worker.wire import Reply, Step, StepResult


class EncoderLoop:
    def __init__(self, encoder: Bert, engine: Outbox, on_cpu: bool) -> None:
        self._encoder, self._engine, self._on_cpu = encoder, engine, on_cpu
        self._done = 0.0
        self._launched: SimpleQueue[tuple[float, Callable[[], list[Floats]]] | None] = SimpleQueue()

    def launch(self, steps: Inbox[Step]) -> None:
        """Returns only by raising, `Stopped` at best."""
        try:
            while True:
                if inputs := steps.receive().inputs:
                    taken, tokens = time.monotonic(), np.frombuffer(inputs.tokens, np.int32)
                    types = np.frombuffer(inputs.types, np.uint8).astype(np.int32)
                    lengths = np.array(inputs.lengths, np.int32)
                    read = self._encoder.run(tokens, types, lengths, inputs.poolings)
                    if self._on_cpu:  # there is nothing left to wait for
                        self._finish(taken, read)
                    else:
                        self._launched.put((taken, read))
                else:
                    self._engine.send(Reply(0, self._encoder.backend.memory_bytes()))
        finally:
            self._launched.put(None)

    def reply(self) -> None:
        while launched := self._launched.get():
            self._finish(*launched)

    def _finish(self, taken: float, read: Callable[[], list[Floats]]) -> None:
        result = StepResult(sums=[vectors.tobytes() for vectors in read()])
        began, self._done = max(taken, self._done), time.monotonic()
        memory = self._encoder.backend.memory_bytes()
        self._engine.send(Reply(0, memory, 1, self._done - began, result=result))
