"""All that a model file says about text."""

from dataclasses import dataclass

from shardline.engine.grammar import Vocabulary
from shardline.gateway.text.sandbox import RenderError
from shardline.gateway.text.template import CHATML, ChatTemplate
from shardline.gateway.text.tokenizer import Tokenizer
from shardline.model.checkpoint import Checkpoint
from shardline.model.errors import ModelError


@dataclass(frozen=True)
class TextModel:
    tokenizer: Tokenizer
    template: ChatTemplate

    @property
    def vocabulary(self) -> Vocabulary:
        tokenizer = self.tokenizer
        return Vocabulary(tokenizer.pieces, tokenizer.control_tokens, tokenizer.end_tokens)

    @classmethod
    def load(cls, checkpoint: Checkpoint, chat_template: str | None = None) -> "TextModel":
        """`chat_template` replaces the file's. A file without one gets ChatML."""
        tokenizer = Tokenizer(checkpoint)
        source = chat_template or checkpoint.get("tokenizer.chat_template", str, "") or "chatml"
        if source == "chatml":
            source = CHATML
        try:
            if "{{" not in source and "{%" not in source:
                raise RenderError("it is neither Jinja nor 'chatml', the one built-in name")
            bos, eos = tokenizer.spell(tokenizer.bos), tokenizer.spell(tokenizer.eos)
            return cls(tokenizer, ChatTemplate(source, bos, eos))
        except RenderError as error:
            owner = "the given" if chat_template else f"{checkpoint.path}: the file's"
            raise ModelError(
                f"{owner} chat template is not valid: {error}; "
                "pass another with --chat-template-file"
            ) from error
