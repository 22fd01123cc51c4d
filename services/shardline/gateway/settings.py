"""What an operator can choose about the API."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from shardline.engine.request import Pooling, Sampling
from shardline.gateway.pictures.settings import PictureSettings
from shardline.gateway.text.parsing.pieces import ReasoningFormat


@dataclass(frozen=True)
class ApiSettings:
    aliases: tuple[str, ...] = ()  # the first is the model's name; without one, the file's name
    api_keys: tuple[str, ...] = field(default=(), repr=False)  # none leaves every route open
    public_metrics: bool = False  # whether /metrics answers without a key
    api_prefix: str = ""  # such as "/llm"
    slots: bool = True  # whether /slots answers
    page: bool = True  # whether browsers get the page at /

    # The web pages that may call the server. "*" is any; "localhost" leaves only its own.
    cors_origins: tuple[str, ...] = ("*",)
    cors_methods: tuple[str, ...] = ("GET", "POST")
    cors_headers: tuple[str, ...] = ("*",)
    cors_credentials: bool = False  # whether a page may send cookies and the like

    # Defaults for what a request leaves out.
    sampling: Sampling = field(default_factory=Sampling)  # but for its seed
    seed: int | None = None  # None draws one for each request
    max_tokens: int | None = None
    ignore_eos: bool = False
    cache_prompt: bool = True
    grammar: str | None = None  # GBNF
    json_schema: Mapping[str, object] | None = None
    pooling: Pooling | None = None  # None takes the file's, or else "mean"
    embd_normalize: int = 2  # the norm's order; -1 is none, and 0 scales to the range of int16
    spm_infill: bool = False  # whether /infill puts the suffix before the prefix

    pictures: PictureSettings = field(default_factory=PictureSettings)

    chat_template: str | None = None  # Jinja text or "chatml"; None takes the file's
    chat_template_kwargs: Mapping[str, object] = field(default_factory=dict)
    reasoning: bool | None = None  # the template's `enable_thinking`; None leaves it on
    reasoning_format: ReasoningFormat = "auto"
    reasoning_budget: int = -1  # tokens of thinking; -1 is no limit

    def model_name(self, file: Path) -> str:
        return self.aliases[0] if self.aliases else file.name
