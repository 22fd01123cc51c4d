"""llama-server's presets, as the flags that they stand for."""

from shardline.cli.parser import Flag

_CODER = "Qwen2.5-Coder-{}-Q8_0"
_DRAFT = f"-hfd ggml-org/{_CODER.format('0.5B')}-GGUF"
_GPT_OSS = "--port 8013 -ub 2048 -np 2 -c 262144 --temp 1 --top-p 1 --top-k 0 --min-p 0.01"
_GEMMA = "-hf ggml-org/gemma-3-{}-it-qat-GGUF --port 8014 -c 0"


def _preset(name: str, model: str, more: str = "") -> Flag:
    flags = f"-hf ggml-org/{model}-GGUF -hff {model.lower()}.gguf --port 8012 -ub 1024 -b 1024 -c 0"
    return Flag(f"--fim-qwen-{name}", "preset", stands_for=f"{flags} {more}")


PRESETS = (
    *(_preset(f"{size.lower()}-default", _CODER.format(size)) for size in ("1.5B", "3B", "7B")),
    *(_preset(f"{size.lower()}-spec", _CODER.format(size), _DRAFT) for size in ("7B", "14B")),
    _preset("30b-default", "Qwen3-Coder-30B-A3B-Instruct-Q8_0"),
    *(
        Flag(f"--{name}-default", "preset", stands_for=f"-hf ggml-org/{name}-GGUF {more}{_GPT_OSS}")
        for name, more in (("gpt-oss-20b", "-hff gpt-oss-20b-mxfp4.gguf "), ("gpt-oss-120b", ""))
    ),
    *(
        Flag(f"--vision-gemma-{size}-default", "preset", stands_for=_GEMMA.format(size))
        for size in ("4b", "12b")
    ),
)
