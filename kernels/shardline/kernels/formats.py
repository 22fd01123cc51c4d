"""The weight types that both back ends have kernels for, and what becomes of the others."""

from dataclasses import replace

import numpy as np
from gguf import GGMLQuantizationType as Type

from shardline.kernels.weight import Weight

NATIVE_TYPES = frozenset(
    Type[name]
    for name in (
        *("F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"),
        *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"),
        *("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"),
    )
)

_ROWS_AT_ONCE = 1024


def native_type(stored: Type) -> Type:
    return stored if stored in NATIVE_TYPES else Type.F16


def native(weight: Weight) -> Weight:
    """The weight itself, or a copy widened to F16 where its type has no kernel."""
    if weight.type in NATIVE_TYPES:
        return weight
    wide = np.empty((weight.groups, weight.rows, weight.width), np.float16)
    for group, rows in zip(wide, weight.data.reshape(*wide.shape[:2], -1), strict=True):
        for start in range(0, weight.rows, _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            group[part] = replace(weight, data=rows[part]).floats()
    return Weight(weight.name, Type.F16, wide.view(np.uint8).reshape(*weight.data.shape[:-1], -1))
