"""Launches `sample.cu` and brings its results to the host."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from shardline.kernels.batch import CANDIDATE, NO_TOKEN, Batch, Limits, Logprobs, Outputs
from shardline.kernels.cuda.launch import Launch, Module
from shardline.kernels.cuda.recorder import Recorder
from shardline.kernels.cuda.tensors import Floats

if TYPE_CHECKING:
    from shardline.kernels.cuda.device import Device

_MODULE = Module.of("sample.cu")
_THREADS = 1024


class Sampler:
    def __init__(
        self, device: "Device", recorder: Recorder, limits: Limits, last_samples: Any
    ) -> None:
        self._device, self._recorder = device, recorder
        self._tokens = device.allocate(4 * limits.outputs)
        self.last_samples = last_samples
        self._logits: dict[int, tuple[int, ...]] = {}  # as recorded, by the number of rows

    def record(self, logits: Floats) -> None:
        assert logits.parts == 1 and not logits.bias
        recorder = self._recorder
        candidates = recorder.arena.take(4 * logits.rows * logits.stride)
        self._logits[logits.rows] = logits.pointer, logits.stride, logits.width, candidates
        arguments = (
            self._tokens.ptr,
            self.last_samples.ptr,
            self._logits[logits.rows],
            recorder.step,
        )
        recorder.launch(_MODULE, "sample", (logits.rows, 1, 1), _THREADS, *arguments)

    def read(self, batch: Batch, rows: int) -> Callable[[], Outputs]:
        """Call it before the next step is queued: that may need the tokens of `_run_filters`."""
        if len(batch.filters):
            self._run_filters(len(batch.outputs), rows)
        device, wanted = self._device, batch.outputs["num_logprobs"]
        reported = np.flatnonzero(wanted >= 0).tolist()
        if reported:
            count, width = reported[-1] + 1, int(wanted.max()) + 1
            size = count * width * CANDIDATE.itemsize
            memory = device.allocate(size, temporary=True)
            arguments = memory.ptr, width, self._tokens.ptr, self._logits[rows], self._recorder.step
            device.program([Launch(_MODULE, "report", (count, 1, 1), _THREADS, arguments)])()
            read_entries = device.read(memory.ptr, size)
        read_tokens = device.read(self._tokens.ptr, 4 * len(wanted), batch.urgent)

        def result() -> Outputs:
            outputs = Outputs(read_tokens().view(np.int32), {})
            if reported:
                entries = read_entries().view(CANDIDATE).reshape(count, width)
            for i in reported:
                if outputs.tokens[i] != NO_TOKEN:
                    top = entries[i, 1 : 1 + wanted[i]]
                    top = top[np.lexsort((top["token"], -top["value"]))]
                    chosen = float(entries[i, 0]["value"])
                    outputs.logprobs[i] = Logprobs(chosen, top["token"], top["value"])
            return outputs

        return result

    def _run_filters(self, count: int, rows: int) -> None:
        """It is no part of the recording, so that steps without filters do not pay for it."""
        arguments = self._tokens.ptr, self.last_samples.ptr, self._logits[rows], self._recorder.step
        launch = Launch(_MODULE, "sample_by_filters", (count, 1, 1), _THREADS, arguments)
        self._device.program([launch])()
