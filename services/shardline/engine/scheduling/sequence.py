"""One request, as the scheduler tracks it."""

from array import array

from shardline.engine.request import Request, TokenLogprobs
from shardline.engine.scheduling.album import Album
from shardline.engine.scheduling.chain import Chain
from shardline.engine.scheduling.edits import Edits
from shardline.engine.scheduling.keys import extend_keys
from shardline.engine.scheduling.matches import Matches
from shardline.engine.scheduling.repeats import Repeats
from shardline.engine.scheduling.snapshot import Snapshot
from shardline.kernels.batch import PAGE_TOKENS

NO_MASK = b""
# A template renders the start of a reply differently once that reply is history, so the next turn
# repeats a prompt only up to a few tokens before its end.
_REWRITTEN_TOKENS = 8


class Sequence:
    """Steps have been built for positions below `scheduled`.

    Past the prefill, `scheduled` is len(tokens) - 1 when nothing is in flight, and one more for
    each sample that is. A draft's rows count only once they are accepted.
    """

    # With so many, CPython would otherwise look each up in a dictionary.
    __slots__ = (
        *("id", "number", "request", "arrived", "tokens", "final_length", "stop_tokens", "keys"),
        *("prompt_pages", "returned", "passing", "chain", "edits", "repeats", "num_logprobs"),
        *("constrained", "mask", "looks_ahead", "scoring", "scores", "reads_cache", "turn"),
        *("slot", "pages", "scheduled", "inherited", "published", "common", "known", "restored"),
        *("prefill_end", "snapshot_points", "resumed", "anchor", "pooled", "album", "needs_tokens"),
        *("replay", "verifying", "draft", "masks_ahead", "followed", "matches", "by_drafter"),
    )

    def __init__(
        self,
        id: int,
        number: int,
        request: Request,
        emitted: list[int],
        context: int,
        arrived: float,
        album: Album | None = None,
    ) -> None:
        self.id = id
        self.number = number  # in the order of arrival
        self.request = request
        self.album = album
        self.arrived: float | None = arrived  # None once it has been admitted
        # CPython converts a list to unsigned values three times as fast.
        self.tokens = array("i", array("I", request.prompt + emitted).tobytes())
        # Its length when it ends. The last token is never an input, so it needs no position.
        self.final_length = min(len(request.prompt) + request.max_tokens, context + 1)
        self.stop_tokens = frozenset(request.stop_tokens)
        self.keys: list[bytes] = []  # of its full pages, as far as they were needed
        self.prompt_pages = max(len(request.prompt) - _REWRITTEN_TOKENS, 0) // PAGE_TOKENS
        self.returned = False  # whether it goes on from an earlier request
        self.passing = False  # whether what it computes is the first to be evicted

        sampling = request.sampling
        self.chain = chain = Chain(sampling)
        self.edits = Edits(sampling) if sampling.logit_bias or "penalties" in chain.names else None
        self.repeats = Repeats(sampling) if "dry" in chain.names else None
        self.num_logprobs = -1 if request.num_logprobs is None else request.num_logprobs
        self.constrained = request.constraint is not None and request.max_tokens > 0
        # For its next sample. None while the grammar is still working on it.
        self.mask: bytes | None = None if self.constrained else NO_MASK
        # Whether a step can be built for it before its last token is known.
        self.looks_ahead = not self.constrained and (not self.repeats or self.repeats.looks_ahead)
        # Whether its sampling depends on its tokens. The device makes up for one unknown at most.
        self.needs_tokens = self.constrained or bool(self.repeats) or "penalties" in chain.names

        # Whatever emitted a token has reported the prompt's scores already.
        self.scoring = request.score_prompt and not emitted
        self.scores: list[TokenLogprobs] = []
        needs_all_rows = self.scoring or request.pooling not in (None, "last")
        self.reads_cache = request.cache_prompt and not needs_all_rows

        self.matches = Matches()

        # Counts halts. A result counts only in the turn that asked for it.
        self.turn = 0
        self.start(-1, array("i"), 0)

    @property
    def running(self) -> bool:
        return self.slot >= 0

    @property
    def anchor_point(self) -> int:
        """Where it leaves a snapshot for its next turn, before its prompt's end."""
        return self.past_picture(self.prompt_pages * PAGE_TOKENS)

    def past_picture(self, position: int) -> int:
        """From a snapshot inside a picture, a sequence would need the tower to go on."""
        return self.album.past(position) if self.album else position

    def text(self, position: int = 0) -> "tuple[array[int], int]":
        """What samplers and n-grams look back on, and a position past the prompt as one in that."""
        if self.album:
            return self.album.text(self.tokens), position - self.album.rows
        return self.tokens, position

    def extend_keys(self) -> None:
        extend_keys(self.keys, self.tokens, self.request.cache_scope, self.request.pictures)

    def start(self, slot: int, pages: "array[int]", cached_tokens: int) -> None:
        self.slot = slot
        self.pages = pages
        self.scheduled = cached_tokens
        # Numbers of pages: taken from the cache, offered to it, and computed by others too.
        self.inherited = self.published = self.common = cached_tokens // PAGE_TOKENS
        self.known = 0  # pages seen in the cache while it waits
        self.restored = False  # whether some of its pages have just left the host
        self.prefill_end = len(self.tokens)
        self.snapshot_points: list[int] = []  # where chunks must end, to keep recurrent state
        self.resumed: Snapshot | None = None  # that it began with
        self.anchor: Snapshot | None = None  # that it left just before its prompt's end
        self.pooled: list[bytes] = []  # the sums of its rows that have come back
        self.replay = 0  # accepted rows that its recurrent state has yet to take in
        self.verifying = False  # whether a step in flight decides where it goes on
        self.draft: list[int] = []  # that the drafter has returned, or that the grammar was shown
        self.by_drafter = False  # whether that draft, or the one in flight, is the drafter's
        self.masks_ahead: list[bytes] = []  # after each of those tokens
        self.followed: int | None = None  # tokens that a draft model has seen

    def halt(self) -> None:
        self.turn += 1
        self.start(-1, array("i"), 0)
