"""One transformer block of a tower or of BERT."""

from dataclasses import dataclass

from shardline.kernels.stacks import Curve, StackBackend, Tensor, Turns
from shardline.model.encoder.config import StackConfig
from shardline.model.encoder.loader import StackLoader


@dataclass(frozen=True)
class Layout:
    """A norm follows each sum. Where the residual stream keeps it, that is BERT's order. Where it
    does not, it is the norm before the next branch, as a tower has it."""

    output: str  # the name of attention's last matrix
    norms: tuple[str, str]  # by their whole names
    kept: tuple[bool, bool]
    curve: Curve


class Block:
    def __init__(self, load: StackLoader, config: StackConfig, prefix: str, layout: Layout) -> None:
        self._heads, self._layout, width = config.heads, layout, config.width
        if load.has(f"{prefix}.attn_qkv"):
            self._qkv = load.linear(3 * width, width, f"{prefix}.attn_qkv")
        else:
            self._qkv = load.linear(width, width, *(f"{prefix}.attn_{part}" for part in "qkv"))
        self._output = load.linear(width, width, f"{prefix}.{layout.output}")
        up, down = f"{prefix}.ffn_up", f"{prefix}.ffn_down"
        if load.has(up) and load.file.tensors[f"{up}.weight"].shape[-1] == config.ffn != width:
            up, down = down, up  # as older converters named them
        self._up, self._down = (
            load.linear(config.ffn, width, up),
            load.linear(width, config.ffn, down),
        )
        self._norms = [load.norm(name, width) for name in layout.norms]

    def __call__(self, ops: StackBackend, x: Tensor, turns: Turns | None = None) -> Tensor:
        """From one norm of the residual stream to the next block's."""
        ops.add_linear(ops.attend(x, self._qkv, self._heads, turns), self._output)
        x = ops.norm(self._norms[0], self._layout.kept[0])
        ops.add_linear(ops.linear(x, self._up, self._layout.curve), self._down)
        return ops.norm(self._norms[1], self._layout.kept[1])
