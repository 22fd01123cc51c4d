"""Runs Shardline on the CPU and a llama-server in turn, on the same files, threads and requests."""

import argparse
import shlex
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx

from benchmarks.cpu import running_peer
from shardline.hub.fetch import fetch_files
from shardline.hub.files import ModelFiles
from shardline.kernels.cpu.library import Library
from shardline.kernels.cpu.threads import available_threads
from tests.support.server import Server


@dataclass(frozen=True)
class Round:
    rates: dict[str, float]  # more is better
    work: str  # what the server says it has done, which should be the same for both


def arguments(description: str | None, model: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default=model, help=f"a file or a repository ({model})")
    parser.add_argument("--peer", required=True, help="llama-server's path, or a running one's URL")
    parser.add_argument("--peer-flags", type=shlex.split, default=[], help="for the peer alone")
    parser.add_argument("--threads", type=int, default=available_threads())
    parser.add_argument("--rounds", type=int, default=3)
    return parser


def files_of(model: str) -> ModelFiles:
    return ModelFiles(Path(model).resolve()) if model.endswith(".gguf") else fetch_files(model)


def compare(
    args: argparse.Namespace, flags: Sequence[str], measure: Callable[[httpx.Client, int], Round]
) -> None:
    """`measure` gets the round's number as its seed. Figures are medians."""

    def run(url: str, seed: int) -> Round:
        with httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
            return measure(client, seed)

    flags = [*flags, "-t", str(args.threads)]
    ours, theirs = [], []
    for seed in range(args.rounds):
        with running_peer(args.peer, [*flags, *args.peer_flags]) as url:
            theirs.append(run(url, seed))
        with Server(*flags, "-dev", "none") as server:
            ours.append(run(server.url, seed))

    print(f"{args.model}, {args.threads} threads, {Library().name}")
    print(f"{'':36}{'Shardline':>10}{'peer':>10}{'ratio':>8}  ratio in each round")
    for figure in ours[0].rates:
        a, b = ([each.rates[figure] for each in runs] for runs in (ours, theirs))
        ratios = " ".join(f"{x / y:.2f}" for x, y in zip(a, b, strict=True))
        x, y = statistics.median(a), statistics.median(b)
        print(f"{figure:36}{x:10.1f}{y:10.1f}{x / y:8.2f}  {ratios}")
    print(f"Shardline: {ours[-1].work}\npeer:      {theirs[-1].work}")
