"""`shardline serve`, with GPU stages that print how many launches their driver lets wait."""

import sys
import time

from shardline.worker.stage import Stage

COMMAND = (sys.executable, "-m", "tests.fleet.measuring")
_KERNELS = """
extern "C" __global__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}
"""


def queue_depth():
    import cupy

    spin, stream = cupy.RawKernel(_KERNELS, "spin"), cupy.cuda.Stream(non_blocking=True)

    def launch(cycles):
        start = time.monotonic()
        spin((1,), (1,), (cupy.int64(cycles),), stream=stream)
        return time.monotonic() - start

    launch(0)
    stream.synchronize()
    launch(3_000_000_000)  # over a second, in which nothing behind it can leave the queue
    depth = next(count for count in range(20_000) if launch(0) > 0.3)
    stream.synchronize()
    return depth


class MeasuringStage(Stage):
    def _load(self):
        super()._load()
        print(f"queue depth {queue_depth()}", flush=True)


if __name__ == "__main__":
    from shardline.cli.main import main
    from shardline.fleet import crew
    from tests.fleet import measuring  # by its real name, which Ray's workers can import

    crew.Stage = measuring.MeasuringStage
    sys.exit(main())
