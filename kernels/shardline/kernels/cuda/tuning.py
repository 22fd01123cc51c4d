"""Constants that only a measurement can choose. `benchmarks/gpu_kernels.py` varies them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    # Products of up to 8 tokens
    direct_ahead: int = 1
    # The same on sm_90
    chains: bool = True
    chain_kilobytes: int = 204  # of shared memory, which leaves some for the kernels beside it
    chain_flight_kilobytes: int = 32
    # Products of more
    staged_most_tokens: int = 64
    staged_warps: int = 4
    staged_blocks_per_multiprocessor: int = 2
    staged_ahead: int = 2
    cublas_least_tokens: int = 448
    # Products with `wgmma`
    wide_least_tokens: int = 48
    wide_least_expert_tokens: int = 16  # in a fair share
    wide_ahead: int = 4
    wide_most_tokens: int = 160
    wide_band_tiles: int = 8  # of tokens, that run together
    # Of experts' weights, asked for while the router runs: the first of so many pieces of each row
    likely_megabytes: int = 24
    likely_pieces: int = 2
    # Matrices in host memory
    crossover_rows: int | None = None  # through one, past which it is streamed; None measures it
    # Attention
    store_heads: int = 4  # for each warp, in a step of many rows; a power of two
    decode_blocks_per_multiprocessor: int = 4
    decode_most_stages: int = 8
    prefill_row_warps: int = 4
    prefill_row_tiles: int = 2
    prefill_keys: int = 64
