"""The launch that chooses experts, and sorts rows by them."""

from shardline.kernels.backend import Router
from shardline.kernels.cuda.chain import Routing
from shardline.kernels.cuda.chain_launches import router_argument
from shardline.kernels.cuda.launch import Module, ceil_div
from shardline.kernels.cuda.picks import EXPERT_TILE_BYTES, Picks
from shardline.kernels.cuda.products import Products
from shardline.kernels.cuda.recorder import Recorder
from shardline.kernels.cuda.tensors import Floats


def route(
    recorder: Recorder, products: Products, logits: Floats, router: Router, arrived: int
) -> Picks | Routing:
    """`arrived` is the address of a counter at zero."""
    if recorder.is_chained(logits.rows):
        return Routing(logits, router)
    rows, experts, take = logits.rows, logits.width, recorder.arena.take
    pairs = rows * router.used
    tokens = products.expert_tile_tokens(rows, pairs / experts)
    tiles = min(pairs, experts + (pairs // tokens if rows > tokens else 0))
    lists = take(EXPERT_TILE_BYTES * tiles), take(4 * pairs), take(4 * pairs)
    picks = Picks(*lists, rows, router.used, tiles, tokens, range(experts))
    warps = min(max(rows // 16, 4), 32)  # the last block sorts all pairs alone
    module = Module.of("route.cu", EXPERTS=experts, GROUPS=router.groups)
    recorder.launch(
        *(module, "route", (ceil_div(rows, warps), 1, 1), 32 * warps),
        *((take(4 * pairs), picks.weights, rows), picks.pairs, picks.tiles, tiles, tokens),
        logits.argument,
        router_argument(router),
        *(float(router.scale), arrived, recorder.step),
    )
    return picks
