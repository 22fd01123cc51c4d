"""The sizes that pictures are given."""

import math
import random

import pytest

from shardline.gateway.pictures.geometry import Proportional, Tiled


def grid(size, least=8, most=4096):
    return Proportional(32, least, most).layout(size).views[0].grid


@pytest.mark.parametrize(
    "size, expected",
    [
        ((1024, 1024), (32, 32)),
        ((1920, 1080), (60, 34)),
        ((80, 400), (2, 12)),  # Halves go to the even side.
        ((112, 400), (4, 12)),
        ((40, 30), (4, 3)),
        ((4032, 3024), (73, 55)),
        ((305, 30), (10, 1)),
    ],
)
def test_qwen_s_sizes(size, expected):
    assert grid(size) == expected


@pytest.mark.parametrize("size", [(305, 30), (305, 10), (9000, 20), (65535, 1), (1, 1)])
@pytest.mark.parametrize("most", [1, 4, 8, 16])
def test_no_side_of_a_narrow_picture_vanishes_under_a_small_limit(size, most):
    across, down = grid(size, min(8, most), most)
    assert min(across, down) >= 1 and across * down <= most
    assert grid(size[::-1], min(8, most), most) == (down, across)


def test_any_size_keeps_to_the_limit_and_nearly_to_its_shape():
    rng = random.Random(0)
    for _ in range(5000):
        width, height, most = (int(2 ** rng.uniform(0, bits)) for bits in (16, 16, 14))
        least = rng.choice([1, rng.randint(1, most), most])
        across, down = grid((width, height), least, most)
        assert min(across, down) >= 1 and across * down <= most
        assert (across + 1) * (down + 1) > least
        if min(across, down) > 1:
            assert (across - 1) / (down + 1) <= width / height <= (across + 1) / (down - 1)


def test_tiles_cover_the_picture_once_and_keep_to_a_limit():
    rng = random.Random(0)
    for _ in range(1000):
        size = tuple(int(2 ** rng.uniform(0, 16)) for _ in range(2))
        most = rng.choice([None, rng.randint(1, 1200)])
        layout = Tiled(512, 8, 2048, most).layout(size)
        *tiles, overview = layout.views
        width, height = layout.resizes[-1]
        assert overview.box == (0, 0, width, height) and min(map(min, layout.resizes)) >= 1
        corners = [(x, y) for y in range(0, height, 512) for x in range(0, width, 512)]
        assert [tile.box[:2] for tile in tiles] == (corners if corners[1:] else [])
        assert layout.num_rows <= max(most or math.inf, 64)
        assert most or max(width, height) == 2048
