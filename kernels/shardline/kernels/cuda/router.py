"""The launches that choose experts, and sort rows by them."""

from shardline.kernels.cuda.chain import Routing
from shardline.kernels.cuda.chain_launches import router_argument
from shardline.kernels.cuda.launch import Module, ceil_div, round_up
from shardline.kernels.cuda.picks import EXPERT_TILE_BYTES, Picks
from shardline.kernels.cuda.products import Products
from shardline.kernels.cuda.recorder import Recorder
from shardline.kernels.cuda.tensors import Operand

_LEAST_WARPS, _MOST_LONE_ROWS = 4, 16  # of a block; in one that needs no second launch


def route(
    recorder: Recorder, products: Products, x: Operand, routing: Routing
) -> tuple[Operand, Picks]:
    """Returns `x` in the order that the experts' products read."""
    logits, router, take = routing.logits, routing.router, recorder.arena.take
    rows, experts = logits.rows, logits.width
    pairs = rows * router.used
    tokens = products.expert_tile_tokens(rows, pairs / experts)
    tiles = min(pairs, experts + (pairs // tokens if rows > tokens else 0))
    usual_tiles = min(tiles, experts + ceil_div(experts, 16))
    places = take(EXPERT_TILE_BYTES * tiles), take(4 * pairs), take(4 * pairs)
    picks = Picks(*places, rows, router.used, tiles, usual_tiles, tokens, range(experts))
    chosen, lists = take(4 * pairs), (picks.pairs, picks.tiles, tiles, tokens)

    reorders = x.wide and not products.has_wide_experts(rows, pairs / experts)
    lone = rows <= _MOST_LONE_ROWS and not reorders
    warps = max(rows * lone, _LEAST_WARPS)
    module = Module.of("route.cu", EXPERTS=experts, GROUPS=router.groups)
    recorder.launch(
        *(module, "route", (ceil_div(rows, warps), 1, 1), 32 * warps),
        *((chosen, picks.weights, rows), lists, logits.argument, router_argument(router)),
        *(float(router.scale), recorder.step),
    )
    if lone:
        return x, picks
    out = recorder.arena.operand(rows, x.width, x.scale) if reorders else x
    recorder.launch(
        *(module, "sort", (1 + rows * reorders, 1, 1), min(round_up(pairs, 512), 1024)),
        *(chosen, pairs, lists, out.argument, x.argument, x.width),
    )
    return out, picks
