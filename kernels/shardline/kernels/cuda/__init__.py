"""The CUDA back end. Only `device.py` imports CuPy."""
