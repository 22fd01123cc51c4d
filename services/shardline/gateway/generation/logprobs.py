"""Log-probabilities in arrays, where each takes 12 bytes and not the 72 of Python's objects."""

from array import array
from collections.abc import Iterable, Iterator

from shardline.engine.request import TokenLogprobs


class Logprobs:
    def __init__(self, rows: Iterable[TokenLogprobs] = ()) -> None:
        self._chosen = array("d")
        self._widths = array("i")
        self._top_tokens = array("i")
        self._top_logprobs = array("d")
        self.extend(rows)

    def __len__(self) -> int:
        return len(self._chosen)

    def __iter__(self) -> Iterator[TokenLogprobs]:
        start = 0
        for chosen, width in zip(self._chosen, self._widths, strict=True):
            row = slice(start, start + width)
            start += width
            yield TokenLogprobs(
                chosen, self._top_tokens[row].tolist(), self._top_logprobs[row].tolist()
            )

    @property
    def num_numbers(self) -> int:
        return len(self._chosen) + len(self._top_tokens)

    @property
    def size(self) -> int:
        """In bytes."""
        return 12 * self.num_numbers

    def extend(self, rows: Iterable[TokenLogprobs]) -> None:
        for row in rows:
            self._chosen.append(row.chosen)
            self._widths.append(len(row.top_tokens))
            self._top_tokens.fromlist(row.top_tokens)
            self._top_logprobs.fromlist(row.top_logprobs)
