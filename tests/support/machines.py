"""Made-up machines, and full-size models whose weights are holes in a sparse file."""

import math
import os
from dataclasses import dataclass

import gguf

from shardline.worker.devices.gpus import Gpu
from shardline.worker.devices.inventory import Inventory
from tests.support import synth_gguf

GIB = 1 << 30


def machine(*gpus, memory=128, threads=16, **fields):
    """Each GPU is a Gpu, or its free memory in GiB."""
    listed = tuple(
        gpu
        if isinstance(gpu, Gpu)
        else Gpu(index, "Card", f"GPU-{index}", (9, 0), 80 * GIB, int(gpu * GIB))
        for index, gpu in enumerate(gpus)
    )
    free = int(memory * GIB)
    return Inventory(fields.get("node") or "host", threads, free, free, listed, **fields)


@dataclass
class _Hole:
    nbytes: int

    def tofile(self, file):
        file.seek(self.nbytes - 1, os.SEEK_CUR)
        file.write(b"\0")


def flip_a_weight(path):
    """In place, and in the last tensor's last bytes, which no fingerprint samples."""
    with open(path, "r+b") as file:
        file.seek(-40, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-40, os.SEEK_END)
        file.write(bytes([byte ^ 1]))


def write_hollow_model(path, name):
    shape = synth_gguf.SHAPES[name]
    synth_gguf.write_gguf(
        path,
        shape.arch,
        synth_gguf.metadata(shape) | synth_gguf.vocabulary(512),
        list(synth_gguf.tensors(shape)),
        lambda spec: _Hole(math.prod(gguf.quant_shape_to_byte_shape(*spec[1:]))),
    )
    return path
