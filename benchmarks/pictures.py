"""Compare pictures on the CPU with a natively built llama-server, both over HTTP.

    python -m benchmarks.pictures --peer llama.cpp/build/bin/llama-server

Each request has a picture that the server has not seen, and ends at the first token. So the time
is that of decoding, resizing, the tower and the prompt. Equal numbers of prompt tokens show equal
numbers of tiles: SmolVLM has 64 for each, and llama-server adds a space to its prompt.
"""

import base64
import io
import random
import statistics
from pathlib import Path
from typing import Any

import httpx
from PIL import Image, ImageDraw

from benchmarks.rounds import Round, arguments, compare, files_of


def request(size: tuple[int, int], rng: random.Random) -> dict[str, Any]:
    picture, file = Image.new("RGB", size, "white"), io.BytesIO()
    for _ in range(20):
        corners = [(rng.randrange(size[0]), rng.randrange(size[1])) for _ in range(3)]
        ImageDraw.Draw(picture).polygon(corners, fill=tuple(rng.randbytes(3)))
    picture.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What is in the picture?"},
    ]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}


def main() -> None:
    parser = arguments(__doc__, "HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--mmproj", type=Path, help="the projector, if the model is a file")
    parser.add_argument("--size", type=int, nargs=2, default=(1024, 256), metavar=("W", "H"))
    parser.add_argument("--pictures", type=int, default=3, help="in a round, after one to warm up")
    args = parser.parse_args()
    files = files_of(args.model)
    if not (projector := args.mmproj or files.projector):
        parser.error(f"{args.model} comes with no projector; name one with --mmproj")

    def measure(client: httpx.Client, seed: int) -> Round:
        rng = random.Random(seed)
        _, *replies = [
            client.post("/v1/chat/completions", json=request(args.size, rng)).raise_for_status()
            for _ in range(1 + args.pictures)
        ]
        seconds = statistics.median(reply.elapsed.total_seconds() for reply in replies)
        tokens = replies[-1].json()["usage"]["prompt_tokens"]
        return Round({"pictures a minute": 60 / seconds}, f"{tokens} tokens in a prompt")

    flags = ["-m", str(files.model), "--mmproj", str(projector.resolve()), "-np", "1", "-c", "4096"]
    compare(args, flags, measure)


if __name__ == "__main__":
    main()
