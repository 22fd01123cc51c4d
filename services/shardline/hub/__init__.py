"""Turns `-hf user/repo[:quant]` into a local GGUF file."""
