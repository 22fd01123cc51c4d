"""Decides which device runs which layers and how large the caches are. It touches no device."""
