"""The sizes to which each kind of projector wants a picture, and the tokens around its rows."""

import math
from dataclasses import dataclass
from typing import Literal

Size = tuple[int, int]  # width, height
Filter = Literal["BILINEAR", "BICUBIC", "LANCZOS"]


@dataclass(frozen=True)
class View:
    """What the tower takes at once."""

    opening: str  # precedes its rows in the prompt
    box: tuple[int, int, int, int]  # of the resized picture: left, top, right, bottom
    size: Size  # to which that part is scaled
    grid: Size  # of its rows

    @property
    def num_rows(self) -> int:
        return math.prod(self.grid)


@dataclass(frozen=True)
class Layout:
    resizes: tuple[Size, ...]  # in turn
    filter: Filter
    views: tuple[View, ...]
    closing: str

    @property
    def num_rows(self) -> int:
        return sum(view.num_rows for view in self.views)

    @property
    def num_bytes(self) -> int:
        return sum(3 * math.prod(view.size) for view in self.views)


@dataclass(frozen=True)
class Proportional:
    """Qwen's: a picture keeps its size if it can, and its shape if not."""

    unit: int  # the side of the pixels that one row covers
    least: int  # rows
    most: int

    placeholder = "<|image_pad|>"
    frame = ("<|vision_start|>", "<|vision_end|>")
    kindred = ("<|vision_pad|>", "<|video_pad|>")

    def layout(self, size: Size) -> Layout:
        grid = self._grid(*size)
        final = grid[0] * self.unit, grid[1] * self.unit
        view = View(self.frame[0], (0, 0, *final), final, grid)
        return Layout((final,), "BICUBIC", (view,), self.frame[1])

    def _grid(self, width: int, height: int) -> Size:
        unit, area = self.unit, width * height
        across, down = round(width / unit), round(height / unit)
        if across * down < self.least:
            scale = math.sqrt(self.least * unit**2 / area)
            across, down = (math.ceil(side * scale / unit) for side in (width, height))
        if across * down > self.most:  # which growing may have caused
            scale = math.sqrt(area / (self.most * unit**2))
            # A side that would vanish keeps one row, and the other pays for that.
            across, down = (
                min(max(math.floor(side / scale / unit), 1), self.most) for side in (width, height)
            )
        return across, down


@dataclass(frozen=True)
class Stretched:
    """Gemma 3's: every picture becomes the same square."""

    side: int
    rows_across: int

    placeholder = "<image_soft_token>"
    frame = ("<start_of_image>", "<end_of_image>")
    kindred = ()

    def layout(self, size: Size) -> Layout:
        square = self.side, self.side
        view = View(self.frame[0], (0, 0, *square), square, (self.rows_across,) * 2)
        return Layout((square,), "BILINEAR", (view,), self.frame[1])


@dataclass(frozen=True)
class Tiled:
    """SmolVLM's: square tiles, and then the whole picture in one more."""

    side: int
    rows_across: int
    longest: int  # the picture's longer side, before it is cut
    most: int | None = None  # rows; fewer tiles keep to it, down to the overview alone

    placeholder = "<image>"
    frame = ("<fake_token_around_image>",)
    kindred = (
        "<global-img>",
        *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    )

    def layout(self, size: Size) -> Layout:
        layouts = [self._cut(size, longest) for longest in range(self.longest, 0, -self.side)]
        fitting = (each for each in layouts if self.most is None or each.num_rows <= self.most)
        return next(fitting, layouts[-1])

    def _cut(self, size: Size, longest: int) -> Layout:
        side, mark = self.side, self.frame[0]
        # Two steps, with the roundings of the processor that the model was trained with.
        shorter = _other_side(size, longest)
        scaled = _oriented(size, longest, max(shorter + shorter % 2, 1))
        along = math.ceil(longest / side)
        beside = max(math.ceil(_other_side(scaled, along * side) / side), 1)
        across, down = _oriented(scaled, along, beside)
        square, grid, final = (side, side), (self.rows_across,) * 2, (across * side, down * side)
        views = []
        for row in range(down if across * down > 1 else 0):
            for column in range(across):
                opening = "\n" * (row > 0 and column == 0) + mark
                box = column * side, row * side, (column + 1) * side, (row + 1) * side
                views.append(View(f"{opening}<row_{row + 1}_col_{column + 1}>", box, square, grid))
        opening = "\n\n" * bool(views) + f"{mark}<global-img>"
        views.append(View(opening, (0, 0, *final), square, grid))
        return Layout((scaled, final), "LANCZOS", tuple(views), mark)


# Of the tokens that belong to pictures, `placeholder` stands for a row, a vocabulary must have
# those of `frame`, and `kindred` are the rest.
Geometry = Proportional | Stretched | Tiled


def _other_side(size: Size, longer: int) -> int:
    ratio = size[0] / size[1]
    return int(longer / ratio if ratio >= 1 else longer * ratio)


def _oriented(like: Size, longer: int, shorter: int) -> Size:
    return (longer, shorter) if like[0] >= like[1] else (shorter, longer)
