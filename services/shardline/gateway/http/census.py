"""What a JSON text holds, counted as it arrives and before any parser spends memory on it."""

import numpy as np

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}",'))
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")] = 1
_DEPTH_CHANGE[list(b"]}")] = -1
# What Python takes, with a place in a list or a dict.
_ITEM_BYTES = 40
_OBJECT_BYTES = 100


class Census:
    def __init__(self) -> None:
        self.num_bytes = 0
        self.num_commas = 0
        self.deepest = 0
        self._num_quotes = 0
        self._num_openings = 0
        self._depth = 0
        self._is_ascii = True
        self._opening = b""  # puts the next chunk inside the string or the escape that is open

    @property
    def num_objects(self) -> int:
        """Strings, lists and objects."""
        return self._num_quotes // 2 + self._num_openings

    @property
    def decoded_bytes(self) -> int:
        # With one emoji in it, a string takes four bytes for each character.
        text = self.num_bytes * (1 if self._is_ascii else 4)
        return text + _ITEM_BYTES * self.num_commas + _OBJECT_BYTES * self.num_objects

    def add(self, chunk: bytes) -> None:
        text = self._opening + chunk
        if has_escapes := b"\\" in text:  # One byte is found many times as fast as two.
            text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        structure = text.translate(None, _NOT_STRUCTURE)
        quotes = structure.count(b'"')
        self.num_bytes += len(chunk)
        self._num_quotes += quotes - self._opening.count(b'"')
        self._is_ascii = self._is_ascii and text.isascii() and not (has_escapes and b"\\u" in text)
        self._opening = b'"' * (quotes % 2) + b"\\" * text.endswith(b"\\")

        marks = np.frombuffer(structure, np.uint8)
        marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]
        outside = marks.tobytes()
        openings = outside.count(b"[") + outside.count(b"{")
        # Most chunks cannot reach a new depth.
        if self._depth + openings > self.deepest:
            rise = int(_DEPTH_CHANGE[marks].cumsum().max(initial=0))
            self.deepest = max(self.deepest, self._depth + rise)
        self.num_commas += outside.count(b",")
        self._num_openings += openings
        self._depth += openings - outside.count(b"]") - outside.count(b"}")
