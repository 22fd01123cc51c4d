"""A picture as a tower's job.

No mask ties a patch to its index, so every tower gets them in the order that suits its merger: the
patches of one row follow each other.
"""

import numpy as np
from numpy.typing import NDArray

from shardline.kernels.batch import Floats, Ints
from shardline.kernels.stacks import MULTIPLE, Job
from shardline.model.encoder.config import TowerConfig

Pixels = NDArray[np.uint8]  # [height, width, 3], RGB

_ROPE_BASE = 10000.0


def patch_bytes(config: TowerConfig) -> int:
    """Its pixels line by line, and padding."""
    return -(-3 * config.patch**2 // MULTIPLE) * MULTIPLE


def picture_job(config: TowerConfig, pixels: Pixels) -> Job:
    (down, across), merge, patch = config.grid(*pixels.shape[:2]), config.merge, config.patch
    rows = down * across * merge**2
    cut = pixels.reshape(down, merge, patch, across, merge, 3 * patch).transpose(0, 3, 1, 4, 2, 5)
    patches = cut.reshape(rows, -1)
    if padding := patch_bytes(config) - patches.shape[1]:
        patches = np.pad(patches, [(0, 0), (0, padding)])
    y, x, inner_y, inner_x = np.indices((down, across, merge, merge), np.int32).reshape(4, -1)
    y, x, side = y * merge + inner_y, x * merge + inner_x, config.table_side
    if config.image_size:
        ids, shares = (y * side + x)[None], np.ones((1, rows), np.float32)
    else:
        lines, line_shares = _between(y, down * merge, side)
        columns, column_shares = _between(x, across * merge, side)
        ids = (lines[:, None] * side + columns).reshape(4, -1)
        shares = (line_shares[:, None] * column_shares).reshape(4, -1)
    firsts = np.arange(0, rows, merge**2, dtype=np.int32)
    spans = np.stack([firsts, np.full_like(firsts, merge**2)], 1)
    return Job(np.array([rows], np.int32), ids, shares, spans, patches, np.stack([y, x], 1))


def turns(head_size: int, places: int) -> Floats:
    frequencies = _ROPE_BASE ** (-4 * np.arange(head_size // 4) / head_size)
    angles = np.arange(places)[:, None] * frequencies
    return np.stack([np.cos(angles), np.sin(angles)], -1).astype(np.float32)


def _between(places: Ints, count: int, side: int) -> tuple[Ints, Floats]:
    """The table's two nearest lines and their shares, where its ends meet the picture's."""
    exact = np.linspace(0, side - 1, count)[places]
    low = exact.astype(np.int32)
    shares = np.stack([1 - (exact - low), exact - low]).astype(np.float32)
    return np.stack([low, np.minimum(low + 1, side - 1)]), shares
