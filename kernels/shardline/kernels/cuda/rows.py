"""Launches that go once over rows, apart from those of the residual stream."""

from shardline.kernels.backend import Norm
from shardline.kernels.cuda.launch import ceil_div
from shardline.kernels.cuda.matrix import Matrix
from shardline.kernels.cuda.recorder import ROWS, Recorder
from shardline.kernels.cuda.tensors import Floats, Operand


def look_up(recorder: Recorder, out: Floats, table: Matrix, last_samples: int) -> None:
    arguments = out.pointer, table.pointer, table.units, recorder.step, last_samples
    recorder.launch(table.module, "look_up", (out.rows, 1, 1), 128, *arguments)


def add_features(recorder: Recorder, hidden: Floats, features: int, part: int, parts: int) -> None:
    source = features + 4 * part * hidden.width, parts * hidden.width
    arguments = hidden.pointer, hidden.width, *source, part > 0, recorder.step
    recorder.by_fours("add_features", hidden, *arguments)


def group_norm(recorder: Recorder, x: Floats, norm: Norm, groups: int) -> Operand:
    out = recorder.new_operand(x.rows, x.width)
    arguments = out.argument, x.argument, norm.gain.ptr, x.width // groups, float(norm.epsilon)
    recorder.launch(ROWS, "group_norm", (x.rows, groups, 1), 128, *arguments)
    return out


def gated_norm(recorder: Recorder, x: Floats, norm: Norm, gate: Floats) -> Operand:
    out, size = recorder.new_operand(x.rows, x.width), norm.gain.size
    recorder.launch(
        *(ROWS, "gated_norm", (x.rows, ceil_div(x.width // size, 4), 1), 128),
        *(out.argument, x.argument, gate.argument, norm.gain.ptr, x.width, size),
        float(norm.epsilon),
    )
    return out


def soft_cap(recorder: Recorder, logits: Floats, cap: float) -> None:
    recorder.by_fours("soft_cap", logits, logits.pointer, logits.stride, logits.width, float(cap))
