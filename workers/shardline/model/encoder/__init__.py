"""Transformers with no mask and no cache: vision towers, and encoders of the BERT family."""
