"""What an engine and its stages send each other for one step.

Each epoch has sockets of its own and they keep order, so messages need no ids.
"""

import msgspec
import numpy as np

from shardline.kernels.batch import EDIT, OUTPUT, SEQUENCE, Batch


class Step(msgspec.Struct, frozen=True, array_like=True):
    """The arrays of a `Batch`, as bytes. A step without tokens only asks for a sign of life."""

    tokens: bytes = b""
    sequences: bytes = b""
    pages: bytes = b""
    slot_copies: bytes = b""
    # The rest is for the last stage alone.
    outputs: bytes = b""
    edits: bytes = b""
    masks: list[bytes] = []
    pooled: list[tuple[int, int]] = []  # (start, stop): rows to sum after the final norm

    def without_outputs(self) -> "Step":
        return Step(self.tokens, self.sequences, self.pages, self.slot_copies)

    def batch(self) -> Batch:
        mask_words = len(self.masks[0]) // 4 if self.masks else 0
        return Batch(
            tokens=np.frombuffer(self.tokens, np.int32),
            sequences=np.frombuffer(self.sequences, SEQUENCE),
            pages=np.frombuffer(self.pages, np.int32),
            outputs=np.frombuffer(self.outputs, OUTPUT),
            edits=np.frombuffer(self.edits, EDIT),
            masks=np.frombuffer(b"".join(self.masks), np.int32).reshape(
                len(self.masks), mask_words
            ),
            slot_copies=np.frombuffer(self.slot_copies, np.int32).reshape(-1, 2),
            embeddings=bool(self.pooled),
        )


class StepResult(msgspec.Struct, frozen=True, array_like=True):
    tokens: list[int] = []  # one per output
    # By index in `tokens`: the chosen token's log-probability, the top tokens, and theirs.
    logprobs: dict[int, tuple[float, list[int], list[float]]] = {}
    sums: list[bytes] = []  # float32, one per range in `Step.pooled`


class Reply(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """Every stage answers every step, so the engine can tell which one is late."""

    stage: int
    memory_bytes: int
    steps: int = 0  # 1, or 0 for a sign of life
    busy_seconds: float = 0.0
    link_seconds: float = 0.0
    result: StepResult | None = None  # from the last stage
