"""What a command line is refused for beyond its single flags, so that all of it is said at once."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from shardline.cli.parser import Options
from shardline.model.errors import ModelError
from shardline.worker.devices.names import ANY_GPU

if TYPE_CHECKING:
    from shardline.model.checkpoint import Checkpoint

CONTEXT_SHIFT = (
    "--context-shift: this is not supported, and a reply ends when the context is full. It is "
    "accepted only with a model such as Qwen3.5, for which llama-server turns it off too."
)


def conflicts(options: Options) -> Iterator[str]:
    if options.get("devices") == (ANY_GPU,) and options.get("gpu_layers") == 0:
        yield "-dev gpu rules out the CPU, and -ngl 0 rules out GPUs."
    if options.get("nodes", 1) > 1 and "ray_address" not in options:
        yield "--nodes needs --ray-address."
    if (options.get("image_min_tokens") or 0) > (options.get("image_max_tokens") or math.inf):
        yield "--image-min-tokens is above --image-max-tokens."
    if "free" in options and "ray_address" in options:
        yield "--free plans for this machine, and --ray-address for a cluster: give one of them."


def foreseen(options: Options) -> Iterator[str]:
    """What opening the model would add. A line that fails anyway is not worth a download."""
    if options.get("context_shift"):
        from shardline.model.checkpoint import Checkpoint

        with suppress(ModelError):
            model = options.get("model")
            if isinstance(model, Path) and not could_shift(Checkpoint.open(model)):
                return
        yield CONTEXT_SHIFT


def could_shift(checkpoint: "Checkpoint") -> bool:
    """Whether llama-server would. It cannot where positions have sections, as in the hybrids."""
    return not any(key.endswith(".rope.dimension_sections") for key in checkpoint.metadata)
