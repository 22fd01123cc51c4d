"""Converts SmolVLM (`idefics3`): a Llama text model, and a projector with its vision tower."""

import gguf

from shardline.hub import llama
from shardline.hub.source import ADVICE, Config, Source
from shardline.hub.tensors import SUFFIXES, Tensor, renamed

_VISION = ("model.vision_model.", "model.connector.")


def text_model(writer: gguf.GGUFWriter, source: Source, config: Config) -> dict[str, Tensor]:
    text = config["text_config"] | {"tie_word_embeddings": config.get("tie_word_embeddings")}
    if text.get("model_type", "llama") != "llama":
        raise ValueError(f"its text model is {text['model_type']}, not llama. {ADVICE}")
    llama.add_keys(writer, source, text)
    stored = {
        name.replace("model.text_model.", "model."): tensor
        for name, tensor in source.tensors.items()
        if not name.startswith(_VISION)
    }
    return llama.named_tensors(text, stored)


def projector(writer: gguf.GGUFWriter, source: Source, config: Config) -> dict[str, Tensor]:
    vision, pictures = config["vision_config"], source.read("preprocessor_config.json")
    if vision.get("hidden_act", "gelu_pytorch_tanh") != "gelu_pytorch_tanh":
        raise ValueError(f"its tower's activation is {vision['hidden_act']}, not tanh GELU.")
    writer.add_type(gguf.GGUFType.MMPROJ)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(config.get("scale_factor", 2))
    writer.add_vision_image_size(vision["image_size"])
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision.get("layer_norm_eps", 1e-6))
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean(list(map(float, pictures["image_mean"])))
    writer.add_vision_image_std(list(map(float, pictures["image_std"])))
    writer.add_vision_preproc_image_size(pictures["size"]["longest_edge"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"])
    stored = {name: tensor for name, tensor in source.tensors.items() if name.startswith(_VISION)}
    return renamed(stored, lambda name: names.get_name(name, SUFFIXES))
