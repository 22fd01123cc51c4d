"""The experts that a step's rows go to."""

from dataclasses import dataclass

EXPERT_TILE_BYTES = 12


@dataclass(frozen=True)
class Picks:
    """What `route.cu` leaves. A pair is choice * rows + row."""

    tiles: int
    pairs: int
    weights: int
    rows: int
    used: int
    max_tiles: int
    usual_tiles: int  # if a tile holds most experts' rows
    tile_tokens: int
    experts: range  # that a product covers
    foretold: bool = False  # whether the kernel before the product has waited for these

    @property
    def argument(self) -> tuple[int, ...]:
        experts = self.experts.start, self.experts.stop
        return self.tiles, self.pairs, self.weights, *experts, self.max_tiles
