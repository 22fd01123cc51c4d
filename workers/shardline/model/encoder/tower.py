"""A vision tower and its projector: from a picture's pixels to rows for the text model."""

from collections.abc import Callable, Iterator

import numpy as np

from shardline.kernels.batch import Floats
from shardline.kernels.stacks import MOST_TABLES, Curve, Linear, MakeStack, StackLimits, Tensor
from shardline.model.checkpoint import Checkpoint
from shardline.model.encoder.block import Block, Layout
from shardline.model.encoder.config import TowerConfig, TowerKind
from shardline.model.encoder.loader import Progress, StackLoader
from shardline.model.encoder.patches import Pixels, patch_bytes, picture_job, turns


class Encoding:
    """A picture on its way through a tower."""

    def __init__(self, pauses: Iterator[None], read: Callable[[], Callable[[], Floats]]) -> None:
        self._pauses, self._read = pauses, read
        self._rows: Callable[[], Floats] | None = None

    def advance(self) -> bool:
        """Do or queue some tens of milliseconds of the work. Returns whether any is left."""
        if not self._rows and next(self._pauses, True):
            self._rows = self._read()
        return not self._rows

    def rows(self) -> Floats:
        """[rows, `TowerConfig.row_width`], line by line. It does the rest, and waits for it."""
        while not self._rows:
            self.advance()
        return self._rows()


class Tower:
    """`most_rows` bounds a picture, unless the tower takes one size only."""

    def __init__(
        self,
        file: Checkpoint,
        config: TowerConfig,
        make: MakeStack,
        most_rows: int,
        progress: Progress = lambda loaded, total: None,
    ) -> None:
        self.config, stack, size = config, config.stack, config.image_size
        self._most_rows = config.rows(size, size) if size else most_rows
        self._joined = config.merge**2
        pixels = patch_bytes(config)
        inner = max(3 * stack.width, stack.ffn, pixels, -(-config.output_width // self._joined))
        sizes = self._most_rows * self._joined, self._most_rows, stack.width, inner
        self.backend = make(StackLimits(*sizes, config.row_width, pixels))
        load = StackLoader(file, self.backend, stack.epsilon, progress)
        self._patch_kernel = _patch_kernel(load, config)
        table = load.table("v.position_embd", config.table_side**2, stack.width)
        self._tables, self._turns = [table], None
        if config.kind is TowerKind.QWEN3VL:
            self._tables *= MOST_TABLES
            places = self._most_rows * config.merge
            self._turns = self.backend.load_turns(turns(stack.width // stack.heads, places))
        self._first_norm = load.norm("v.blk.0.ln1", stack.width)
        self._blocks = [
            Block(load, stack, f"v.blk.{i}", _layout(config, i)) for i in range(stack.blocks)
        ]
        self._features = {
            block: self._feature(load, f"v.deepstack.{block}", config.output_width * number)
            for number, block in enumerate(config.deepstack, 1)
        }
        self._project = self._projector(load)
        load.finish("v.")
        self._run = self.backend.prepare(self._forward)

    def start(self, pixels: Pixels) -> Encoding:
        """Of a picture or tile at its final size. One that is unfinished is given up."""
        config, (height, width, _) = self.config, pixels.shape
        if config.image_size and (height, width) != (config.image_size,) * 2:
            raise ValueError(
                f"the tower takes sides of {config.image_size}, not {width} x {height}"
            )
        if height % config.row_side or width % config.row_side:
            raise ValueError(
                f"the sides of {width} x {height} are no multiples of {config.row_side}"
            )
        if not 0 < (rows := config.rows(height, width)) <= self._most_rows:
            raise ValueError(f"a picture has {rows} rows; the tower takes 1 to {self._most_rows}")
        return Encoding(self._run(picture_job(config, pixels)), self.backend.read)

    def _forward(self) -> None:
        ops = self.backend
        ops.look_up(self._tables)
        ops.add_linear(ops.patches(), self._patch_kernel)
        x = ops.norm(self._first_norm, keep=False)
        for i, block in enumerate(self._blocks):
            x = block(ops, x, self._turns)
            if i in self._features:
                self._features[i]()
        self._project(x)

    def _projector(self, load: StackLoader) -> Callable[[Tensor], None]:
        ops, joined = self.backend, self._joined
        width, rows = self.config.stack.width, self.config.output_width
        match self.config.kind:
            case TowerKind.QWEN3VL:
                merger = self._merger(load, "mm.0", "mm.2", 0)
                return lambda x: merger(ops.join(x, joined))
            case TowerKind.IDEFICS3:
                linear = load.linear(rows, joined * width, "mm.model.fc", biased=False)
                return lambda x: ops.emit(ops.join(x, joined), linear, 0)
            case TowerKind.GEMMA3:
                norm, name = load.norm("mm.soft_emb_norm", width, rms=True), "mm.input_projection"
                matrix = load.floats(f"{name}.weight", width, rows).T
                linear = load.computed(name, matrix, np.zeros(rows, np.float32))
                return lambda x: ops.emit(ops.means(norm), linear, 0)

    def _feature(self, load: StackLoader, prefix: str, column: int) -> Callable[[], None]:
        ops, joined = self.backend, self._joined
        norm = load.norm(f"{prefix}.norm", joined * self.config.stack.width)
        merger = self._merger(load, f"{prefix}.fc1", f"{prefix}.fc2", column)
        return lambda: merger(ops.norm_joined(norm, joined))

    def _merger(
        self, load: StackLoader, first: str, second: str, column: int
    ) -> Callable[[Tensor], None]:
        ops, width = self.backend, self._joined * self.config.stack.width
        up = load.linear(width, width, first)
        down = load.linear(self.config.output_width, width, second)
        return lambda x: ops.emit(ops.linear(x, up, Curve.GELU_ERF), down, column)


def _layout(config: TowerConfig, block: int) -> Layout:
    is_last = block + 1 == config.stack.blocks
    norms = f"v.blk.{block}.ln2", "v.post_ln" if is_last else f"v.blk.{block + 1}.ln1"
    is_pooled = is_last and config.kind is TowerKind.GEMMA3
    return Layout("attn_out", norms, (False, is_pooled), Curve.GELU_TANH)


def _patch_kernel(load: StackLoader, config: TowerConfig) -> Linear:
    """With the pixels' normalization folded in, so that its input is exact in any precision."""
    width, name = config.stack.width, "v.patch_embd"
    shape = width, 3, config.patch, config.patch
    kernel = load.floats(f"{name}.weight", *shape)
    if config.kind is TowerKind.QWEN3VL:  # a still picture is two equal frames
        kernel = kernel + load.floats(f"{name}.weight.1", *shape)
    kernel = kernel.transpose(0, 2, 3, 1) / np.array(config.std)
    shifts = (kernel * (128 / 255 - np.array(config.mean))).sum((1, 2, 3))
    bias = (load.floats(f"{name}.bias", width) + shifts).astype(np.float32)
    matrix = np.zeros((width, patch_bytes(config)), np.float32)
    matrix[:, : kernel[0].size] = kernel.reshape(width, -1) * (128 / 255)
    return load.computed(name, matrix, bias)
