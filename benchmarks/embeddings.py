"""Compare embeddings on the CPU with a natively built llama-server, both over HTTP.

    python -m benchmarks.embeddings --peer llama.cpp/build/bin/llama-server

No input is sent twice to a server. llama-server puts one input in each of its slots, so --slots is
how many it can take in a step.
"""

import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from benchmarks.rounds import Round, arguments, compare, files_of
from tests.support.server import ROOT

WORDS = re.findall("[a-z]+", (ROOT / "LICENSE").read_text())
CONTEXT = 512
# Clients, requests, inputs in a request, and words in an input.
CASES = {
    "short inputs/s, 128 in a request": (1, 8, 128, 12),
    "short inputs/s, one at a time": (1, 200, 1, 12),
    "short inputs/s, from 8 clients": (8, 400, 1, 12),
    "long inputs/s, 8 in a request": (1, 6, 8, 200),
}


def measure(client: httpx.Client, seed: int) -> Round:
    rng, rates, tokens = random.Random(seed), {}, 0

    def embed(texts: list[str]) -> httpx.Response:
        return client.post("/v1/embeddings", json={"input": texts}).raise_for_status()

    for figure, (clients, requests, inputs, words) in CASES.items():
        first, *others = (
            [" ".join(rng.choices(WORDS, k=words)) for _ in range(inputs)]
            for _ in range(1 + requests)
        )
        embed(first)
        with ThreadPoolExecutor(clients) as pool:
            start = time.perf_counter()
            replies = list(pool.map(embed, others))
            rates[figure] = requests * inputs / (time.perf_counter() - start)
        tokens += sum(reply.json()["usage"]["prompt_tokens"] for reply in replies)
    vector = replies[-1].json()["data"][-1]["embedding"]
    begins = " ".join(f"{value:.3f}" for value in vector[:4])
    return Round(rates, f"{tokens} tokens in a round; the last vector begins {begins}")


def main() -> None:
    parser = arguments(__doc__, "sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--slots", type=int, default=16)
    args = parser.parse_args()
    sizes = ["-np", str(args.slots), "-c", str(args.slots * CONTEXT)]
    compare(args, ["-m", str(files_of(args.model).model), "--embeddings", *sizes], measure)


if __name__ == "__main__":
    main()
