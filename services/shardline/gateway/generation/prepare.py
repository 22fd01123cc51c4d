"""Turning a job into the fleet's requests. This is the slow part, and it is safe in threads."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from shardline.engine.request import Constraint, Picture, Request
from shardline.gateway.generation.constraints import Constraints, Sketch
from shardline.gateway.generation.errors import InputTooLong, PromptTooLong
from shardline.gateway.generation.infill import InfillLayout
from shardline.gateway.generation.job import Infill, Job, LineLimits, RawPrompt
from shardline.gateway.generation.sampling import SEEDS, first_seed, resolve_sampling, uses_dry
from shardline.gateway.generation.uses import Uses
from shardline.gateway.pictures.geometry import Layout
from shardline.gateway.pictures.sight import Sight, Spot
from shardline.gateway.settings import ApiSettings
from shardline.gateway.text.album import Album
from shardline.gateway.text.chat import Chat
from shardline.gateway.text.checks import Check, carry_on
from shardline.gateway.text.errors import RequestError
from shardline.gateway.text.grammar import Lead, Shape, json_shape
from shardline.gateway.text.model import TextModel
from shardline.gateway.text.parsing.reply import Markup
from shardline.gateway.text.parsing.stops import StopTable
from shardline.gateway.text.template import Prompt
from shardline.gateway.text.tokenizer import Ids, are_ids
from shardline.model.errors import ModelError

MAX_CHOICES = 1024  # prompts times `n`
MAX_EMBEDDINGS = 2048
MAX_VECTOR_BYTES = 256 << 20  # in one reply
MAX_LOGPROBS = 1 << 22  # in one reply: its tokens times their alternatives
MAX_PROMPT_LOGPROBS = 1 << 20  # for one prompt, since they arrive at once
MAX_BIASES = 1 << 20  # biased tokens times choices
_INLINE_STOP_CHARACTERS = 256
_FOREIGN_TOKENS = (
    "send text, not another model's token ids. LangChain's OpenAIEmbeddings sends those unless "
    "it has check_embedding_ctx_length=False"
)

# What a job holds from its start, in bytes.
_CHOICE_BYTES = 4096
_TOKEN_BYTES = 8
_BIAS_BYTES = 200
_ALTERNATIVE_BYTES = 200  # of the one token that a choice is receiving or writing


@dataclass(frozen=True)
class Budget:
    """How a thought is ended for the model, once it has grown too long."""

    tokens: int
    ending: list[int]  # takes up context, but does not count as generated
    context: int
    constraint: Constraint | None = None  # for the answer that follows


@dataclass(frozen=True)
class Task:
    """One choice of a job: what to ask of the fleet, and how to read its tokens."""

    request: Request
    stops: StopTable
    markup: Markup
    budget: Budget | None
    grammar_field: str  # where its constraint came from, for errors
    line_limits: LineLimits | None
    place_tokens: bool

    @property
    def grammar_bytes(self) -> int:
        constraints = self.request.constraint, self.budget and self.budget.constraint
        return sum(len(each.grammar) for each in constraints if each)


@dataclass(frozen=True)
class Pictured:
    """A request's pictures, as far as their headers tell."""

    album: Album
    layouts: Sequence[Layout]


@dataclass(frozen=True)
class _Encoded:
    tokens: Ids
    spots: Sequence[Spot] = ()
    types: bytes = b""


@dataclass(frozen=True)
class Prepared:
    """A job's tasks, but for their constraints and their pixels."""

    tasks: list[Task]  # one for each choice of each prompt, in that order
    sketch: Sketch | None
    answer_sketch: Sketch | None  # for after a thought that its budget ends
    size: int  # in bytes
    spots: list[Sequence[Spot]]  # for each task

    def with_pixels(self, pictures: Sequence[Sequence[Picture]]) -> "Prepared":
        """`pictures` has the views of each of the album's."""
        tasks = []
        for task, spots in zip(self.tasks, self.spots, strict=True):
            placed = (replace(pictures[at.picture][at.view], start=at.start) for at in spots)
            request = replace(task.request, pictures=tuple(placed))
            tasks.append(dataclasses.replace(task, request=request))
        return dataclasses.replace(self, tasks=tasks)


class Preparer:
    def __init__(
        self,
        text: TextModel,
        constraints: Constraints,
        settings: ApiSettings,
        uses: Uses,
        infill: InfillLayout,
        sight: Sight | None,
    ) -> None:
        self._tokenizer = tokenizer = text.tokenizer
        self._constraints = constraints
        self._template = text.template
        self._settings = settings
        self._uses = uses
        self._sight = sight
        self._infill = infill
        thinking = {} if settings.reasoning is None else {"enable_thinking": settings.reasoning}
        self._variables = {**settings.chat_template_kwargs, **thinking}
        self._default_shape = None
        if settings.json_schema is not None:
            self._default_shape = json_shape("--json-schema", dict(settings.json_schema))
        elif settings.grammar:
            self._default_shape = Shape("--grammar", settings.grammar)
        try:
            constraints.prove(self._default_shape)
            tokenizer.check(max(settings.sampling.logit_bias, default=0), "--logit-bias")
        except RequestError as error:
            raise ModelError(str(error)) from error

    def render(self, chat: Chat, album: Album | None, check: Check) -> Prompt:
        return self._template.render(chat, self._variables, check, album)

    def count(self, chat: Chat, pictured: Pictured | None, check: Check) -> int:
        text = self.render(chat, pictured.album if pictured else None, check).text
        return len(self._encode([text], Job(chat, "messages"), pictured, check).tokens)

    def is_quick(self, job: Job) -> bool:
        """Whether a job from a small body is sure to be prepared in about a millisecond."""
        prompts = job.prompts
        if (
            not isinstance(prompts, list)
            or job.query
            or job.logit_bias
            or job.choices * len(prompts) > 16
        ):
            return False
        if uses_dry(job, self._settings.sampling):  # its breakers take a search of the vocabulary
            return False
        return sum(map(len, job.stop)) <= _INLINE_STOP_CHARACTERS

    def prepare(
        self,
        job: Job,
        pictured: Pictured | None,
        context: int,
        cache_scope: bytes,
        check: Check = carry_on,
    ) -> Prepared:
        """`pictured` is None for a model without a projector."""
        pooling = self._uses.pooling(job)
        chat = job.prompts if isinstance(job.prompts, Chat) else None
        if isinstance(job.prompts, Chat):
            rendered = self.render(job.prompts, pictured.album if pictured else None, check)
            prompts: list[RawPrompt] = [[rendered.text]]
            markup = self._markup(job, job.prompts, rendered)
        elif isinstance(job.prompts, Infill):
            prompts, markup = [self._infill.prompt(job.prompts, context, check).tolist()], Markup()
        else:
            prompts, markup = job.prompts, Markup()
        num_choices = len(prompts) * job.choices
        _check_count(job, num_choices)
        encoded = []
        for number, prompt in enumerate(prompts):
            encoded.append(self._encode(prompt, job, pictured, check))
            item = f"{job.prompt_field}[{number}]" if job.embed and num_choices > 1 else "it"
            self._check_length(len(encoded[-1].tokens), job, item, context)
        if pooling == "none":
            _check_vectors(job, 4 * self._uses.width * sum(len(each.tokens) for each in encoded))

        base = replace(self._request(job, chat, cache_scope, check), pooling=pooling)
        if job.logit_bias and len(base.sampling.logit_bias) * num_choices > MAX_BIASES:
            problem = f"biased tokens times choices pass the limit of {MAX_BIASES}"
            raise RequestError("logit_bias", problem)
        ending, after_thought = self._template.end_of_thought(chat) if chat else ("", "over")
        budget = self._budget(job, ending, context) if markup.thinking != "over" else None
        shape = None if job.embed else job.shape or self._default_shape
        sketch = self._constraints.sketch(shape, chat, markup.thinking)
        stops, seed = StopTable(job.stop, check), first_seed(job, self._settings.seed)
        tasks, field = [], sketch.field if sketch else ""
        for prompt, each in zip(prompts, encoded, strict=True):
            if prompts is job.prompts and job.query is None and are_ids(prompt):
                tokens = prompt  # which the body keeps anyway
            else:
                tokens = self._tokenizer.as_list(each.tokens)
            max_tokens = self._max_tokens(job, len(tokens), context, num_choices)
            for choice in range(job.choices):
                sampling = replace(base.sampling, seed=(seed + choice) % SEEDS)
                request = replace(
                    base, prompt=tokens, max_tokens=max_tokens, sampling=sampling, types=each.types
                )
                tasks.append(
                    Task(request, stops, markup, budget, field, job.line_limits, job.place_tokens)
                )
        size = (
            stops.size
            + _TOKEN_BYTES * sum(len(each.tokens) for each in encoded)
            # Each choice takes a copy of the pixels to its engine.
            + job.choices * sum(each.num_bytes for each in (pictured.layouts if pictured else ()))
            + _BIAS_BYTES * len(base.sampling.logit_bias)
            + _TOKEN_BYTES * sum(each.size for each in base.sampling.breakers)
            + num_choices * (_CHOICE_BYTES + _ALTERNATIVE_BYTES * (base.num_logprobs or 0))
        )
        lead: Lead = "spent" if after_thought == "possible" else after_thought
        answer_sketch = self._constraints.sketch(shape, chat, lead) if budget else None
        spots = [each.spots for each in encoded for _ in range(job.choices)]
        return Prepared(tasks, sketch, answer_sketch, size, spots)

    async def constrain(self, prepared: Prepared) -> list[Task]:
        """The complete tasks. This belongs to the event loop's thread."""
        if prepared.sketch is None:
            return prepared.tasks
        constraint = await self._constraints.compile(prepared.sketch)
        if budget := prepared.tasks[0].budget:
            answer = await self._constraints.compile(prepared.answer_sketch)
            budget = dataclasses.replace(budget, constraint=answer)
        return [
            dataclasses.replace(
                task, request=replace(task.request, constraint=constraint), budget=budget
            )
            for task in prepared.tasks
        ]

    def _encode(
        self, prompt: RawPrompt, job: Job, pictured: Pictured | None, check: Check
    ) -> _Encoded:
        """A prompt that starts with text gets a BOS, and one that starts with ids does not."""
        text = prompt[0] if prompt and isinstance(prompt[0], str) else None
        if job.query is not None and self._uses.ranker:
            check()
            tokens, types = self._uses.ranker.prompt(job.query, text or "", check)
            return _Encoded(tokens, types=types)
        if self._sight and pictured and text:
            items, is_chat = pictured.album.split(text), isinstance(job.prompts, Chat)
            if is_chat or items[1:]:
                return _Encoded(*self._sight.encode(items, pictured.layouts, is_chat, check))
        try:
            tokens = self._tokenizer.encode_mixed(prompt, job.prompt_field, check=check)
        except RequestError as error:  # An id is outside the vocabulary.
            if not job.embed:
                raise
            raise RequestError(error.field, f"{error.problem}; {_FOREIGN_TOKENS}") from error
        return _Encoded(tokens if text is None else self._tokenizer.add_special(tokens, job.embed))

    def _check_length(self, length: int, job: Job, item: str, context: int) -> None:
        if not length:
            raise RequestError(job.prompt_field, "must not be empty")
        if length + (job.max_tokens != 0) <= context:
            return
        if not self._uses.is_encoder:
            raise PromptTooLong(job.prompt_field, length, context, item=item)
        what = "the input" if job.query is None else "the document with the query"
        raise InputTooLong(job.prompt_field, length, context, what, item)

    def _markup(self, job: Job, chat: Chat, prompt: Prompt) -> Markup:
        may_call = chat.tools and chat.tool_choice.mode != "none"
        return Markup(
            prompt.thinking,
            job.reasoning_format or self._settings.reasoning_format,
            self._template.tool_format if may_call else None,
            {tool.name: tool.parameters for tool in chat.tools},
            chat.tool_choice.parallel,
            self._template.thoughts,
        )

    def _request(self, job: Job, chat: Chat | None, scope: bytes, check: Check) -> Request:
        """What all of the job's requests share."""
        settings, tokenizer = self._settings, self._tokenizer
        ignore_eos = settings.ignore_eos if job.ignore_eos is None else job.ignore_eos
        banned = tokenizer.suppressed + (tokenizer.end_tokens if ignore_eos else [])
        opening = self._template.tool_format.opening
        if chat and chat.tool_choice.mode == "none" and opening in tokenizer.markup_tokens:
            banned.append(tokenizer.markup_tokens[opening])
        return Request(
            prompt=[],
            max_tokens=0,
            sampling=resolve_sampling(job, settings.sampling, tokenizer, banned, check),
            stop_tokens=tokenizer.end_tokens,
            num_logprobs=job.num_logprobs and min(job.num_logprobs, len(tokenizer)),
            score_prompt=job.score_prompt,
            cache_prompt=settings.cache_prompt if job.cache_prompt is None else job.cache_prompt,
            cache_scope=scope,
        )

    def _max_tokens(self, job: Job, prompt_size: int, context: int, num_choices: int) -> int:
        wanted = self._settings.max_tokens if job.max_tokens is None else job.max_tokens
        most = context - prompt_size if wanted is None else min(wanted, context - prompt_size)
        if job.num_logprobs is None:
            return most
        per_token = max(min(job.num_logprobs, len(self._tokenizer)), 1)
        if job.score_prompt and prompt_size * per_token > MAX_PROMPT_LOGPROBS:
            raise RequestError(
                "logprobs",
                f"one prompt passes the limit of {MAX_PROMPT_LOGPROBS} log-probabilities; "
                "ask for fewer alternatives",
            )
        room = MAX_LOGPROBS // (per_token * num_choices) - job.score_prompt * prompt_size
        if room < (1 if job.max_tokens is None else most):
            raise RequestError(
                "logprobs",
                f"the reply could pass the limit of {MAX_LOGPROBS} log-probabilities; "
                "ask for fewer tokens or fewer alternatives",
            )
        return min(most, room)

    def _budget(self, job: Job, ending: str, context: int) -> Budget | None:
        tokens = job.reasoning_budget
        if tokens is None or tokens < 0:
            tokens = self._settings.reasoning_budget
        if tokens < 0:
            return None
        return Budget(tokens, self._tokenizer.encode(ending).tolist(), context)


def _check_vectors(job: Job, size: int) -> None:
    if size > MAX_VECTOR_BYTES:
        problem = f"a vector for each token passes the limit of {MAX_VECTOR_BYTES >> 20} MiB"
        raise RequestError(job.prompt_field, f"{problem}; send less at once")


def _check_count(job: Job, count: int) -> None:
    most = MAX_EMBEDDINGS if job.embed else MAX_CHOICES
    if count > most:
        what = "inputs" if job.embed else "choices (prompts times n)"
        raise RequestError(job.prompt_field, f"{count} {what} pass the limit of {most}")
