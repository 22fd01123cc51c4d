"""Parsers for the values of flags. Each raises ValueError with what it expected."""

import json
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from shardline.worker.devices.names import ANY_GPU, CPU

T = TypeVar("T", int, float)

ALL_LAYERS = 1 << 20
LARGEST = 2**31 - 1  # what the kernels' 32-bit fields hold
# llama-server's cache types, each with the one that it runs as.
CACHE_TYPES = {
    **dict.fromkeys(("f16", "f32", "bf16"), "f16"),
    **dict.fromkeys(("q8_0", "q5_1", "q5_0", "q4_1", "iq4_nl"), "q8_0"),
    "q4_0": "q4_0",
}
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


@dataclass(frozen=True)
class NoEffect:
    """What a parser gives for a value that changes nothing here. The log names the flag."""

    why: str = ""


def boolean(text: str) -> bool:
    if text.lower() in ("1", "true", "on", "enabled"):
        return True
    if text.lower() in ("0", "false", "off", "disabled"):
        return False
    raise _expected("on or off", text)


def number(kind: type[T], least: float = -LARGEST, most: float = LARGEST) -> Callable[[str], T]:
    def parse(text: str) -> T:
        noun = "a whole number" if kind is int else "a number"
        try:
            value = kind(text)
        except ValueError:
            raise _expected(noun, text) from None
        if not least <= value <= most:  # NaN fails this too
            raise _expected(f"{noun} from {least} to {most}", text)
        return value

    return parse


def automatic(parse: Callable[[str], Any], *words: str) -> Callable[[str], Any]:
    """Gives None for the words that leave the choice to us."""
    return lambda text: None if text in words else parse(text)


def ignoring(parse: Callable[[str], Any], words: str, why: str) -> Callable[[str], Any]:
    return lambda text: NoEffect(why) if text in words.split() else parse(text)


def tolerant(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """For a flag that a release took with any value: a bad one leaves the default, and is named."""

    def attempt(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            return NoEffect(str(error).removesuffix("."))

    return attempt


def choice(*words: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in words:
            raise _expected(" or ".join(words), text)
        return text

    return parse


def comma_list(text: str) -> tuple[str, ...]:
    items = tuple(filter(None, map(str.strip, text.split(","))))
    if not items:
        raise ValueError("the list is empty.")
    return items


def header_list(text: str) -> tuple[str, ...]:
    """Items for an HTTP header. There may be none."""
    items = tuple(filter(None, map(str.strip, text.split(","))))
    if not all(re.fullmatch(r"[!-~]+", item) for item in items):
        raise _expected("ASCII words with commas between them", text)
    return items


def host(text: str) -> str:
    if "," in text or text.endswith(".sock"):
        raise ValueError("this is not supported. Give one IP address or host name.")
    return text


def sampler_list(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^;,\s]+", text))


def unescaped(text: str) -> str:
    """With the escapes of llama-server's `--escape`, for what a shell makes hard to type."""

    def replace(escape: re.Match[str]) -> str:
        return chr(int(escape[2], 16)) if escape[2] else _ESCAPES.get(escape[1], escape[1])

    return re.sub(r"""\\(?:([nrt'"\\])|x([0-7][0-9a-fA-F]))""", replace, text)


def devices(text: str) -> tuple[str, ...]:
    """("gpu",), or the stages in order."""
    names = tuple(name.upper() for name in comma_list(text))
    if names == ("NONE",):
        return (CPU,)
    if names == ("GPU",):
        return (ANY_GPU,)
    if not all(re.fullmatch(r"CPU|CUDA\d+", name) for name in names):
        raise _expected("none, gpu, or a list such as CUDA0,CUDA1 or CPU,CUDA0", text)
    return names


def gpu_layers(text: str) -> int:
    """-2 is llama.cpp's own number for all."""
    count = -2 if text == "all" else number(int)(text)
    return ALL_LAYERS if count < 0 else count


def shares(text: str) -> tuple[float, ...]:
    values = tuple(map(number(float, 0), re.split("[,/]", text)))
    if not any(values):
        raise _expected("a share above zero", text)
    return values


def mebibytes(text: str) -> int:
    """llama-server takes one figure for each device. The largest serves for all."""
    return max(map(number(int, 0), comma_list(text.replace("/", ",")))) << 20


def tier_size(text: str) -> int:
    """In bytes, or -1 for no limit."""
    return max(number(int, -1)(text) << 20, -1)


def free_sizes(text: str) -> tuple[tuple[float, ...], ...]:
    """Cases such as "8,12+12", each with the GiB of its cards."""
    size = number(float, 0, 4096)
    return tuple(tuple(map(size, case.split("+"))) for case in comma_list(text))


def logit_bias(text: str) -> tuple[tuple[int, float]]:
    parts = re.fullmatch(r"(\d+)([+-].+)", text)
    if parts is None:
        raise _expected("TOKEN+BIAS or TOKEN-BIAS, such as 15043-1", text)
    return ((int(parts[1]), -math.inf if parts[2] == "-inf" else number(float)(parts[2])),)


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ValueError(f"this is not JSON: {error}.") from None
    if not isinstance(value, dict):
        raise _expected("a JSON object", text)
    return value


def path_prefix(text: str) -> str:
    if not re.fullmatch(r"(/[\w.~-]+)*/?", text):
        raise _expected("a path such as /llm", text)
    return text.rstrip("/")


def url(text: str) -> str:
    if not text.startswith(("http://", "https://")):
        raise _expected("a URL such as http://127.0.0.1:8080", text)
    return text


def path(text: str) -> Path:
    # Links stay unresolved: the hub cache names a split file's parts only through them.
    return Path(os.path.expanduser(text)).absolute()


def file_text(text: str) -> str:
    try:
        content = path(text).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read {text}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ValueError(f"{text} is not UTF-8 text.") from None
    if not content.strip():
        raise ValueError(f"{text} is empty.")
    return content


def key_file(text: str) -> tuple[str, ...]:
    lines = map(str.strip, file_text(text).splitlines())
    keys = tuple(line for line in lines if line and not line.startswith("#"))
    if not keys:
        raise ValueError(f"{text} holds no key, which would leave the server open.")
    return keys


def _expected(what: str, text: str) -> ValueError:
    return ValueError(f"expected {what}, not {text!r}.")
