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
    def __init__(self, encoder: Bert, engine: Outbox) -> None:
        self._encoder, self._engine = encoder, engine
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
                    self._launched.put((taken, read))
                else:
                    self._engine.send(Reply(0, self._encoder.backend.memory_bytes()))
        finally:
            self._launched.put(None)

    def reply(self) -> None:
        done = 0.0
        while launched := self._launched.get():
            taken, read = launched
            result = StepResult(sums=[vectors.tobytes() for vectors in read()])
            began, done = max(taken, done), time.monotonic()
            memory = self._encoder.backend.memory_bytes()
            self._engine.send(Reply(0, memory, 1, done - began, result=result))
