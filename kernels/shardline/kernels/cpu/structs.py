"""What the kernels work on. Each class has the fields of the C struct of its name, in order."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardline.kernels.batch import Ints, Records

Bytes = NDArray[np.uint8]

BLOCK = 32  # activations or cached values that share a scale
BLOCK_BYTES = 48  # of a block of activations
READ_PAST_BYTES = 16  # of a cache, by `load_cached`
CHOICE_BYTES = 12  # of a Choice or a Group, in csrc/ops/experts.c


@dataclass(frozen=True, eq=False)
class Step:
    team: int
    last_samples: Ints
    rows: int
    num_sequences: int
    num_outputs: int
    tokens: Ints
    sequences: Records
    pages: Ints
    outputs: Records
    edits: Records
    filters: Records
    repeats: Records
    masks: Ints
    mask_words: int
    reports: Records
    report_width: int
    places: Records | None = None
    num_pictured: int = 0
    pictured: Ints | None = None
    features: NDArray[np.float32] | None = None


@dataclass(eq=False)
class Tensor:
    values: Bytes | None = None
    blocks: Bytes | None = None  # set once the rounding to 8 bits is recorded
    width: int = 0
    per_output: bool = False


@dataclass(frozen=True, eq=False)
class Matrix:
    format: int
    code_book: NDArray[np.int8]
    data: Bytes
    groups: int
    rows: int
    width: int
    quantized: bool
    activation: int = 0
    bias: NDArray[np.float32] | None = None


@dataclass(frozen=True, eq=False)
class Vector:
    values: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Pages:
    data: Bytes
    heads: int
    key_width: int
    value_width: int
    key_bytes: int
    value_bytes: int
    key_bits: int
    value_bits: int
    window: int = 0
    ring_pages: int = 0
    scratch: Bytes | None = None


@dataclass(frozen=True, eq=False)
class Slots:
    data: Bytes  # [slots, bytes]
    floats: int


@dataclass(frozen=True, eq=False)
class Journal:
    data: Bytes | None = None
    rows: int = 0
    floats: int = 0


@dataclass(frozen=True, eq=False)
class Trail:
    recent: Bytes
    page_ends: Bytes


@dataclass(frozen=True, eq=False)
class Picks:
    choices: Bytes
    used: int
