"""The small functions that the reference's ops are made of."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.kernels.backend import Activation, Rope

Array = NDArray[Any]


def rounded(blocks: Array, bits: int) -> Array:
    """In 4 bits, the value of the largest magnitude gets the code -8, which has no opposite."""
    largest = np.abs(blocks).max(1, keepdims=True).clip(1e-28)
    if bits == 8:
        return np.asarray(np.round(blocks / (largest / 127)) * (largest / 127))
    step = np.where(blocks.max(1, keepdims=True) == largest, -largest, largest) / 8
    return np.asarray(np.round(blocks / step).clip(max=7) * step)


def spread(heads: Array) -> Array:
    """The orthonormal Hadamard transform, over the longest power of two that divides a head."""
    matrix = np.ones((1, 1), np.float32)
    while heads.shape[-1] % (2 * len(matrix)) == 0:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]]) * 0.5**0.5
    return np.reshape(heads.reshape(-1, len(matrix)) @ matrix, heads.shape)


def slot_state(slots: Array, sequence: np.void) -> Array:
    if sequence["position"] == 0:
        slots[sequence["slot"]] = 0
    return np.asarray(slots[sequence["slot"]])


def journaled(journal: Array | None, sequence: np.void, own: Array) -> tuple[Array, int]:
    """The inputs of the replayed rows and its own, and how many of them the state keeps."""
    if journal is None or not (sequence["replay"] or sequence["tentative"]):
        return own, len(own)
    ring = journal[sequence["slot"], :, : own.shape[1]]
    places = (sequence["position"] + np.arange(-sequence["replay"], len(own))) % len(ring)
    inputs = np.concatenate([ring[places[: sequence["replay"]]], own])
    kept = len(inputs) - int(sequence["tentative"])
    ring[places[kept:]] = inputs[kept:]
    return inputs, kept


def turn(x: Array, size: int, positions: Array, rope: Rope) -> Array:
    """`positions` has one for each row, or for each row and pair."""
    heads, pairs = x.reshape(len(x), -1, size).copy(), np.arange(rope.pairs)
    first, second = (2 * pairs, 2 * pairs + 1) if rope.adjacent else (pairs, pairs + rope.pairs)
    angles = positions.astype(np.float32).reshape(len(x), 1, -1) * rope.frequencies
    turned = (heads[..., first] + 1j * heads[..., second]) * np.exp(1j * angles) * rope.magnitude
    heads[..., first], heads[..., second] = turned.real, turned.imag
    return heads


def sharpen(q: Array, positions: Array, rope: Rope) -> Array:
    factors = 1 + rope.temperature * np.log1p(positions // rope.period)
    return np.asarray(q * factors[:, None, None], np.float32)


def activate(activation: Activation, gate: Array, up: Array) -> Array:
    match activation:
        case Activation.SILU:
            gate = silu(gate)
        case Activation.GELU:
            gate = gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3)))
        case Activation.CLAMPED:
            gate, up = silu(1.702 * gate.clip(max=7)) / 1.702, up.clip(-7, 7) + 1
        case Activation.RELU:
            gate = gate.clip(0)
    return np.asarray(gate * up)


def unit(x: Array, epsilon: float) -> Array:
    return np.asarray(x / np.sqrt(np.sum(x * x, -1, keepdims=True) + epsilon))


def sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def silu(x: Array) -> Array:
    return np.asarray(x * sigmoid(x))


def softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))
