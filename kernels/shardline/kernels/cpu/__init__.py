"""Threaded SIMD kernels in C, and the back end that records calls to them."""
