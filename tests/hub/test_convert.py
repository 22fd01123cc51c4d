"""The conversion of safetensors, against the conventions of transformers and against llama.cpp."""

import json
import subprocess

import gguf
import numpy as np
import pytest
from safetensors.numpy import save
from tokenizers import Tokenizer

from shardline.hub import convert
from shardline.hub.errors import HubError
from shardline.model.checkpoint import Checkpoint
from shardline.model.families import read_config
from tests.support.hub import llama_repository, llama_weights, tokenizer


class Folder:
    """A repository that is already on disk."""

    name = "user/tiny"

    def __init__(self, path, files):
        self.path, self.files = path, tuple(files)
        for name, content in files.items():
            (path / name).write_bytes(content)

    def fetch(self, file):
        return self.path / file


@pytest.fixture
def converted(tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "cached_assets_path", lambda *names: tmp_path)
    return lambda files, quant="": (
        convert.converted_files(Folder(tmp_path, files), quant, True).model
    )


def test_weights_survive_and_rope_pairs_become_adjacent(converted):
    checkpoint, source = Checkpoint.open(converted(llama_repository())), llama_weights()
    assert read_config(checkpoint).rope.base == 500
    down = checkpoint.weight("blk.1.ffn_down.weight", 128, 160)
    assert down.type == gguf.GGMLQuantizationType.Q8_0
    np.testing.assert_allclose(
        down.floats(), source["model.layers.1.mlp.down_proj.weight"], atol=2e-3
    )
    for name, heads in (("q", 2), ("k", 1)):
        ours = checkpoint.weight(f"blk.0.attn_{name}.weight", heads * 64, 128).floats()
        theirs = source[f"model.layers.0.self_attn.{name}_proj.weight"].reshape(heads, 64, 128)
        ours = ours.reshape(theirs.shape)
        np.testing.assert_allclose(ours[:, 0::2], theirs[:, :32], atol=2e-3)
        np.testing.assert_allclose(ours[:, 1::2], theirs[:, 32:], atol=2e-3)


def test_weights_may_come_in_several_files(converted):
    files, weights = llama_repository(), llama_weights()
    whole = converted(files)
    expected = Checkpoint.open(whole).weight("output.weight", 320, 128).floats()
    whole.unlink()
    where = {name: f"part{index % 2}.safetensors" for index, name in enumerate(weights)}
    del files["model.safetensors"]
    files["model.safetensors.index.json"] = json.dumps({"weight_map": where}).encode()
    for part in set(where.values()):
        files[part] = save({name: weights[name] for name in weights if where[name] == part})
    checkpoint = Checkpoint.open(converted(files))
    assert len(checkpoint.tensors) == len(weights)
    np.testing.assert_array_equal(checkpoint.weight("output.weight", 320, 128).floats(), expected)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_llama_3_scaling_divides_only_the_long_waves(converted, key):
    scaling = {
        "rope_type": "llama3",
        "factor": 8,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
        "original_max_position_embeddings": 64,
    }
    checkpoint = Checkpoint.open(converted(llama_repository(**{key: scaling})))
    [factors] = checkpoint.weight("rope_freqs.weight", 32).floats()
    # Pair 4 has a wavelength of 13.7 positions, pair 8 of 29.7, and pair 12 of 64.6.
    assert factors[:5].tolist() == [1] * 5 and factors[12:].tolist() == [8] * 20
    assert factors[8] == pytest.approx(2.166, abs=0.002)


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_llama_cpp_runs_the_file_and_tokenizes_alike(converted, llama_cpp, sentencepiece):
    path, text = converted(llama_repository(sentencepiece)), "the there 12  héré\n"
    expected = Tokenizer.from_str(json.dumps(tokenizer(sentencepiece))).compile().encode(text).ids
    command = [llama_cpp / "llama-tokenize", "-m", path, "--ids", "--log-disable", "--stdin"]
    assert json.loads(subprocess.check_output(command, input=text.encode())) == list(expected)
    subprocess.run([llama_cpp / "llama-simple", "-m", path, "-n", "2", "the"], check=True)


def test_an_interrupted_conversion_leaves_nothing_that_passes_for_whole(
    converted, tmp_path, monkeypatch
):
    def interrupt(*arguments):
        assert not list(tmp_path.glob("*.gguf"))  # what a kill would leave
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gguf.GGUFWriter, "write_tensor_data", interrupt)
        converted(llama_repository())
    assert not list(tmp_path.glob("tiny-*"))
    (tmp_path / "tiny-Q8_0.partial").write_bytes(b"left by a kill")
    assert len(read_config(Checkpoint.open(converted(llama_repository()))).layers) == 2


WHOLE = llama_repository()
UNKNOWN_SPLIT = json.dumps(tokenizer() | {"pre_tokenizer": {"type": "Whitespace"}}).encode()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"README.md": b""}, "no GGUF file"),
        (llama_repository(model_type="gemma"), "architecture is gemma"),
        (llama_repository(quantization_config={}), "already quantized"),
        (llama_repository(rope_scaling={"type": "dynamic"}), "rope scaling, dynamic"),
        (llama_repository(vocab_size=100), "the model has 100 tokens"),
        (WHOLE | {"config.json": b'{"model_type": "llama"}'}, "lack the key 'num_hidden_layers'"),
        (WHOLE | {"model.safetensors": WHOLE["model.safetensors"][:-9]}, "cut short"),
        (WHOLE | {"tokenizer.json": UNKNOWN_SPLIT}, "pre-tokenizer is unknown"),
    ],
)
def test_what_cannot_be_converted_is_refused(converted, tmp_path, files, message):
    with pytest.raises(HubError, match=message):
        converted(files)
    assert not list(tmp_path.glob("tiny-*"))


def test_only_q8_0_can_be_asked_for(converted):
    with pytest.raises(HubError, match="only to Q8_0"):
        converted(WHOLE, "Q4_K_M")
    assert converted(WHOLE, "q8_0").name == "tiny-Q8_0.gguf"
