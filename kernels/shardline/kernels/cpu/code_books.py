"""The tables that some weight types index."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray


def code_book(kind: Type) -> NDArray[np.int8]:
    """The values that a type's codes stand for; empty where a code is its own value."""
    if kind in (Type.IQ4_NL, Type.IQ4_XS):
        return np.array(gguf.quants.IQ4_NL.kvalues, np.int8)
    if kind == Type.MXFP4:
        return np.array(gguf.quants.MXFP4.kvalues, np.int8)
    if kind.name.startswith("IQ"):
        quant = getattr(gguf.quants, kind.name)
        quant.init_grid()
        return np.array(quant.grid, np.int8).ravel()
    return np.empty(0, np.int8)
