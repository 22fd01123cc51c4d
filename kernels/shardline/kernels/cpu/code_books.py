"""The tables that some weight types index."""

from functools import cache

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray


@cache
def code_book(kind: Type) -> NDArray[np.int8]:
    """The values that a type's codes stand for; empty where a code is its own value."""
    if kind in (Type.IQ4_NL, Type.IQ4_XS):
        return np.array(gguf.quants.IQ4_NL.kvalues, np.int8)
    if kind == Type.MXFP4:
        return np.array(gguf.quants.MXFP4.kvalues, np.int8)
    if kind.name.startswith("IQ"):
        return _grid_book(kind)
    return np.empty(0, np.int8)


def _grid_book(kind: Type) -> NDArray[np.int8]:
    """In the form that `fetch_entries` describes, in csrc/weights/decoders.h."""
    quant = getattr(gguf.quants, kind.name)
    quant.init_grid()
    magnitudes = np.resize(quant.grid_map, 8)
    codes = np.searchsorted(quant.grid_map, quant.grid).reshape(quant.grid_shape[0], -1, 4)
    entries = np.sum(codes << 4 * np.arange(codes.shape[1])[:, None], axis=1)
    return np.array([*magnitudes, *-magnitudes, *entries.ravel()], np.int8)
