"""The weight types that the CPU kernels decode, and their code books."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

# csrc/formats.c has one `format_NAME` for each.
NATIVE_TYPES = frozenset(
    Type[name]
    for family in (
        "F32 F16 BF16",
        "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0",
        "Q2_K Q3_K Q4_K Q5_K Q6_K",
        "IQ4_NL IQ4_XS MXFP4",
        "IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S",
    )
    for name in family.split()
)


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
