"""What is read from the files of projectors and encoders, and what is refused."""

import subprocess
import sys

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Q
from gguf import PoolingType

from shardline.kernels.cuda.stack import DryCudaStack
from shardline.kernels.reference.stack import ReferenceStack
from shardline.model.errors import ModelError
from tests.support.server import ROOT
from tests.support.stacks import open_bert, open_tower, write_bert, write_tower


def without(*prefixes):
    return lambda tensors: [tensors.pop(name) for name in [*tensors] if name.startswith(prefixes)]


@pytest.mark.parametrize(("name", "side"), [("gemma3", 24), ("idefics3", 32)])
def test_an_older_file_with_up_and_down_exchanged_gives_the_same_rows(name, side, tmp_path):
    def exchange(tensors):
        for up in [name for name in tensors if "ffn_up" in name]:
            down = up.replace("ffn_up", "ffn_down")
            tensors[up], tensors[down] = tensors[down], tensors[up]

    pixels = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    new, old = (
        open_tower(write_tower(tmp_path / file, name, edit=edit), ReferenceStack).start(pixels)
        for file, edit in (("new", None), ("old", exchange))
    )
    assert (new.rows() == old.rows()).all()


def test_the_rows_of_idefics3_are_squares_of_patches_line_by_line(tmp_path):
    """With silent blocks, a row is the projection of its own patches' norms."""

    def silence(tensors):
        for name, (_, _, data) in tensors.items():
            if "attn_out" in name or "ffn_down" in name:
                data[:] = 0
        loaded.update({name: data.view(np.float32) for name, (_, _, data) in tensors.items()})

    loaded, pixels = {}, np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    tower = open_tower(write_tower(tmp_path / "f", "idefics3", Q.F32, edit=silence), ReferenceStack)
    x = ((pixels / 255 - tower.config.mean) / tower.config.std).reshape(8, 4, 8, 4, 3)
    x = np.einsum("yixjc,ocij->yxo", x, loaded["v.patch_embd.weight"]) + loaded["v.patch_embd.bias"]
    x += loaded["v.position_embd.weight"].reshape(x.shape)
    x = (x - x.mean(2, keepdims=True)) / x.std(2, keepdims=True)
    x = x * loaded["v.post_ln.weight"] + loaded["v.post_ln.bias"]
    squares = np.array([x[i : i + 4, j : j + 4].ravel() for i in (0, 4) for j in (0, 4)])
    expected = squares @ loaded["mm.model.fc.weight"].T
    np.testing.assert_allclose(tower.start(pixels).rows(), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metadata": {"clip.projector_type": "pixtral"}}, "'pixtral' is not supported.*gemma3"),
        ({"metadata": {"clip.has_vision_encoder": False}}, "no vision tower"),
        ({"metadata": {"clip.vision.image_std": [1.0, 0.0, 1.0]}}, "image_std should be above"),
        ({"metadata": {"clip.vision.image_mean": [0.5]}}, "image_mean should list three"),
        ({"metadata": {"clip.vision.patch_size": None}}, "clip.vision.patch_size is missing"),
        ({"metadata": {"clip.vision.patch_size": 2}}, "v.patch_embd.weight has shape"),
        ({"metadata": {"clip.vision.block_count": 1}}, "'v.blk.1.attn_out.bias' is no part"),
        ({"heads": 4}, "heads have a size of 36"),
        ({"ffn": 100}, "feed-forward has a length of 100"),
        ({"edit": without("v.blk.1.ffn_down.bias")}, "v.blk.1.ffn_down.bias is missing"),
        ({"edit": without("v.deepstack.1")}, "v.deepstack.1.norm.weight is missing"),
        ({"edit": without("mm.2")}, "mm.2.weight is missing"),
    ],
)
def test_a_projector_is_refused_with_the_cause(changes, message, tmp_path):
    with pytest.raises(ModelError, match=f"mmproj.gguf: .*{message}"):
        open_tower(write_tower(tmp_path / "mmproj.gguf", "qwen3vl", **changes), DryCudaStack)


def test_a_model_is_no_projector(tmp_path):
    with pytest.raises(ModelError, match="architecture 'bert', not a projector"):
        open_tower(write_bert(tmp_path / "f"), DryCudaStack)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metadata": {"bert.attention.causal": True}}, "an encoder has no mask"),
        ({"metadata": {"bert.pooling_type": 9}}, "pooling_type is 9"),
        ({"edit": without("position_embd")}, "position_embd.weight is missing"),
        ({"edit": without("blk.1.attn_k")}, "blk.1.attn_k.weight is missing"),
    ],
)
def test_an_encoder_is_refused_with_the_cause(changes, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        open_bert(write_bert(tmp_path / "f", **changes), DryCudaStack)


@pytest.mark.parametrize("missing", ["cls.weight", "cls.output.weight"])
def test_half_a_head_embeds_but_does_not_rank(missing, tmp_path):
    bert = open_bert(write_bert(tmp_path / "f", edit=without(missing)), ReferenceStack)
    job = np.array([1, 2]), np.array([0, 1]), np.array([2])
    assert (bert.config.labels, bert.config.missing_head) == (0, missing)
    assert bert.run(*job, [PoolingType.CLS])()[0].shape == (1, 64)
    with pytest.raises(ValueError, match=f"{missing} is missing"):
        bert.run(*job, [PoolingType.RANK])


@pytest.mark.parametrize(
    ("tokens", "lengths"),
    [([512], [1]), ([-1], [1]), ([1], [1, 0]), ([1] * 321, [321]), ([1] * 600, [300, 300])],
)
def test_no_input_reaches_past_a_table_or_a_buffer(tokens, lengths, tmp_path):
    bert, tokens = open_bert(write_bert(tmp_path / "f"), DryCudaStack), np.array(tokens)
    with pytest.raises(ValueError, match="token"):
        bert.run(tokens, 0 * tokens, np.array(lengths), [1] * len(lengths))


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("qwen35", (8, 12), "no multiples of 8"),
        ("qwen35", (0, 8), "has 0 rows"),
        ("qwen35", (72, 64), "has 72 rows; the tower takes 1 to 64"),
        ("gemma3", (24, 16), "takes sides of 24"),
    ],
)
def test_no_picture_of_a_wrong_size_is_begun(name, size, message, tmp_path):
    tower = open_tower(write_tower(tmp_path / "f", name), DryCudaStack)
    with pytest.raises(ValueError, match=message):
        tower.start(np.zeros((*size, 3), np.uint8))


def test_a_tower_on_the_cpu_and_a_dry_run_for_a_gpu_load_no_cuda(tmp_path):
    script = """
import sys, numpy
from shardline.kernels.cpu.stack import CpuStack
from shardline.kernels.cuda.stack import DryCudaStack
from tests.support.stacks import open_tower
open_tower(sys.argv[1], DryCudaStack)
tower = open_tower(sys.argv[1], lambda limits: CpuStack(limits, 1))
tower.start(numpy.ones((8, 8, 3), "u1")).rows()
assert not {"cupy", "cuda", "shardline.kernels.cuda.device"} & sys.modules.keys()
"""
    path = write_tower(tmp_path / "f", "qwen35")
    subprocess.run([sys.executable, "-c", script, path], cwd=ROOT, check=True)
