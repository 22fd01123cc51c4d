"""How one model takes pictures: their geometry, and the tokens that stand for them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardline.gateway.pictures.geometry import Geometry, Layout
from shardline.gateway.pictures.settings import PictureSettings
from shardline.gateway.text.album import Album
from shardline.gateway.text.checks import Check
from shardline.gateway.text.tokenizer import Ids, Tokenizer


@dataclass(frozen=True)
class Spot:
    """Where the rows of a picture's view stand in a prompt."""

    picture: int
    view: int
    start: int


class Sight:
    def __init__(self, settings: PictureSettings, geometry: Geometry, tokenizer: Tokenizer) -> None:
        """The vocabulary has the tokens of the geometry's frame."""
        self.settings = settings
        self.geometry = geometry
        self._tokenizer = tokenizer
        texts = geometry.placeholder, *geometry.frame, *geometry.kindred
        tokens = {text: found[0] for text in texts if len(found := tokenizer.encode(text)) == 1}
        # Rows take its place. Early files of Gemma 3 have no token for that.
        self._placeholder = tokens.get(geometry.placeholder, tokens[geometry.frame[0]])
        self._spellings = {
            int(token): np.concatenate([tokenizer.encode(text[0]), tokenizer.encode(text[1:])])
            for text, token in tokens.items()
        }

    def album(self) -> Album:
        return Album(self.settings.image_max_count, self.settings.media_marker)

    def encode(
        self, items: Sequence[str | int], layouts: Sequence[Layout], is_chat: bool, check: Check
    ) -> tuple[Ids, list[Spot]]:
        """`items` are texts and the numbers of pictures. A text at the start gets its BOS.

        Where a chat's text quotes a token that belongs to pictures, that stays text.
        """
        encode = self._tokenizer.encode
        runs: list[Ids] = []
        spots, length = [], 0

        def add(tokens: Ids) -> None:
            nonlocal length
            runs.append(tokens if runs else self._tokenizer.add_special(tokens, eos=False))
            length += len(runs[-1])

        for item in items:
            check()
            if isinstance(item, str):
                tokens = encode(item, check=check)
                add(self._spelled_out(tokens, check) if is_chat else tokens)
                continue
            for number, view in enumerate(layouts[item].views):
                add(encode(view.opening))
                spots.append(Spot(item, number, length))
                add(np.full(view.num_rows, self._placeholder, np.int32))
            add(encode(layouts[item].closing))
        return np.concatenate(runs), spots

    def _spelled_out(self, tokens: Ids, check: Check) -> Ids:
        for token, spelling in self._spellings.items():
            check()
            if (quotes := tokens == token).any():
                counts = np.where(quotes, len(spelling), 1)
                tokens = np.repeat(tokens, counts)
                tokens[np.repeat(quotes, counts)] = np.tile(spelling, quotes.sum())
        return tokens
