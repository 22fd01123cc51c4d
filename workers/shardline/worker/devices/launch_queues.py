"""The policy for CUDA_SCALE_LAUNCH_QUEUES, which the driver reads once, as it loads.

Deeper queues let a pipeline's GPUs run ahead of each other. They gain nothing on one GPU, and have
hung a Jetson AGX Orin for reasons unknown.
"""

from dataclasses import dataclass

VARIABLE = "CUDA_SCALE_LAUNCH_QUEUES"
SCALES = ("0.25x", "0.5x", "1x", "2x", "4x")


@dataclass(frozen=True)
class LaunchQueues:
    scale: str  # the value of VARIABLE in the stage's environment, one of SCALES
    reason: str
    scaled_by_auto: bool = False  # only then is a hung warm-up tried again with 1x
    warning: str | None = None


def decide_launch_queues(
    flag: str, distinct_gpus: int, tegra: str | None, variable: str | None
) -> LaunchQueues:
    """Decide for one GPU stage, in a pipeline over `distinct_gpus` cards.

    `flag` is `--launch-queues`. `tegra` and `variable` are from the stage's own node.
    """
    if flag != "auto":
        return LaunchQueues(flag, "set by --launch-queues")
    if variable in SCALES:
        return LaunchQueues(variable, f"set by {VARIABLE}")
    if variable:
        return LaunchQueues(
            "1x",
            f"the driver ignores {VARIABLE}={variable}",
            warning=f"The driver ignores {VARIABLE}={variable}, so launch queues stay at 1x. "
            f"Use one of {', '.join(SCALES)}.",
        )
    if tegra:
        return LaunchQueues("1x", f"never scaled on a Jetson: {tegra}")
    if distinct_gpus < 2:
        return LaunchQueues("1x", "the pipeline has one GPU")
    return LaunchQueues("4x", f"the pipeline spans {distinct_gpus} GPUs", scaled_by_auto=True)
